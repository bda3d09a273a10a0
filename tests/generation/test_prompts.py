"""What reaches the model: chat templates, special tokens and truncation, from a request's body to its ids."""

import json
from types import SimpleNamespace

import jinja2
import pytest
import tokenizers

from rollserve.api.djl import parsing as djl
from rollserve.api.openai import parsing as openai
from rollserve_engine.generation.backend import Capacity
from rollserve_engine.generation.input_processor import InvalidPrompt, PromptTooLong, tokenize_request
from rollserve_engine.generation.tokenizer import Tokenizer
from rollserve_engine.generation.truncation import PIECE
from rollserve_engine.protocol.frames import FrameReader, encode
from rollserve_engine.protocol.generate import ChatPrompt, Tokenize
from rollserve_engine.protocol.sampling_params import SamplingParams
from rollserve_engine.schemas.chat.parser_settings import ParserSettings
from rollserve_engine.schemas.openai.renderers import ResponseMetadata

METADATA = ResponseMetadata("id", 0, "m")


class BosTokenizer:
    """A token for each byte, after a BOS. It counts the characters that it is given."""

    all_special_ids = (0,)

    def __init__(self, template):
        self.inner = tokenizers.ByteLevelBPETokenizer()
        self.inner.train_from_iterator([], 257, show_progress=False, special_tokens=["<s>"])
        self.inner.post_processor = tokenizers.processors.TemplateProcessing("<s> $A", special_tokens=[("<s>", 0)])
        self.added_tokens_decoder, self.get_vocab = self.inner.get_added_tokens_decoder(), self.inner.get_vocab
        self.template, self.characters_read = jinja2.Template(template), 0
        self.chat_template = template

    def apply_chat_template(self, messages, **options):
        return self.template.render(messages=messages, **options)

    def encode(self, text, add_special_tokens, **_):
        self.characters_read += len(text)
        return self.inner.encode(text, add_special_tokens=add_special_tokens).ids

    def decode(self, ids, **_):
        return self.inner.decode(ids, skip_special_tokens=False)


def each(body):
    return "<s>{% for m in messages %}[{{ m.role }}]" + body + "{% endfor %}"


STRINGS = each("{{ m.content }}")
PARTS = each("{% for part in m.content %}{{ part.text }}{% endfor %}")


def model(template=STRINGS, length=1000, content_format=None, **capacity):
    tokenizer = Tokenizer(BosTokenizer(template))
    tokenizer.content_format = content_format
    return SimpleNamespace(tokenizer=tokenizer, capacity=Capacity(1, 1, length, 1, 257, **capacity))


def seen(backend, reasoning_parser=None, **body):
    """The text that the model is given."""
    if "inputs" in body:
        request = djl.parse({"inputs": body.pop("inputs"), "parameters": body}, "", djl.FormatSettings(), 0).request
    elif "prompt" in body:
        request = openai.parse_completion(body, METADATA, 0).request
    else:
        request = openai.parse_chat(body, METADATA, 0, ParserSettings("hermes", True, reasoning_parser)).request
    (message,) = FrameReader().feed(encode([Tokenize(0, request.prompts, request.parameters, request.names)]))
    return backend.tokenizer.decode(tokenize_request(message, backend).prompt_ids[0])


def said(**texts):
    return [{"role": role, "content": text} for role, text in texts.items()]


CHAT = [*said(system="s", user="u", assistant="a", tool="t"), *said(user=[{"type": "text", "text": "x"}, "y"])]


@pytest.mark.parametrize(
    "template",
    [
        STRINGS,
        PARTS,
        each("{{ m.content | trim }}"),
        each("{{ '' + m.content[0].text }}"),
        each("{{ m.content | selectattr('type', 'equalto', 'text') | map(attribute='text') | join }}"),
        each("{{ m.content if m.content is string else m.content[0].text }}"),
        each("{{ m.content if m.role == 'system' else m.content[0].text }}"),
        each("{{ m.content[0].text if m.role == 'tool' else m.content }}"),
        "{% macro text(c) %}{% for p in c %}{{ p.text }}{% endfor %}{% endmacro %}" + each("{{ text(m.content) }}"),
    ],
)
def test_a_template_gets_the_form_that_it_reads(template):
    assert seen(model(template), messages=CHAT) == "<s>[system]s[user]u[assistant]a[tool]t[user]x\ny"


def test_the_setting_chooses_the_form():
    either = each("{{ m.content is string }}{{ m.content if m.content is string else m.content[0].text }}")
    texts = [seen(model(either, content_format=form), messages=said(user="u")) for form in (None, "string", "openai")]
    assert texts == ["<s>[user]Trueu", "<s>[user]Trueu", "<s>[user]Falseu"]
    with pytest.raises(InvalidPrompt, match=r"messages\[0\].*option.chat_template_content_format is string"):
        seen(model(PARTS, content_format="string"), messages=said(user="u"))


@pytest.mark.parametrize(
    ("template", "lost"),
    [
        (each("{{ m.text }}"), 0),
        (each("{{ m.content if m.role != 'system' }}"), 0),
        (each("{{ m.content if m.role != 'tool' }}"), 3),
        (each("{{ m.content if loop.index < 5 }}"), 4),
    ],
)
def test_a_text_that_does_not_reach_the_prompt_is_refused(template, lost):
    with pytest.raises(InvalidPrompt, match=rf"leaves the text of `messages\[{lost}\]`"):
        seen(model(template), messages=CHAT)


@pytest.mark.parametrize(
    ("shown", "arguments", "expected"),
    [
        ("{{ arguments }}", '{"a": 1', '{"a": 1'),
        ("{{ arguments }}", "[1]", "[1]"),
        ("{{ arguments }}", '{"a": "\\ud800"}', '{"a": "\\ud800"}'),
        ("{{ arguments }}", "null", "{}"),
        ("{{ arguments | items | list }}", '{"a": 1}', "[('a', 1)]"),
        ("{{ arguments | items | list }}", '{"a": 1', "[]"),
        ("{{ '' + arguments }}", '{"a": 1}', '{"a": 1}'),
    ],
)
def test_a_conversation_goes_on_whatever_an_earlier_call_held(shown, arguments, expected):
    calls = "{% for call in m.tool_calls %}{% set arguments = call.function.arguments %}" + shown + "{% endfor %}"
    call = {"id": "c", "type": "function", "function": {"name": "no such tool!", "arguments": arguments}}
    messages = [*said(user="u"), {"role": "assistant", "tool_calls": [call]}, *said(tool=None)]
    text = seen(model(each("{{ m.content }}" + calls)), messages=messages)
    assert text == f"<s>[user]u[assistant]{expected}[tool]"


@pytest.mark.parametrize(
    ("fields", "shown", "expected"),
    [
        ({"documents": [{"text": "d"}]}, "{{ documents[0].text }}", "d"),
        ({"reasoning_effort": "low"}, "{{ reasoning_effort or 'low' }}", "low"),
        ({"reasoning_effort": "high"}, "{{ 'quiet' if enable_thinking is false }}", ""),
    ],
)
def test_a_field_for_the_template_is_read_or_refused(fields, shown, expected):
    assert seen(model(STRINGS + shown), messages=said(user="u"), **fields) == f"<s>[user]u{expected}"
    with pytest.raises(InvalidPrompt, match=f"ignores `{next(iter(fields))}`"):
        seen(model(), "qwen3", messages=said(user="u"), **fields)


def test_a_model_that_never_thinks_takes_any_reasoning_effort():
    assert seen(model(), messages=said(user="u"), reasoning_effort="high") == "<s>[user]u"


def test_special_tokens_are_added_as_asked():
    backend = model(STRINGS.removeprefix("<s>"))
    for body, expected in (({"inputs": "u"}, "u"), ({"prompt": "u"}, "u"), ({"messages": said(user="u")}, "[user]u")):
        assert seen(backend, **body, add_special_tokens=False) == expected
        assert seen(backend, **body, add_special_tokens=True) == "<s>" + expected
        assert seen(backend, **body) == "<s>" * ("messages" not in body) + expected


@pytest.mark.parametrize("text", ["abcdef", "x" * 5 * PIECE + "abcdef"], ids=["short", "long"])
def test_truncation_keeps_the_bos(text):
    backend = model()
    assert seen(backend, inputs=text, truncate=4) == "<s>def"
    assert seen(backend, inputs=text, truncate=4, add_special_tokens=False) == "cdef"
    assert seen(backend, inputs=text, truncate=1) == "f"
    assert seen(backend, messages=said(user=text), truncate_prompt_tokens=4) == "<s>def"
    assert seen(backend, prompt=backend.tokenizer.encode(text), truncate_prompt_tokens=4) == "<s>def"
    assert seen(model(length=7), prompt=text, truncate_prompt_tokens=-1, max_tokens=3) == "<s>def"


@pytest.mark.parametrize("truncate", [None, 10**6, 32_000])
def test_a_huge_prompt_costs_about_a_context_of_reading(truncate):
    backend, text = model(length=32_768), "😀" * 2_600_000 + "abc"
    if truncate == 32_000:
        assert seen(backend, inputs=text, truncate=truncate) == "<s>" + text[-8002:]
    else:
        with pytest.raises(PromptTooLong, match="more than 32767 tokens"):
            seen(backend, inputs=text, truncate=truncate)
    assert backend.tokenizer.original.characters_read < 6 * PIECE


def test_a_long_prompt_that_just_fits_is_whole():
    text = "a" * (3 * PIECE + 5)
    assert seen(model(length=len(text) + 2), inputs=text) == "<s>" + text
    with pytest.raises(PromptTooLong, match=f"has {len(text) + 1} tokens"):
        seen(model(length=len(text) + 1), inputs=text)


LONG = "x" * 30


@pytest.mark.parametrize(
    ("body", "hint"),
    [
        ({"inputs": LONG}, "set `truncate`"),
        ({"inputs": LONG, "truncate": 25}, "lower `truncate`"),
        ({"prompt": LONG}, "set `truncate_prompt_tokens`"),
        ({"messages": said(user=LONG)}, "set `truncate_prompt_tokens`"),
        ({"prompt": "x", "max_tokens": 20}, "lower `max_tokens`"),
        ({"messages": said(user="x"), "max_completion_tokens": 20}, "lower `max_completion_tokens`"),
    ],
)
def test_a_hint_names_the_field_of_the_route(body, hint):
    with pytest.raises(PromptTooLong, match=f"{hint}$"):
        seen(model(length=20), **body)


@pytest.mark.parametrize(
    ("body", "field"),
    [
        ({"inputs": "x", "decoder_input_details": True}, "decoder_input_details"),
        ({"prompt": "x", "echo": True, "logprobs": 0}, "echo"),
    ],
)
def test_an_encoder_decoder_names_the_field_that_asked_for_scores(body, field):
    with pytest.raises(InvalidPrompt, match=f"leave out `{field}`$"):
        seen(model(encodes_prompt=True), **body)


def test_long_prompts_cross_the_socket_unescaped():
    text = '😀"\0' * 10_000
    message = Tokenize(1, [text, "short", ChatPrompt(text + "!", ["documents"]), [1, 2]], SamplingParams(1))
    frame = encode([message])
    assert list(FrameReader().feed(frame)) == [message]
    assert len(frame) < 2 * len(text.encode()) + 2000 < len(json.dumps(text)) * 2
