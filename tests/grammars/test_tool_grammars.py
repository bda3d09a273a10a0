"""From a chat's body to its reply in one process: what the grammar forces, the parser must read."""

import json

import psutil
import pytest

from rollserve.api.openai.parsing import parse_chat
from rollserve_engine.generation.engine import Engine
from rollserve_engine.generation.guide import GrammarError
from rollserve_engine.generation.input_processor import tokenize_request
from rollserve_engine.grammars import dry_run as trial
from rollserve_engine.grammars.compiler import GrammarCompiler, opens_thinking
from rollserve_engine.protocol.generate import Generate, GeneratedToken, Tokenize
from rollserve_engine.schemas.chat.parser_settings import ParserSettings
from rollserve_engine.schemas.openai.renderers import ResponseMetadata
from tests.support.parrot import ParrotBackend
from tests.support.schemas import SCHEMAS, record, validate

ARGUMENTS = {"person": SCHEMAS[0], "list": SCHEMAS[14], "pet": SCHEMAS[18], "nothing": None}
TOOLS = [{"type": "function", "function": {"name": name, "parameters": one}} for name, one in ARGUMENTS.items()]
STRICT = [{"function": tool["function"] | {"strict": True}} for tool in TOOLS]
PARSERS = ["hermes", "llama3_json", "mistral", "mistral_v11", "qwen3_coder", "gemma4", "pythonic", "lfm2"]
CALL = '{"name": "list", "arguments": {"v": 1}}'
TWO_CALLS = {
    "hermes": f"<tool_call>\n{CALL}\n</tool_call>\n<tool_call>\n{CALL}\n</tool_call>",
    "llama3_json": f"<|python_tag|>{CALL}; {CALL}".replace("arguments", "parameters"),
    "mistral": f"[TOOL_CALLS] [{CALL}, {CALL}]",
    "mistral_v11": '[TOOL_CALLS]list[CALL_ID]a1b2c3d4e[ARGS]{"v": 1}[TOOL_CALLS]list[ARGS]{"v": 1}',
    "qwen3_coder": f"<tool_call>\n{CALL}\n</tool_call>\n<tool_call>\n{CALL}\n</tool_call>",
    "gemma4": '<|tool_call>call:list{"v": 1}<tool_call|>' * 2,
    "pythonic": f"[{CALL}, {CALL}]",
    "lfm2": f"<|tool_call_start|>[{CALL}, {CALL}]<|tool_call_end|>",
    None: f"{CALL}; {CALL}",
}


@pytest.fixture(scope="module")
def compiler():
    return GrammarCompiler(ParrotBackend())


@pytest.fixture(scope="module")
def ask(compiler):
    backend = compiler._backend

    def ask(text, parser=None, opening="", reasoning=None, **fields):
        body = {"messages": [{"role": "user", "content": text}], "chat_template_kwargs": {"opening": opening}}
        parsers = ParserSettings(parser, reasoning_parser="qwen3" if "think>" in text + opening else reasoning)
        renderer = parse_chat(body | {"max_tokens": 300} | fields, ResponseMetadata("id", 0, "m"), 0, parsers)
        request, engine = renderer.request, Engine(backend, 16)
        tokenized = tokenize_request(Tokenize(0, request.prompts, request.parameters), backend)
        tokenized.thinking = opens_thinking(request.parameters, prompt := tokenized.prompt_ids[0], backend.tokenizer)
        renderer.feed(0, tokenized)
        if request.parameters.constraint:
            compiler.check(request.parameters, prompt)
        for index in range(request.outputs):
            job = Generate(index, prompt, request.parameters_for(index))
            engine.add(job, compiler.guide(job) if job.parameters.constraint else None)
        while engine.jobs:
            engine.run(engine.schedule())
        for event in engine.take_events():
            if isinstance(event, GeneratedToken):
                renderer.feed(event.id, event)
        choices = json.loads(renderer.end())["choices"]
        return [choice["message"] | {"reason": choice["finish_reason"]} for choice in choices]

    return ask


def valid_calls(message):
    assert (message["content"], message["reason"]) == (None, "tool_calls")
    calls = [call["function"] for call in message["tool_calls"]]
    for call in calls:
        validate(call["arguments"], ARGUMENTS[call["name"]] or record())
    return [call["name"] for call in calls]


@pytest.mark.parametrize("parser", [*PARSERS, None])
def test_a_forced_call_is_made_whatever_the_model_wants(ask, parser):
    required = ask("«No.»", parser, tools=TOOLS, tool_choice="required", parallel_tool_calls=False, n=8)
    assert {len(valid_calls(message)) for message in required} == {1}
    assert len({valid_calls(message)[0] for message in required}) > 1
    wish = f"«{TWO_CALLS[parser]}»"
    assert valid_calls(*ask(wish, parser, tools=TOOLS, tool_choice="required")) == ["list", "list"]
    assert valid_calls(*ask(wish, parser, tools=TOOLS, tool_choice="required", parallel_tool_calls=False)) == ["list"]
    assert valid_calls(*ask(wish, parser, tools=TOOLS, tool_choice=TOOLS[2])) == ["pet"]


@pytest.mark.parametrize("parser", PARSERS)
def test_a_model_that_may_choose_gets_its_way_within_the_schemas(ask, parser):
    wish = f"«{TWO_CALLS[parser]}»"
    for fields in ({"tools": TOOLS}, {"tools": STRICT}, {"tools": TOOLS, "guided_json": {"const": "No."}}):
        assert valid_calls(*ask(wish, parser, **fields)) == ["list", "list"]
        assert valid_calls(*ask(wish.replace("«", "«<think>Hm</think>\n"), parser, **fields)) == ["list", "list"]
        assert ask('«"No."»', parser, **fields)[0]["content"] == '"No."'
    wrong = wish.replace("1}", '"x"}')
    assert '"x"' in ask(wrong, parser, tools=TOOLS)[0]["tool_calls"][0]["function"]["arguments"]
    assert valid_calls(*ask(wrong, parser, tools=STRICT, parallel_tool_calls=False)) == ["list"]
    assert ask("«Never»", parser, tools=TOOLS, guided_regex="No")[0]["content"] == "No"
    for schema in (SCHEMAS[0], {"type": "object"}):  # An answer may begin as a call does.
        person = '{"name": "Ann", "age": 30}'
        assert ask(f"«{person}»", parser, tools=TOOLS, guided_json=schema)[0]["content"] == person
        assert valid_calls(*ask(wish.replace("<|python_tag|>", ""), parser, tools=STRICT, guided_json=schema))


@pytest.mark.parametrize(
    ("wish", "opening", "thought"),
    [
        ("<think>Let me {see}</think>\n\nmaybe", "", "Let me {see}"),
        ("Let me see</think>maybe", "<think>\n", "Let me see"),
        ("</think>maybe", "<think>", None),
        ("<think>Let me see</think>", "<think>\n\n</think>\n\n", None),
    ],
)
def test_a_constraint_applies_after_the_thinking(ask, wish, opening, thought):
    (message,) = ask(f"«{wish}»", opening=opening, guided_choice=["yes", "no"])
    assert (message.get("reasoning_content"), message["reason"]) == (thought, "stop")
    assert message["content"] in ("yes", "no")


def test_a_constraint_applies_after_gemmas_thought(ask):
    (message,) = ask("«<|channel>thought\nHm<channel|>maybe»", reasoning="gemma4", guided_choice=["yes"])
    assert (message["reasoning_content"], message["content"]) == ("Hm", "yes")
    (message,) = ask("«<|channel>»", None, "<|channel>thought\n<channel|>", "gemma4", guided_choice=["yes"])
    assert message == {"role": "assistant", "content": "yes", "reason": "stop"}


def test_gpt_oss_thinks_freely_and_is_constrained_in_its_last_message(ask):
    def answer(ending, **fields):
        wish = f"«<|channel|>analysis<|message|>Hm<|end|><|start|>assistant{ending}»"
        (message,) = ask(wish, "openai", "<|start|>assistant", "openai_gptoss", **fields)
        assert message["reasoning_content"] == "Hm"
        return message

    final = "<|channel|>final<|message|>maybe"
    assert answer(final, guided_choice=["yes"])["content"] == "yes"
    assert answer(final, tools=STRICT)["content"] == "maybe"
    assert valid_calls(answer("<|channel|>commentary<|message|>No.", tools=TOOLS, tool_choice=TOOLS[2])) == ["pet"]
    for header in (
        "<|channel|>commentary to=functions.list <|constrain|>json",
        " to=functions.list<|channel|>commentary",
    ):
        assert valid_calls(answer(f'{header}<|message|>{{"v": "x"}}', tools=STRICT)) == ["list"]
        free = answer(f'{header}<|message|>{{"v": 1}}<|call|><|start|>assistant{final}', tools=TOOLS)
        assert valid_calls(free) == ["list"]


def test_a_marker_that_is_spelled_out_ends_the_thinking_too(ask, compiler, monkeypatch):
    monkeypatch.setattr(compiler._backend.tokenizer._fast, "encode_special_tokens", True)
    assert len(compiler._backend.tokenizer.encode("</think>")) > 1
    (message,) = ask("«<think>Hm</think>maybe»", guided_choice=["yes"])
    assert (message["reasoning_content"], message["content"]) == ("Hm", "yes")


@pytest.mark.parametrize("draft", ["http://json-schema.org/draft-04/schema#", "urn:unknown"])
def test_a_keyword_holds_whichever_draft_is_named(ask, draft):
    schema = {"$schema": draft, "type": "array", "prefixItems": [{"const": 1}], "minItems": 1, "maxItems": 1}
    assert ask("«[2]»", guided_json=schema)[0]["content"] == "[1]"


CHAIN = {"$ref": "#/$defs/0", "$defs": {n: {"$ref": f"#/$defs/{n + 1}"} for n in range(5000)} | {5000: {}}}


@pytest.mark.parametrize(
    ("fields", "cause"),
    [
        ({"guided_json": {"type": "integer", "minimum": 3, "maximum": 2}}, r"Unsatisfiable.*maximum \(2\)$"),
        ({"guided_json": {"$ref": "#/x", "x": {"format": "colour"}}}, "Unknown format: colour$"),
        ({"guided_json": {"oneOf": [{"type": "integer"}, {"type": "number"}]}}, "use `anyOf`$"),
        ({"guided_json": {"$ref": "#/$defs/lost"}}, "lost"),
        ({"guided_json": {"$ref": "#/x/a", "x": {"a": {"not": {}}}}}, "not supported.*not"),
        ({"guided_json": record("next", next={"anyOf": [{"$ref": "#"}]})}, "none is finite"),
        ({"guided_json": CHAIN}, "nest too deeply"),
        ({"guided_json": {"type": "integer", "multipleOf": 99999989}}, "takes more than"),
        ({"guided_regex": "(?=a)b"}, "look-around.* not supported$"),
        ({"guided_regex": r"[^\s\S]"}, "cannot be satisfied"),
    ],
)
def test_what_cannot_be_enforced_is_named_and_the_next_grammar_is_served(ask, fields, cause):
    with pytest.raises(GrammarError, match=f"`guided_.*` cannot be enforced: .*{cause}"):
        ask("x", **fields)
    assert ask("x", guided_choice=[cause])[0]["content"] == cause


def test_a_trial_process_that_was_killed_is_replaced(ask):
    ask("x", guided_regex="before")
    (process,) = (child for child in psutil.Process().children() if trial.__name__ in child.cmdline())
    process.kill()
    process.wait()
    assert ask("x", guided_regex="after")[0]["content"] == "after"
