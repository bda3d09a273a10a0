import atexit
import contextlib
import os
import shutil
import tempfile

import pytest
from hypothesis import settings

from tests.support.server import Server, scripted_model

# Before torch is imported: its idle threads would spin on the core that the other test process needs.
os.environ.setdefault("OMP_WAIT_POLICY", "PASSIVE")

# The agents' SDKs would send traces, and look for new releases.
os.environ |= dict.fromkeys(("OPENAI_AGENTS_DISABLE_TRACING", "PYDANTIC_AI_NO_VERSION_CHECK", "DO_NOT_TRACK"), "1")

# Tiny checkpoints would litter the user's own cache. The processes of one run share its compiled kernels.
if "ROLLSERVE_PACKED_DIR" not in os.environ:
    os.environ["ROLLSERVE_PACKED_DIR"] = tempfile.mkdtemp(prefix="packed-")
    atexit.register(shutil.rmtree, os.environ["ROLLSERVE_PACKED_DIR"], ignore_errors=True)

settings.register_profile("seeded", derandomize=True, deadline=None, database=None, max_examples=150)
settings.load_profile("seeded")


@pytest.fixture
def start(tmp_path):
    """Starts a server whose store is `tmp_path / "models"`. With `model`, it holds a scripted model named m."""
    with contextlib.ExitStack() as running:

        def start(*flags, model=None, **options):
            if model is not None:
                scripted_model(tmp_path / "models/m", model)
            return running.enter_context(Server(tmp_path, *flags, **options))

        yield start


@pytest.fixture
def gate(tmp_path):
    """A file for a script to wait on."""
    return tmp_path / "gate"
