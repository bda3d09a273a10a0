"""Thinking, content and tool calls, as the chat's renderers give them for any cutting of a text."""

import json
import re
from itertools import pairwise

import pytest
from hypothesis import given
from hypothesis import strategies as st

from rollserve.api.openai.parsing import parse_chat
from rollserve_engine.protocol.generate import GeneratedToken, Tokenized
from rollserve_engine.schemas.chat.formats import ParserSettings
from rollserve_engine.schemas.openai.renderers import ResponseMetadata

TOOLS = [{"type": "function", "function": {"name": name}} for name in ("f", "g")]
F, G = '{"name": "f", "arguments": {"a": 1e999}}', '{"name":"g","parameters":{"s": "</tool_call>; é"}}'
CALL_F, CALL_G = ("f", '{"a": 1e999}'), ("g", '{"s": "</tool_call>; é"}')


def hermes(*calls):
    return "\n".join(f"<tool_call>\n{call}\n</tool_call>" for call in calls)


def reply(parser, pieces, stream, opened=False, reason="eos_token", **fields):
    """The thinking, the content, the calls and the finish reason."""
    body = {"messages": [{"role": "user", "content": "x"}], "tools": TOOLS, "stream": stream, **fields}
    parsers = ParserSettings(parser, reasoning_parser="qwen3")
    renderer = parse_chat(body, ResponseMetadata("id", 0, "m"), 0, parsers, json_lines=True)
    events = [
        GeneratedToken(1, 0, piece, 0.0, finish_reason=reason if at == len(pieces) else None)
        for at, piece in enumerate(pieces, 1)
    ]
    sent = "".join(renderer.feed(0, event) for event in [Tokenized(1, [[0]], [None], opened), *events]) + renderer.end()
    choices = [json.loads(line)["choices"][0] for line in sent.split("\n") if line]
    parts = [choice["delta" if stream else "message"] for choice in choices]
    calls = [call for part in parts for call in part.get("tool_calls", ())]
    assert [call.get("index") for call in calls] == [index if stream else None for index in range(len(calls))]
    assert len({call["id"] for call in calls}) == len(calls)
    assert all(re.fullmatch("[a-z0-9]{9}" if parser == "mistral" else "call_.+", call["id"]) for call in calls)
    texts = ["".join(part.get(key) or "" for part in parts) for key in ("reasoning_content", "content")]
    return *texts, [tuple(call["function"].values()) for call in calls], choices[-1]["finish_reason"]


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


FRAGMENTS = [F, G, hermes(F), f"[TOOL_CALLS][{G}]", *["<tool_call>", "</tool_call>", "<|python_tag|>", "[TOOL_CALLS]"]]
FRAGMENTS += [*["<think>", "</think>", "</th", "<tool", "[", "]", "{", ";", ",", "<", "a"], " ", "\n"]


@given(
    st.lists(st.sampled_from(FRAGMENTS), max_size=8).map("".join),
    st.lists(st.integers(0, 200), max_size=30),
    st.booleans(),
)
def test_streamed_and_whole_replies_agree_however_the_text_is_cut(text, cuts, opened):
    places = sorted([0, len(text), *(cut % (len(text) + 1) for cut in cuts)])
    for parser in ("hermes", "llama3_json", "mistral"):
        whole = reply(parser, [text], False, opened)
        assert reply(parser, [text[start:end] for start, end in pairwise(places)], True, opened) == whole
        assert reply(parser, [*text, ""], True, opened) == whole
        if not (opened or whole[2] or "<think>" in text):
            assert whole[1] == text
