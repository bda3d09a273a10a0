"""What `rollserve swarm` refuses before it builds or starts anything."""

import json
import os
import socket
import subprocess
import sys

import pytest

from rollserve.swarm.addresses import LOOPBACK_PEER

CONFIG = {"model_type": "llama", "hidden_size": 64, "num_attention_heads": 4, "num_hidden_layers": 2}


@pytest.mark.parametrize(
    ("kind", "arguments", "message"),
    [
        ("opt", "up . --port 0", "a swarm lacks the architecture 'opt'"),
        ("qwen3", "up . --port 0 --stock", "Petals' own blocks lack the architecture 'qwen3'"),
        ("llama", "up . --port 0 --servers 3", "--servers is 3, but the model has only 2 blocks"),
        ("llama", "up . --port TAKEN", "cannot listen on port TAKEN of 127.0.0.1"),
        ("llama", "join . --blocks 1:3", "--blocks must be START:END within 0:2, not '1:3'"),
        ("llama", f"join . --peers {LOOPBACK_PEER.replace('ip4/127.0.0.1', 'dns/localhost')}", "give --host"),
        ("llama", "status --peers 127.0.0.1:1", "--peers: '127.0.0.1:1' is not an address"),
    ],
)
def test_a_mistake_is_named_at_once(tmp_path, kind, arguments, message):
    (tmp_path / "config.json").write_text(json.dumps(CONFIG | {"model_type": kind}))
    (tmp_path / "pytorch_model.bin").write_text("never read")
    variables = os.environ | {"DJL_VENV_DIR": str(tmp_path / "environments"), "PIP_NO_INDEX": "1"}
    with socket.create_server(("127.0.0.1", 0)) as taken:
        port = str(taken.getsockname()[1])
        command = [sys.executable, "-m", "rollserve", "swarm", *arguments.replace("TAKEN", port).split()]
        run = subprocess.run(command, cwd=tmp_path, env=variables, capture_output=True, text=True)
    assert run.returncode == 1
    assert message.replace("TAKEN", port) in run.stderr
    assert not (tmp_path / "environments").exists()


SECURE = {"SAGEMAKER_SECURE_MODE": "true", "SAGEMAKER_UNTRUSTED_CHANNELS": "."}


@pytest.mark.parametrize(
    ("model", "variables", "message"),
    [
        (".", SECURE | {"SAGEMAKER_SECURITY_CONTROLS": "DISALLOW_PICKLE_FILES"}, "a pickle file"),
        (".", SECURE | {"SAGEMAKER_SECURITY_CONTROLS": "DISALLOW_REQUIREMENTS_TXT"}, "own requirements.txt"),
        (".", SECURE | {"SAGEMAKER_SECURITY_CONTROLS": "DISALLOW_PICKLES"}, "not a control"),
        ("no/such", {"DJL_OFFLINE": "true", "HF_HUB_OFFLINE": "1"}, "cannot be downloaded in offline mode"),
    ],
)
def test_secure_and_offline_modes_hold(tmp_path, model, variables, message):
    (tmp_path / "config.json").write_text(json.dumps(CONFIG))
    for name in ("pytorch_model.bin", "requirements.txt"):
        (tmp_path / name).write_text("never-read")
    variables = os.environ | variables | {"DJL_VENV_DIR": str(tmp_path / "environments"), "PIP_NO_INDEX": "1"}
    command = [sys.executable, "-m", "rollserve", "swarm", "up", model, "--port", "0"]
    run = subprocess.run(command, cwd=tmp_path, env=variables, capture_output=True, text=True)
    assert run.returncode == 1
    assert message in run.stderr
    assert not (tmp_path / "environments").exists()
