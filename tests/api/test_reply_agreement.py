"""A reply's text, tokens, bytes, offsets and counts agree, in every format, streamed or not, across a crash.

Requests go through the real parsers, request state, frames and renderers. Only the logits are made up.
"""

import json
from functools import cache
from itertools import accumulate
from types import SimpleNamespace

import pytest
import tokenizers
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from rollserve.api.djl.renderers import JsonLinesRenderer, JsonRenderer, JsonStreamRenderer, ResponseOptions
from rollserve.api.openai.parsing import parse_chat, parse_completion
from rollserve.api.tgi import parsing as tgi
from rollserve_engine.generation.backend import Backend, Capacity, Result
from rollserve_engine.generation.request_state import RequestState
from rollserve_engine.generation.sampler import Choice
from rollserve_engine.generation.tokenizer import Tokenizer
from rollserve_engine.protocol.frames import FrameReader, encode
from rollserve_engine.protocol.generate import Failed, Generate, GeneratedToken, Tokenized
from rollserve_engine.schemas.chat.parser_settings import ParserSettings
from rollserve_engine.schemas.openai.renderers import ResponseMetadata
from tests.support.scripted import ByteTokenizer

WORDS = ["the", " dog", " ", "\n\n", "é", "<", "\ufffd", "Привет", " мир", "你好", "龘", "안녕", "ไทย"]
WORDS += ["مرحبا", "नमस्ते", "👩\u200d👧"]
SPECIAL = ["</s>", "<s>", "<|im_end|>", "<think>", "</think>"]
CALL = '<tool_call>{"name": "f", "arguments": {"é": 1}}</tool_call>'
PLAIN = st.lists(st.sampled_from(WORDS), min_size=1, max_size=8).map("".join)
MARKED = st.lists(st.sampled_from([*WORDS, *SPECIAL[2:], CALL, "<tool_call>"]), max_size=8).map("".join)
METADATA, CHUNK = ResponseMetadata("id", 0, "m"), 5
quick = settings(max_examples=25)


def wrap(trained):
    added = trained.get_added_tokens_decoder()
    return Tokenizer(
        SimpleNamespace(
            backend_tokenizer=trained, added_tokens_decoder=added, all_special_ids=(), get_vocab=trained.get_vocab
        )
    )


def byte_level():
    """Its merges cut across characters, as those of GPT-2 do."""
    trained = tokenizers.ByteLevelBPETokenizer()
    trained.train_from_iterator(["".join(WORDS)] * 2, 310, show_progress=False, special_tokens=SPECIAL)
    return wrap(trained._tokenizer)


def sentencepiece():
    """As Llama 2's: it adds BOS and a space, and falls back to bytes."""
    merges = [("t", "h"), ("th", "e"), ("▁", "the"), ("▁", "d"), ("你", "好")]
    pieces = [*SPECIAL, *(f"<0x{byte:02X}>" for byte in range(256)), *"▁thedogé你好<", *map("".join, merges)]
    made = tokenizers.Tokenizer(tokenizers.models.BPE({p: i for i, p in enumerate(pieces)}, merges, byte_fallback=True))
    made.add_special_tokens(SPECIAL)
    made.pre_tokenizer = tokenizers.pre_tokenizers.Metaspace(prepend_scheme="first", split=False)
    made.post_processor = tokenizers.processors.TemplateProcessing("<s> $A", special_tokens=[("<s>", 1)])
    steps = tokenizers.decoders
    made.decoder = steps.Sequence([steps.Replace("▁", " "), steps.ByteFallback(), steps.Fuse(), steps.Strip(" ", 1)])
    return wrap(made)


@cache
def backend_of(kind):
    made = {"byte-level": byte_level, "sentencepiece": sentencepiece, "opaque": lambda: Tokenizer(ByteTokenizer())}
    tokenizer = made[kind]()
    eos, size = (256, 257) if kind == "opaque" else (0, len(tokenizer.original.get_vocab()))
    logits = torch.randn(7, size, generator=torch.Generator().manual_seed(0))
    capacity = Capacity(1, 10**6, 10**6, CHUNK, size)
    return SimpleNamespace(
        **vars(Backend), tokenizer=tokenizer, eos_token_ids=frozenset({eos}), capacity=capacity, logits=logits
    )


@pytest.fixture(scope="module", params=["byte-level", "sentencepiece", "opaque"])
def backend(request):
    return backend_of(request.param)


def ids_of(backend, text):
    """As a continuation, with neither BOS nor an added space."""
    return backend.tokenizer.encode("1" + text)[len(backend.tokenizer.encode("1")) :]


def events_of(backend, request, ids):
    """Of a job whose model says `ids` and then EOS."""
    job, script = RequestState(request, backend), [*ids, *backend.eos_token_ids]
    sequence, alternatives = job.sequence, request.parameters.alternatives
    while not job.finished:
        start, sequence.computed = sequence.computed, sequence.computed + min(CHUNK, sequence.pending)
        logits = backend.logits[[position % 7 for position in range(start, sequence.computed)]]
        said, choice = len(sequence.tokens) - job.prompt_length, None
        if not sequence.pending:
            choice = Choice.of(script[min(said, len(ids))], logits[-1].log_softmax(0), alternatives)
        yield from FrameReader().feed(encode(job.advance(Result(1, logits), choice)))


def reply(backend, renderer, ids, crash=None):
    """What the client gets. With `crash`, the worker dies after that many events, and another carries on."""
    (prompt,), parameters, generated = renderer.request.prompts, renderer.request.parameters, []
    prompt_ids = backend.tokenizer.encode(prompt if isinstance(prompt, str) else "chat")
    sent = [renderer.feed(0, Tokenized(1, [prompt_ids], [None]))]
    for limit in (crash, None):
        for count, event in enumerate(events_of(backend, Generate(1, prompt_ids, parameters, generated[:]), ids)):
            if count == limit:
                break
            assert not isinstance(event, Failed), event
            generated += [event.token_id] if isinstance(event, GeneratedToken) else []
            sent.append(renderer.feed(0, event))
        else:
            break
    return "".join(sent) + renderer.end()


def records(text):
    return [json.loads(line.removeprefix("data:")) for line in text.split("\n") if line and "[DONE]" not in line]


def bytes_of(name):
    return bytes.fromhex(name[6:].replace("\\x", "")) if name.startswith("bytes:") else name.encode()


def draw_case(data, backend, texts):
    """The model's tokens, with a few stray ones among them, and the request's limits."""
    text = data.draw(texts)
    ids = ids_of(backend, text)
    for stray in data.draw(st.lists(st.integers(5, 255), max_size=2)):
        ids.insert(data.draw(st.integers(0, len(ids))), stray)
    part = st.tuples(st.integers(0, len(text)), st.integers(1, 4)).map(lambda cut: text[cut[0] : sum(cut)] or "§")
    stops = data.draw(st.lists(st.one_of(part, part.map(lambda near: near + "§")), max_size=2))
    length = data.draw(st.one_of(st.just(500), st.integers(1, len(ids) + 1)))
    fields = {"stop": stops, "include_stop_str_in_output": data.draw(st.booleans())}
    return ids, length, fields | {"skip_special_tokens": data.draw(st.booleans())}, data.draw(st.integers(0, 20))


def chat(backend, ids, crash=None, **fields):
    tools = [{"type": "function", "function": {"name": "f"}}]
    body = {"messages": [{"role": "user", "content": "x"}], "logprobs": True, "top_logprobs": 20, "tools": tools}
    parsers = ParserSettings("hermes", reasoning_parser="qwen3") if fields.pop("parsed", True) else ParserSettings()
    body |= {} if parsers.thinks else {"tools": None}
    sent = reply(backend, parse_chat(body | fields, METADATA, 0, parsers), ids, crash)
    return [record["choices"][0] for record in records(sent)]


def complete(backend, ids, crash=None, **fields):
    return records(reply(backend, parse_completion({"logprobs": 20} | fields, METADATA, 0), ids, crash))


@quick
@given(data=st.data(), opening=st.sampled_from(["", "<think>é", " <think>龘</think>\n\n"]), parsed=st.booleans())
def test_a_chats_logprobs_spell_its_content(backend, data, opening, parsed):
    ids, length, fields, crash = draw_case(data, backend, MARKED.map(lambda text: opening + text))
    (whole,) = chat(backend, ids, max_tokens=length, parsed=parsed, **fields)
    content, entries = whole["message"]["content"] or "", whole["logprobs"]["content"]
    assert b"".join(bytes(entry["bytes"]) for entry in entries).decode(errors="replace") == content
    for entry in entries:
        assert bytes_of(entry["token"]) == bytes(entry["bytes"]) != b""
        assert len({top["token"] for top in entry["top_logprobs"]}) == 20

    role, *chunks = chat(backend, ids, crash, max_tokens=length, parsed=parsed, stream=True, **fields)
    assert role["delta"] == {"role": "assistant", "content": ""}
    assert not any("role" in chunk["delta"] for chunk in chunks)
    assert "".join(chunk["delta"]["content"] or "" for chunk in chunks) == content
    assert [entry for chunk in chunks for entry in chunk["logprobs"]["content"]] == entries
    assert chunks[-1]["finish_reason"] == whole["finish_reason"]


@quick
@given(data=st.data(), prompt=PLAIN, echo=st.booleans(), scores_only=st.sampled_from([False, False, True]))
def test_a_completions_tokens_lie_at_their_offsets(backend, data, prompt, echo, scores_only):
    ids, length, fields, crash = draw_case(data, backend, MARKED)
    fields |= {"prompt": prompt, "echo": echo, "max_tokens": 0 if scores_only else length}
    (whole,) = complete(backend, ids, **fields)
    (choice,), usage = whole["choices"], whole["usage"]
    text, logprobs = choice["text"], choice["logprobs"]
    assert text.startswith(prompt * echo)
    assert not scores_only or (text, choice["finish_reason"]) == (prompt * echo, "length")
    assert {*map(len, logprobs.values())} == {usage["total_tokens" if echo else "completion_tokens"]}
    pieces = [bytes_of(name) for name in logprobs["tokens"]]
    assert b"".join(pieces).decode(errors="replace") == text
    for before, piece, offset in zip(accumulate(pieces, initial=b""), pieces, logprobs["text_offset"], strict=False):
        assert not piece or offset == len((before + piece[:1]).decode(errors="replace")) - 1
    assert logprobs["text_offset"] == sorted(logprobs["text_offset"])
    for name, logprob, top in list(zip(*list(logprobs.values())[:3], strict=True))[echo:]:
        assert (top[name], len(top) >= 20) == (logprob, True)

    *chunks, last = complete(backend, ids, crash, stream=True, stream_options={"include_usage": True}, **fields)
    choices = [chunk["choices"][0] for chunk in chunks]
    assert ("".join(one["text"] for one in choices), last["usage"]) == (text, usage)
    assert {key: [item for one in choices for item in one["logprobs"][key]] for key in logprobs} == logprobs


@settings(max_examples=10)
@given(data=st.data(), prompt=PLAIN)
def test_djls_and_tgis_tokens_join_to_the_text(backend, data, prompt):
    ids, length, fields, crash = draw_case(data, backend, MARKED)
    fields |= {"max_new_tokens": length, "details": True, "decoder_input_details": True, "top_n_tokens": 2, "seed": 1}
    body = {"inputs": prompt, "parameters": fields}
    request, options = tgi.parse(body, 0, stream=False).request, ResponseOptions(True, False, False)
    buffered = reply(backend, JsonRenderer(request, options), ids)
    assert reply(backend, JsonStreamRenderer(request, options), ids, crash) == buffered
    for whole, streamed in [
        (buffered, JsonLinesRenderer(request, options)),
        (reply(backend, tgi.parse(body, 0, stream=False), ids), tgi.parse(body, 0, stream=True)),
    ]:
        text, details = json.loads(whole).values()
        assert "".join(token["text"] for token in details["tokens"]) == text
        assert len(details["tokens"]) == len(details["top_tokens"]) == details["generated_tokens"]
        assert "".join(token["text"] for token in details["prefill"]).endswith(prompt)
        lines = records(reply(backend, streamed, ids, crash))
        assert [line["token"] for line in lines] == details.pop("tokens")
        assert (lines[-1]["generated_text"], lines[-1]["details"]) == (text, details)


def test_a_split_character_has_its_bytes_and_neither_thinking_nor_calls_have_entries(backend):
    (choice,) = chat(backend, ids_of(backend, f"<think>the</think>\n\n鱻{CALL}"))
    entries = [(entry["token"], entry["bytes"]) for entry in choice["logprobs"]["content"]]
    assert entries == [("bytes:\\xe9", [0xE9]), ("bytes:\\xb1", [0xB1]), ("bytes:\\xbb", [0xBB])]


def test_bos_takes_no_room_in_an_echo():
    backend = backend_of("sentencepiece")
    (whole,) = complete(backend, ids_of(backend, " the"), prompt="the the", echo=True)
    logprobs = whole["choices"][0]["logprobs"]
    assert (logprobs["tokens"], logprobs["text_offset"]) == (["", "the", " the", " the", ""], [0, 0, 3, 7, 11])


@pytest.mark.parametrize("kind", ["byte-level", "sentencepiece"])
@pytest.mark.parametrize("crash", [None, 1, 2, 3])
@pytest.mark.parametrize(
    ("stop", "text"),
    [
        ("<|im_end|>", "the"),
        ("e<|im_end|>\n", "th"),
        ("<|im_end|>\ndo", "the"),
        ("e\nd", "th"),  # The client would see this one, though a special token lies in it.
        ("end", None),
        ("<|im_end|>dog", None),
    ],
)
def test_a_stop_string_sees_the_skipped_tokens_that_it_holds(kind, crash, stop, text):
    backend = backend_of(kind)
    ids = ids_of(backend, "the<|im_end|>\ndog")
    (whole,) = complete(backend, ids, crash, prompt="a", stop=stop, ignore_eos=True, max_tokens=len(ids))
    (choice,) = whole["choices"]
    assert (choice["text"], choice["finish_reason"]) == ((text, "stop") if text else ("the\ndog", "length"))


def test_eos_stops_as_a_string_when_it_is_ignored(backend):
    for ignore_eos, reason in [(True, "stop_sequence"), (False, "eos_token")]:
        body = {"inputs": "a", "parameters": {"stop": ["</s>"], "ignore_eos": ignore_eos, "details": True}}
        text, details = json.loads(reply(backend, tgi.parse(body, 0, stream=False), ids_of(backend, "é"))).values()
        assert (text, details["finish_reason"]) == ("é", reason)
