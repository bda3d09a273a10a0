import pytest

from tests.support.scripted import CHAT_TEMPLATE
from tests.support.server import Server, scripted_model, write_properties

KEYS = """
[ann]
key = "ann-0123456789abcdef"
[bob]
key = "bob-0123456789abcdef"
[poor]
key = "poor-0123456789abcdef"
tokens_per_minute = 1
"""


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    """The model m thinks, calls tools and follows grammars. The model s stalls, fails and crashes."""
    home = tmp_path_factory.mktemp("dialects")
    parrot = {
        "option.backend_class": "tests.support.parrot:ParrotBackend",
        "option.tool_call_parser": "hermes",
        "option.reasoning_parser": "deepseek_r1",
    }
    write_properties(home / "models/m/serving.properties", parrot)
    scripted_model(home / "models/s", {"option.chat_template": CHAT_TEMPLATE, "option.max_model_len": 200})
    (home / "keys.toml").write_text(KEYS)
    with Server(home, settings={"api_keys_file": "keys.toml", "management_api_key": "manage"}) as server:
        yield server.ready(headers={"authorization": "Bearer manage"})
