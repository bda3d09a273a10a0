"""From tokens to text, through a real Job, with real byte-level and SentencePiece tokenizers."""

from types import SimpleNamespace

import pytest
import transformers
from hypothesis import given
from hypothesis import strategies as st

from rollserve_engine.generation.backend import Capacity, Result
from rollserve_engine.generation.defaults import GenerationDefaults
from rollserve_engine.generation.request_state import RequestState
from rollserve_engine.generation.sampler import Choice
from rollserve_engine.generation.tokenizer import Tokenizer
from rollserve_engine.protocol.generate import Generate
from rollserve_engine.protocol.sampling_params import SamplingParams
from tests.support import checkpoints

TEXTS = st.one_of(
    st.text(st.characters(codec="utf-8", exclude_characters="▁"), min_size=1, max_size=30),
    st.lists(
        st.sampled_from([" ", "  ", "the", " dog", "a", "ab", "你", "龘", "👩‍👩‍👧", "é", "\n", ",", "\ufffd"]),
        min_size=1,
    ).map("".join),
)


@pytest.fixture(scope="module", params=["byte-level", "sentencepiece"])
def tokenizer(request, tmp_path_factory):
    if request.param == "sentencepiece":
        return Tokenizer(checkpoints.sentencepiece_tokenizer(tmp_path_factory.mktemp("tokenizer")))
    return Tokenizer(transformers.AutoTokenizer.from_pretrained(checkpoints.from_hub(checkpoints.SMOLLM2)))


def speak(tokenizer, prompt_ids, ids, eos=(), replay=0, **parameters):
    """The tokens of a job whose model is certain of `ids`."""
    capacity = Capacity(1, 10**6, 10**6, 1, 10**6)
    backend = SimpleNamespace(
        tokenizer=tokenizer,
        eos_token_ids=frozenset(eos),
        draw_tokens=None,
        generation_defaults=GenerationDefaults(),
        capacity=capacity,
    )
    job = RequestState(Generate(1, prompt_ids, SamplingParams(len(ids), **parameters), ids[:replay]), backend)
    tokens = []
    for id in ids[replay:]:
        job.sequence.computed = len(job.sequence.tokens)
        tokens += job.advance(Result(1), Choice(id, 0.0))
        if job.finished:
            return tokens
    raise AssertionError("the job did not end")


def split(tokenizer, prompt, text):
    """The prompt's ids and the ids that continue it with `text`."""
    prompt_ids = tokenizer.encode(prompt + "#")
    ids = tokenizer.encode(prompt + "#" + text)
    if ids[: len(prompt_ids)] != prompt_ids:  # The tokens merged across the seam.
        return prompt_ids, [id for character in text for id in split_character(tokenizer, character)]
    return prompt_ids, ids[len(prompt_ids) :]


def split_character(tokenizer, character):
    return tokenizer.encode("1" + character)[len(tokenizer.encode("1")) :]


def joined(tokens):
    return "".join(token.text for token in tokens)


@given(prompt=TEXTS, text=TEXTS)
def test_pieces_join_to_the_whole_text_and_never_break_a_character(tokenizer, prompt, text):
    prompt_ids, ids = split(tokenizer, prompt, text)
    whole = tokenizer.decode(prompt_ids + ids).removeprefix(tokenizer.decode(prompt_ids))
    assert joined(speak(tokenizer, prompt_ids, ids)) == whole


@given(text=TEXTS, data=st.data(), include=st.booleans())
def test_no_piece_of_a_stop_string_is_sent(tokenizer, text, data, include):
    prompt_ids, ids = split(tokenizer, "Say", text)
    whole = joined(speak(tokenizer, prompt_ids, ids))
    part = st.slices(len(whole)).map(lambda cut: whole[cut]).filter(bool)
    stops = data.draw(st.lists(st.one_of(part, part.map(lambda near: near + "§"), TEXTS), min_size=1, max_size=3))
    tokens = speak(tokenizer, prompt_ids, ids, stop=stops, include_stop=include)

    expected, reason = whole, "length"
    for end in range(len(whole), 0, -1):
        if matches := [stop for stop in stops if whole[:end].endswith(stop)]:
            expected, reason = whole[: end if include else end - max(map(len, matches))], "stop_sequence"
    assert (joined(tokens), tokens[-1].finish_reason) == (expected, reason)

    cut = data.draw(st.integers(0, len(tokens) - 1))
    assert speak(tokenizer, prompt_ids, ids, replay=cut, stop=stops, include_stop=include) == tokens[cut:]


def test_a_leading_space_survives(tokenizer):
    prompt_ids, ids = tokenizer.encode("The quick"), tokenizer.encode("The quick brown fox")
    assert joined(speak(tokenizer, prompt_ids, ids[len(prompt_ids) :])) == " brown fox"


def test_a_character_of_several_tokens_is_sent_once_and_whole(tokenizer):
    ids = split_character(tokenizer, "龘")
    assert len(ids) > 1
    pieces = [token.text for token in speak(tokenizer, tokenizer.encode("龘"), ids * 2)]
    assert pieces == ([""] * (len(ids) - 1) + ["龘"]) * 2


def test_a_text_cut_inside_a_character_keeps_what_came_before(tokenizer):
    ids = split_character(tokenizer, "龘")
    assert joined(speak(tokenizer, tokenizer.encode("a"), ids + ids[:1])) == "龘\ufffd"


def test_any_of_several_end_ids_ends_the_text_and_is_not_in_it(tokenizer):
    a, b, c = (split_character(tokenizer, letter)[0] for letter in "abc")
    tokens = speak(tokenizer, [a], [a, c, a], eos=[b, c])
    assert (joined(tokens), tokens[-1].finish_reason, tokens[-1].token_id) == ("a", "eos_token", c)
    assert joined(speak(tokenizer, [a], [a, c, a], eos=[b, c], ignore_eos=True)) == "aca"
    assert speak(tokenizer, [a], [a, c, a], stop_token_ids=[c])[-1].finish_reason == "stop_sequence"


def test_special_tokens_are_skipped_unless_asked_for(tokenizer):
    special, prompt_ids = max(tokenizer.special_ids), tokenizer.encode("The")
    word = tokenizer.encode("The dog")[len(prompt_ids) :]
    assert joined(speak(tokenizer, prompt_ids, [special, *word])) == " dog"
    assert (
        joined(speak(tokenizer, prompt_ids, [special, *word], skip_special_tokens=False))
        == tokenizer.decode([special]) + " dog"
    )
