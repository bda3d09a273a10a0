import pytest

from rollserve.config.model import load_model_config


@pytest.fixture
def load(tmp_path):
    """Loads a model whose serving.properties is `text`, and whose model.py is `code`."""

    def load(text="", registration=(), defaults=(), code=None, **environ):
        (tmp_path / "serving.properties").write_bytes(text if isinstance(text, bytes) else text.encode())
        if code is not None:
            (tmp_path / "model.py").write_text(code)
        return load_model_config(tmp_path, registration, environ, defaults)

    return load
