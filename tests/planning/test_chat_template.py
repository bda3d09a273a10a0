"""The parsers that a plan takes from a checkpoint's chat template and from the settings."""

import json

import pytest

from rollserve.config.server import load_server_config
from rollserve.models.store import locate
from rollserve.planning.placement import Machine
from rollserve.planning.planner import Planner
from tests.support.origins import CHECKPOINT, write_files

HERMES, MISTRAL = "{{ tools }}<tool_call><think>", "{{ tools }}[TOOL_CALLS][ARGS]"
HARMONY = "{{ tools }}<|channel|>analysis to="


def in_config(template):
    return {"tokenizer_config.json": json.dumps({"chat_template": template})}


@pytest.mark.parametrize(
    ("files", "lines", "parsers"),
    [
        ({}, "", (None, None)),
        (in_config(HERMES), "", ("hermes", "qwen3")),
        ({"chat_template.json": json.dumps({"chat_template": MISTRAL})}, "", ("mistral_v11", None)),
        (in_config(HERMES) | {"chat_template.jinja": "\ufeff" + MISTRAL}, "", ("mistral_v11", None)),
        (
            in_config([{"name": "default", "template": "{{ messages }}"}, {"name": "tool_use", "template": MISTRAL}]),
            "",
            ("mistral_v11", None),
        ),
        (in_config("{{ messages[0]['tools'] }} use no tools"), "", ("hermes", None)),
        (in_config("{{ tools }}<tool_call><arg_key>"), "", (None, None)),
        *[(in_config(broken), "", (None, None)) for broken in ("{% if %}", 7, [7], {"default": [1]})],
        (in_config(HERMES), f"option.chat_template={MISTRAL}", ("mistral_v11", None)),
        (in_config(HERMES), "option.tool_call_parser=pythonic\noption.reasoning_parser=gemma4", ("pythonic", "gemma4")),
        (in_config(HERMES), "option.tool_call_parser=unheard_of\noption.enable_reasoning=false", ("hermes", None)),
        (in_config(MISTRAL), "option.tool_call_parser=mistral", ("mistral_v11", None)),
        (in_config(HARMONY), "option.enable_reasoning=false", ("openai", "openai_gptoss")),
    ],
)
def test_check_and_serve_choose_the_same_parsers(tmp_path, files, lines, parsers):
    write_files(tmp_path, CHECKPOINT | files | {"serving.properties": lines})

    def planner():
        return Planner(locate(str(tmp_path), tmp_path), tmp_path, load_server_config(None, [], {}), Machine(2, 0))

    checked = planner().check().parsers
    assert (checked.tool_call_parser, checked.reasoning_parser) == parsers
    assert planner().prepare(lambda progress: None).parsers == checked
