"""The work for a token does not grow with the text before it. Work is counted, not timed."""

import sys

import pytest

from rollserve_engine.generation.detokenizer import MAX_PENDING_TOKENS, Detokenizer
from rollserve_engine.generation.engine import Engine
from rollserve_engine.generation.scheduling.scheduler import MAX_SCORED_CHUNK
from rollserve_engine.generation.stop_strings import StopStrings
from rollserve_engine.generation.tokenizer import Tokenizer
from rollserve_engine.protocol.config import EngineConfig
from rollserve_engine.protocol.generate import Generate, GeneratedToken, PromptScored
from rollserve_engine.protocol.sampling_params import SamplingParams, Tool, ToolCalls
from rollserve_engine.schemas.chat.output_parser import OutputParser
from rollserve_engine.schemas.rendering import CompletionOutput
from rollserve_engine.schemas.request import GenerationRequest
from tests.support.in_process import run_steps
from tests.support.parrot import SmallTokenizer
from tests.support.scripted import ByteTokenizer, ScriptedBackend


def characters_read(action):
    """The lengths of the strings on which it calls a method, one for each call."""
    lengths = []

    def note(frame, event, function):
        if event == "c_call" and isinstance(text := getattr(function, "__self__", None), str):
            lengths.append(len(text))

    sys.setprofile(note)
    try:
        action()
    finally:
        sys.setprofile(None)
    return lengths


@pytest.mark.parametrize("near", ["a" * 999 + "b", "a" * 500 + "b" + "a" * 499, "ab" + "a" * 998])
def test_stop_strings_that_nearly_match_take_a_few_comparisons_for_a_character(near):
    stops, released = StopStrings([near, near + "c"], include_match=False), []
    calls = characters_read(lambda: released.extend(stops.push("a") for _ in range(2000)))
    assert len(calls) < 2000 * 2 * 8
    assert "".join(released) + stops.push(near[near.index("b") :]) == "a" * (2000 - near.index("b"))
    assert stops.matched


@pytest.mark.parametrize("original", [SmallTokenizer, ByteTokenizer])
def test_broken_bytes_without_end_are_not_decoded_again_and_again(original):
    tokenizer, sizes = Tokenizer(original()), []
    broken, decode = tokenizer.encode("龘")[-1], tokenizer.decode
    tokenizer.decode = lambda ids: sizes.append(len(ids)) or decode(ids)
    text = Detokenizer(tokenizer, [], skip_special_tokens=True)
    pieces = [text.push(id) for id in [broken] * 500 + tokenizer.encode("龘a")]
    assert "".join(pieces) + text.flush() == "\ufffd" * 500 + "龘a"
    assert max(sizes) < 2 * MAX_PENDING_TOKENS


def parser_for(name, thinks=False):
    calls = ToolCalls([Tool("f", "{}", ["a"])], name, parallel=True, optional=True)
    request = GenerationRequest([""], SamplingParams(1, thinks=thinks), tool_calls=calls)
    return OutputParser(request, CompletionOutput("", 0, 0))


@pytest.mark.parametrize("thinks", [False, True])
def test_whitespace_that_a_parser_holds_back_is_read_once(thinks):
    parser = parser_for("llama3_json", thinks)
    assert max(characters_read(lambda: [parser.push("\n", last=False) for _ in range(500)])) < 20
    assert parser.push("a", last=True).content == "\n" * 500 + "a"


@pytest.mark.parametrize(
    ("name", "start"),
    [
        ("hermes", '<tool_call>{"name": "f", "arguments": {"a": "'),
        ("qwen3_coder", "<tool_call><function=f><parameter=a>"),
        ("gemma4", '<|tool_call>call:f{a:<|"|>'),
        ("pythonic", "[f(a='"),
    ],
)
def test_a_long_argument_is_read_once(name, start):
    parser, deltas = parser_for(name), []
    parser.push(start, last=False)
    assert max(characters_read(lambda: deltas.extend(parser.push("word ", last=False) for _ in range(500)))) < 20
    assert "".join(call.arguments for delta in deltas[1:] for call in delta.calls) == "word " * 499


def test_a_flood_of_malformed_calls_is_content_after_one_try_at_each():
    def work(count):
        text, deltas = "<tool_call>{?" * count, []
        calls = characters_read(lambda: deltas.append(parser_for("hermes").push(text, last=True)))
        assert (deltas[0].content, deltas[0].calls) == (text, [])
        return len(calls)

    assert work(1000) < 11 * work(100)


def test_a_long_prompt_is_scored_in_small_steps_that_a_stream_shares():
    engine = Engine(ScriptedBackend(EngineConfig("", max_batch_size=2, threads=1)), 2)
    engine.add(Generate(1, list(b"a>"), SamplingParams(100)))
    engine.add(Generate(2, list(b"a>" + b"b" * 2000), SamplingParams(0, alternatives=5, score_prompt=True)))
    scored = 0
    while 2 in engine.jobs:
        events = run_steps(engine, 1)
        count = sum(len(event.tokens) for event in events if isinstance(event, PromptScored))
        assert 0 < count <= MAX_SCORED_CHUNK + 1
        assert [event.id for event in events if isinstance(event, GeneratedToken)] == [1]
        scored += count
    assert scored == 2002
