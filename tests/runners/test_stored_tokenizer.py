"""The tokenizer of the packed cache against transformers' own. CHAT_TEMPLATES may name a folder of more templates."""

import copy
import os
import pickle
from pathlib import Path

import jinja2
import pytest
import transformers

from rollserve_engine.generation.tokenizer import Tokenizer
from rollserve_engine.runners.packed_cache.stored_tokenizer import stored_form
from tests.schemas.test_template_round_trips import OWN
from tests.support.checkpoints import CORPUS, SMOLLM2, byte_level_tokenizer, from_hub, sentencepiece_tokenizer

PUBLISHED = sorted(Path(os.environ["CHAT_TEMPLATES"]).glob("*.jinja")) if "CHAT_TEMPLATES" in os.environ else []
TEMPLATES = OWN | {file.stem: file.read_text() for file in PUBLISHED}
TEMPLATES["all features"] = """
{% set state = namespace(count=0) %}{{ eos_token }}{{ strftime_now("%Y") }}{{ documents }}{{ dict(a=1) | tojson(indent=1) }}
{% for m in messages %}
    {% if m.role == "tool" %}{% continue %}{% endif %}
    {% set state.count = state.count + 1 %}
    {% generation %}{{ state.count }}{{ m.thinking }}{{ m.content | trim if m.content is string else m.content[0].text }}{% endgeneration %}
{% endfor %}{{ enable_thinking }}"""  # noqa: E501
TOOL = {"type": "function", "function": {"name": "f", "description": "é<", "parameters": {"properties": {}}}}
CALL = {"id": "call00000", "type": "function", "function": {"name": "f", "arguments": {"a": "ü"}}}
USER = {"role": "user", "content": " Hi <b> "}
CHATS = [
    ([{"role": "system", "content": "Be brief."}, USER], {"add_generation_prompt": True, "enable_thinking": False}),
    ([USER, {"role": "assistant", "content": "Well, "}], {"continue_final_message": True}),
    ([USER, {"role": "assistant", "content": [{"type": "text", "text": "So "}]}], {"continue_final_message": True}),
    (
        [
            USER,
            {"role": "assistant", "content": "", "reasoning_content": "Hm.", "tool_calls": [CALL], "name": None},
            {"role": "tool", "content": "1", "tool_call_id": CALL["id"]},
        ],
        {"tools": [TOOL], "documents": [{"title": "t", "text": "x"}]},
    ),
]


def both(original):
    return Tokenizer(original), Tokenizer(pickle.loads(pickle.dumps(stored_form(original))))


def rendered(tokenizer, messages, options):
    try:
        return tokenizer.apply_chat_template(copy.deepcopy(messages), **options)
    except Exception:
        return None


@pytest.mark.parametrize("name", TEMPLATES)
def test_chats_are_rendered_alike(name):
    original = copy.deepcopy(byte_level_tokenizer())
    original.chat_template = {"default": TEMPLATES[name], "tool_use": TEMPLATES[name] + "!"}
    theirs, ours = ([rendered(tokenizer, *chat) for chat in CHATS] for tokenizer in both(original))
    assert ours == theirs
    assert any(ours)


@pytest.mark.parametrize("kind", ["SmolLM2", "SentencePiece"])
def test_texts_are_encoded_alike(tmp_path, kind):
    def facts(tokenizer):
        ids = tokenizer.encode(" ".join(CORPUS) + "<|im_end|></s>")
        special = tokenizer.special_ids, tokenizer.added_ids, tokenizer.start_ids, tokenizer.longest_token
        return ids, tokenizer.decode(ids), special, tokenizer.token_bytes.known

    is_real = kind == "SmolLM2"
    original = (
        transformers.AutoTokenizer.from_pretrained(from_hub(SMOLLM2)) if is_real else sentencepiece_tokenizer(tmp_path)
    )
    theirs, ours = both(original)
    assert facts(ours) == facts(theirs)


def test_a_tokenizer_with_code_of_its_own_is_not_stored():
    assert stored_form(transformers.ByT5Tokenizer()) is None


@pytest.mark.parametrize(
    "template",
    [
        "{{ messages.append(1) }}",
        "{{ dict.clear(messages[0]) }}",
        "{{ namespace(__call__=1) }}",
        "{{ ''.__class__() }}",
    ],
)
def test_a_template_stays_in_its_sandbox(template):
    with pytest.raises(jinja2.TemplateError):
        stored_form(byte_level_tokenizer()).apply_chat_template([USER], chat_template=template)
