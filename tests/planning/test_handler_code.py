"""What the planner tells from a handler's source, so that `check` and `serve` agree."""

import pkgutil
from importlib import import_module

import pytest

import djl_python
from rollserve.artifacts.adapters import adapter_unsupported_reason
from rollserve.config.properties import ConfigError
from rollserve.config.settings.model import ModelSettings
from rollserve.planning.handler_code import find_code
from rollserve.planning.mode import Mode, plan_mode

HANDLE = "\ndef handle(inputs): ...\n"


@pytest.fixture
def read(tmp_path):
    def read(source, **settings):
        (tmp_path / "model.py").write_text(source)
        return find_code(ModelSettings(**settings), tmp_path)

    return read


@pytest.mark.parametrize(
    ("source", "name"),
    [
        ("from djl_python.properties_manager import Properties", "djl_python.properties_manager"),
        ("import os, djl_python.utils as utils", "djl_python.utils"),
        ("from djl_python import Input, Nothing", "djl_python.Nothing"),
        ("from djl_python.rolling_batch.rolling_batch import RollingBatch", "rolling_batch.RollingBatch"),
        ("try: import djl_python.utils\nexcept KeyError: pass", "djl_python.utils"),
    ],
)
def test_a_name_that_djl_python_lacks_is_an_error(read, source, name):
    with pytest.raises(ConfigError, match=rf"model.py:1: .*does not have \S*{name};"):
        read(source + HANDLE)


def test_the_modules_that_the_handler_imports_count_too(read, tmp_path):
    (tmp_path / "lib").mkdir()
    (tmp_path / "lib/__init__.py").write_text("from . import loading")
    (tmp_path / "lib/loading.py").write_text("\nfrom djl_python.utils import anything")
    assert read(HANDLE).doubtful_imports == ()
    with pytest.raises(ConfigError, match=r"loading.py:2: "):
        read("from lib import something" + HANDLE)


@pytest.mark.parametrize(
    ("source", "doubtful"),
    [
        ("try:\n import djl_python.utils\nexcept ImportError:\n utils = None", 0),
        ("try:\n import djl_python.inputs\nexcept:\n import djl_python.utils", 0),
        ("with suppress(ImportError):\n import djl_python.utils", 0),
        ("if TYPE_CHECKING:\n import djl_python.utils", 0),
        ('if __name__ == "__main__":\n import djl_python.utils', 0),
        ("def later():\n import djl_python.utils", 1),
        ("if old:\n import djl_python.utils", 1),
    ],
)
def test_an_import_that_may_not_fail_the_load_is_let_through(read, source, doubtful):
    assert len(read(source + HANDLE).doubtful_imports) == doubtful


def test_all_that_djl_python_has_passes(read):
    modules = ["djl_python", *(one.name for one in pkgutil.walk_packages(djl_python.__path__, "djl_python."))]
    names = [(module, name) for module in modules for name in dir(import_module(module)) if name[0].isalpha()]
    assert len(names) > 50
    assert read("\n".join(f"from {module} import {name}" for module, name in names) + HANDLE).doubtful_imports == ()


def test_a_rolling_batch_of_the_handlers_own_is_refused(read):
    source = "def handle(inputs):\n return Output().add_as_json({'data': token(), 'last': done()}, batch_index=0)"
    with pytest.raises(ConfigError, match=r"model.py:2: .*rolling batch of its own"):
        read(source, rolling_batch="auto")
    assert read(source).handles
    assert read(source.replace("done()", "True"), rolling_batch="auto").handles


@pytest.mark.parametrize(("asked", "mode"), [(None, Mode.ROLLING), ("disable", Mode.PLAIN)])
def test_the_tensorrt_service_rolls_unless_it_is_told_not_to(read, asked, mode):
    code = read("from djl_python.tensorrt_llm import TRTLLMService" + HANDLE)
    assert plan_mode(ModelSettings(rolling_batch=asked), code, {}).mode is mode


def test_a_service_with_an_output_formatter_rolls_so_that_it_is_called(read):
    source = "from djl_python.huggingface import HuggingFaceService" + HANDLE
    assert plan_mode(ModelSettings(), read(source), {}).mode is Mode.PLAIN
    assert (
        plan_mode(ModelSettings(), read(source + "@output_formatter\ndef hide(output): ..."), {}).mode is Mode.ROLLING
    )


@pytest.mark.parametrize(
    ("formatter", "settings"),
    [("", {}), ("@output_formatter\n", {"batch_size": 2}), ("@output_formatter\n", {"task": "fill-mask"})],
)
def test_a_plain_service_stays_plain(read, formatter, settings):
    source = f"from djl_python.huggingface import HuggingFaceService{HANDLE}{formatter}def output_formatter(x): ..."
    assert plan_mode(ModelSettings(**settings), read(source), {}).mode is Mode.PLAIN


def test_a_stream_of_pieces_is_no_rolling_batch(read):
    assert read("def pieces():\n yield {'data': token(), 'last': done()}" + HANDLE, rolling_batch="auto").handles


def test_the_scikit_learn_entry_point_needs_a_model_fn(read):
    with pytest.raises(ConfigError, match=r"scikit-learn models.*model_fn"):
        read("def predict_fn(rows, model): ...", entry_point="djl_python.sklearn_handler")


def test_an_adapter_with_a_formatter_of_its_own_is_refused(tmp_path):
    (tmp_path / "adapter_config.json").write_text("{}")
    (tmp_path / "adapter_model.safetensors").touch()
    (tmp_path / "model.py").write_text("@output_formatter\ndef redact(response): ...")
    assert "has a formatter, which would not be run" in adapter_unsupported_reason(tmp_path, ModelSettings(), None)
