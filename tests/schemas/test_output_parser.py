"""Thinking, content and tool calls, as the chat's renderers give them for any cutting of a text."""

import json
from itertools import pairwise

import pytest
from hypothesis import given
from hypothesis import strategies as st

from rollserve_engine.schemas.chat.formats import TOOL_CALL_FORMATS
from rollserve_engine.schemas.chat.parser_settings import ParserSettings
from tests.support.chat_replies import collect, deltas

TOOLS = [{"type": "function", "function": {"name": name}} for name in ("f", "g")]
F, G = '{"name": "f", "arguments": {"a": 1e999}}', '{"name":"g","parameters":{"s": "</tool_call>; é"}}'
CALL_F, CALL_G = ("f", '{"a": 1e999}'), ("g", '{"s": "</tool_call>; é"}')


def hermes(*calls):
    return "\n".join(f"<tool_call>\n{call}\n</tool_call>" for call in calls)


def parsers_for(parser):
    return ParserSettings(parser, True, {"openai": "openai_gptoss", "gemma4": "gemma4"}.get(parser, "qwen3"))


def reply(parser, pieces, stream, opened=False, reason="eos_token", unfinished=None, **fields):
    body = {"tools": TOOLS, "stream": stream, **fields}
    return collect(parsers_for(parser), body, pieces, opened, reason, unfinished)


def xml(name, **values):
    parameters = "".join(f"<parameter={key}>\n{value}\n</parameter>\n" for key, value in values.items())
    return hermes(f"<function={name}>\n{parameters}</function>")


def harmony(*messages):
    return "<|end|><|start|>assistant".join(f"{header}<|message|>{text}" for header, text in messages)


@pytest.mark.parametrize(
    ("parser", "text", "content", "calls"),
    [
        ("hermes", hermes(F, G), "", [CALL_F, CALL_G]),
        ("hermes", f"One moment.\n\n{hermes(F)}\n", "One moment.", [CALL_F]),
        ("hermes", f"Before {hermes(F)} after", "Before  after", [CALL_F]),
        ("hermes", f"<tool_call>{F}", "", [CALL_F]),
        (
            "hermes",
            hermes('{"arguments": "{\\"a\\": 1}", "name": "f"}', '{"name": "g"}'),
            "",
            [("f", '{"a": 1}'), ("g", "{}")],
        ),
        ("hermes", hermes("{oops", F), hermes("{oops") + "\n", [CALL_F]),
        ("llama3_json", f" {F}; {G}", "", [CALL_F, CALL_G]),
        ("llama3_json", f"Sure.<|python_tag|>{G}", "Sure.", [CALL_G]),
        ("mistral", f"[TOOL_CALLS] [{F}, {G}]", "", [CALL_F, CALL_G]),
        ("mistral", 'Ok[TOOL_CALLS]f[ARGS]{"a": 1e999}[TOOL_CALLS]g{}', "Ok", [CALL_F, ("g", "{}")]),
        ("mistral", '[TOOL_CALLS]f[CALL_ID]a1b2c3d4e[ARGS]{"a": 1e999}', "", [CALL_F]),
        ("hermes", hermes(f"[{F}, {G}]"), "", [CALL_F, CALL_G]),
        ("qwen3_coder", f"So:\n\n{xml('f', a='1e999')}\n{xml('g')}", "So:", [CALL_F, ("g", "{}")]),
        ("qwen3_coder", "<tool_call><function=f><parameter=a>1e999</parameter></function>", "", [CALL_F]),
        ("qwen3_coder", hermes(F), "", [CALL_F]),
        (
            "gemma4",
            "<|tool_call>call:f{a:1e999}<tool_call|><|tool_call>call:g{}<tool_call|>",
            "",
            [CALL_F, ("g", "{}")],
        ),
        ("gemma4", '<|tool_call>call:f{"a": 1e999}<tool_call|>', "", [CALL_F]),
        ("pythonic", " [f(a=1e999,),\n g( )]", "", [CALL_F, ("g", "{}")]),
        ("pythonic", "Here<|python_start|>[f(a = 1e999)]<|python_end|>", "Here", [CALL_F]),
        ("lfm2", f"<|tool_call_start|>[{F}]<|tool_call_end|>Wait.", "Wait.", [CALL_F]),
        ("openai", harmony((" to=functions.f<|channel|>commentary json", CALL_F[1])), "", [CALL_F]),
        (
            "openai",
            harmony(
                ("<|channel|>commentary", "Wait."), ("<|channel|>analysis to=functions.f <|constrain|>json", CALL_F[1])
            ),
            "Wait.",
            [CALL_F],
        ),
    ],
)
def test_calls_are_found(parser, text, content, calls):
    assert reply(parser, [text], False) == reply(parser, list(text), True) == ("", content, calls, "tool_calls")


@pytest.mark.parametrize(
    ("parser", "text"),
    [
        *[("hermes", text) for text in ("a <tool_ca", " \n", F, f"<tool_call>{F[:-1]}", f"<tool_call>{F} and so on")],
        *[
            ("hermes", "Well: " + hermes(call))
            for call in ('{"name": "h"}', '{"name": "f", "arguments": [1]}', "{}", "7")
        ],
        (
            "hermes",
            hermes('{"name": "f", "arguments": {"a": NaN}}', '{"name": "f", "arguments": "{\\"\\ud800\\": 1}"}'),
        ),
        pytest.param("hermes", hermes('{"name": "f", "arguments": ' + "[" * 5000), id="deep"),
        *[("llama3_json", text) for text in ('{"name": "Ann"}', f"Try {F}", "<|python_tag|>print(1)")],
        *[("mistral", text) for text in (f"[TOOL_CALLS] [{F}", "[TOOL_CALLS] no", "[TOOL")],
        *[("qwen3_coder", text) for text in (xml("h"), xml("f", a=1)[:-20], "<tool_call>\n<function=f>\n1")],
        *[("gemma4", f"<|tool_call>{text}") for text in ("f{}", "call:f{a:x}", 'call:f{a:<|"|>x}<tool_call|>')],
        *[("pythonic", text) for text in ("[1] A note", "[f(1)]", "[f(a=x)]", "[f(a=print(1))]", "[f(a=1)", "[]")],
        ("pythonic", "[f(a='\\U99999999')]"),
        ("openai", '<|channel|>commentary to=browser.open<|message|>{"a": 1}'),
    ],
)
def test_what_is_no_call_stays_content(parser, text):
    assert reply(parser, [text], False) == reply(parser, list(text), True) == ("", text, [], "stop")


@pytest.mark.parametrize(
    ("text", "opened", "thought", "content"),
    [
        ("\n<think>a</think>\n\n b</think>", False, "a", " b</think>"),
        (f"a{hermes(F)}</think>b", True, f"a{hermes(F)}", "b"),
        ("a</think>b", False, "", "a</think>b"),
        ("<think>a</thi", False, "a</thi", ""),
        ("<thi", False, "", "<thi"),
        ("a <think>b</think>", False, "", "a <think>b</think>"),
    ],
)
def test_thinking_is_set_apart(text, opened, thought, content):
    assert reply("hermes", list(text), True, opened) == (thought, content, [], "stop")


def test_the_requests_choices_hold():
    text = [hermes(F, G)]
    assert reply("hermes", text, False, parallel_tool_calls=False)[2] == [CALL_F]
    assert reply("hermes", text, False, tool_choice="none")[1:] == (text[0], [], "stop")
    assert reply("hermes", text, False, reason="length")[2:] == ([CALL_F, CALL_G], "length")


@pytest.mark.parametrize(
    ("parser", "text", "thought", "content"),
    [
        ("gemma4", "<|channel>thought\nHm\n<channel|>Yes", "Hm\n", "Yes"),
        ("openai", harmony(("<|channel|>analysis", "Hm"), ("<|channel|>final", "Yes ")), "Hm", "Yes "),
        ("openai", harmony(("<|channel|>final <|constrain|>json", "{}<|return|>")), "", "{}"),
        ("openai", "<|channel|>analy", "", ""),
        ("openai", " an open message goes on", "", " an open message goes on"),
    ],
)
def test_other_families_thinking_is_set_apart(parser, text, thought, content):
    for fields in ({}, {"tools": None}):
        assert reply(parser, list(text), True, **fields) == (thought, content, [], "stop")
    assert reply(parser, [text], False, include_reasoning=False) == ("", content, [], "stop")


def test_arguments_are_sent_as_they_are_written():
    pieces = ['<tool_call>{"name": "f", "arguments": {', '"a": "one', " two", '"}}', "</tool_call>", ""]
    chunks = deltas(parsers_for("hermes"), {"tools": TOOLS, "stream": True}, pieces)[1:]
    sent = [[call["function"] for call in chunk["delta"].get("tool_calls", ())] for chunk in chunks]
    later = [[{"arguments": text}] for text in ('"a": "one', " two", '"', "}")]
    assert sent == [[{"name": "f", "arguments": "{"}], *later, []]
    assert chunks[-1]["finish_reason"] == "tool_calls"


def test_a_call_that_breaks_in_a_stream_stays_unfinished_and_its_text_is_content():
    broken, unfinished = '<tool_call>{"name": "f", "arguments": {"a": 1}} and so on', []
    assert reply("hermes", list(broken + hermes(G)), True, unfinished=unfinished) == (
        "",
        broken,
        [CALL_G],
        "tool_calls",
    )
    assert unfinished == [("f", '{"a": 1')]


def test_text_that_began_as_a_call_would_is_streamed_once_it_is_none():
    chunks = deltas(parsers_for("pythonic"), {"tools": TOOLS, "stream": True}, ["[1", "] A", " note", ""])[1:]
    assert [chunk["delta"]["content"] for chunk in chunks] == ["", "[1] A", " note", ""]


@pytest.mark.parametrize(
    ("schema", "written", "value"),
    [
        *[({"type": "string"}, text, text) for text in ("1", "None", "", " a\n", '"a"', "a\n</parameter>\nb")],
        *[({"type": ["string", "null"]}, *pair) for pair in (("None", None), ("null", None), ("7", "7"))],
        ({"anyOf": [{"type": "string"}, {"type": "null"}]}, "None at all", "None at all"),
        ({"$ref": "#/$defs/digit"}, "1", "1"),
        ({"$ref": "#/$defs/circle"}, "1", 1),
        ({"type": "boolean"}, "True", True),
        ({"type": "integer"}, "many", "many"),
        ({"type": "object"}, "{'a': [1, None]}", {"a": [1, None]}),
        *[(True, *pair) for pair in ((" 1.5", 1.5), ("'a'", "'a'"), ("1 2", "1 2"))],
    ],
)
def test_an_xml_value_has_the_type_that_the_schema_gives(schema, written, value):
    named = {"digit": {"enum": ["1", "2"]}, "circle": {"$ref": "#/$defs/circle"}}
    tools = [{"function": {"name": "f", "parameters": {"properties": {"a": schema}, "$defs": named}}}]
    ((_, arguments),) = reply("qwen3_coder", list(xml("f", a=written, b=2)), True, tools=tools).calls
    assert json.loads(arguments) == {"a": value, "b": 2}


SCALARS = st.none() | st.booleans() | st.integers() | st.floats(allow_nan=False, allow_infinity=False) | st.text()
VALUES = st.recursive(SCALARS, lambda inner: st.lists(inner) | st.dictionaries(st.text(), inner), max_leaves=6)


@given(VALUES, st.booleans())
def test_any_value_is_read_from_json_and_from_python(value, is_ascii):
    source = json.dumps({"a": value}, ensure_ascii=is_ascii)
    assert reply("llama3_json", list(f'{{"name": "f", "parameters": {source}}}'), True).calls == [("f", source)]
    ((_, arguments),) = reply("pythonic", list(f"[f(a={(ascii if is_ascii else repr)(value)})]"), True).calls
    assert json.loads(arguments) == {"a": value}


def test_pythons_other_literals_are_read():
    ((_, arguments),) = reply("pythonic", list('[f(a=(1, true), b="""x\n"y" """, c=\'it\'s \\d\')]'), True).calls
    assert json.loads(arguments) == {"a": [1, True], "b": 'x\n"y" ', "c": "it's \\d"}


FRAGMENTS = [F, G, hermes(F), f"[TOOL_CALLS][{G}]", *["<tool_call>", "</tool_call>", "<|python_tag|>", "[TOOL_CALLS]"]]
FRAGMENTS += [*["<think>", "</think>", "</th", "<tool", "[", "]", "{", ";", ",", "<", "a"], " ", "\n"]
FRAGMENTS += [xml("f", a=1), "<function=f>", "<parameter=a>", "</parameter>", "</function>", "f(a=", "'", '"', ")", "}"]
FRAGMENTS += ["<|tool_call>call:f{", '<|"|>', "}<tool_call|>", "<|channel>", "<channel|>", "[ARGS]", "[f()]", "\\"]
FRAGMENTS += ["<|channel|>analysis", " to=functions.f", "<|message|>", "<|end|>", "<|tool_call_start|>", "{}"]


@given(
    st.lists(st.sampled_from(FRAGMENTS), max_size=8).map("".join),
    st.lists(st.integers(0, 200), max_size=30),
    st.booleans(),
)
def test_streamed_and_whole_replies_agree_however_the_text_is_cut(text, cuts, opened):
    places = sorted([0, len(text), *(cut % (len(text) + 1) for cut in cuts)])
    for parser in TOOL_CALL_FORMATS:
        whole = reply(parser, [text], False, opened)
        assert reply(parser, [text[start:end] for start, end in pairwise(places)], True, opened) == whole
        assert reply(parser, [*text, ""], True, opened) == whole
        if not (opened or whole[2] or "<think>" in text or "channel" in text or parser == "openai"):
            assert whole[1] == text
