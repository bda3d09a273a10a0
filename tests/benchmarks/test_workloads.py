"""Prompts have exactly the stated lengths, and share exactly the stated prefix."""

import itertools
import string
from pathlib import Path

import pytest
from tokenizers import Tokenizer, models, pre_tokenizers, processors

from benchmarks.parts.speed import WARM_UP
from benchmarks.prompts import load_vocabulary
from benchmarks.workspace import BenchmarkError
from rollserve.client.workloads import WORKLOADS, WordList, Workload

WORDS = ["".join(letters) for letters in itertools.product(string.ascii_lowercase[:11], repeat=3)]
VOCABULARY = WordList(tuple(f" {word}" for word in WORDS), added_tokens=0)


def write_tokenizer(path: Path, words: list[str], template: str = "$A") -> Tokenizer:
    tokens = ["<s>", "<unk>", "Ġthe", *(f"Ġ{word}" for word in words)]
    tokenizer = Tokenizer(models.WordLevel({token: index for index, token in enumerate(tokens)}, unk_token="<unk>"))
    tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    tokenizer.post_processor = processors.TemplateProcessing(single=template, special_tokens=[("<s>", 0)])
    tokenizer.save(str(path))
    return tokenizer


@pytest.mark.parametrize("template", ["$A", "<s> $A"])
@pytest.mark.parametrize("workload", [*WORKLOADS.values(), WARM_UP], ids=lambda workload: workload.name)
def test_prompts_have_the_token_count_they_claim(tmp_path: Path, workload: Workload, template: str) -> None:
    tokenizer = write_tokenizer(tmp_path / "tokenizer.json", WORDS, template)
    requests = workload.draw(load_vocabulary(tmp_path / "tokenizer.json"), seed=1)
    assert [len(tokenizer.encode(each.prompt).ids) for each in requests] == [each.prompt_tokens for each in requests]


def test_a_tokenizer_without_enough_words_is_refused(tmp_path: Path) -> None:
    write_tokenizer(tmp_path / "tokenizer.json", WORDS[:10])
    with pytest.raises(BenchmarkError, match="too few"):
        load_vocabulary(tmp_path / "tokenizer.json")


def test_single_is_two_short_prompts_with_long_answers() -> None:
    requests = WORKLOADS["single"].draw(VOCABULARY, seed=1)
    assert [(request.prompt_tokens, request.new_tokens) for request in requests] == [(32, 128)] * 2


def test_mixed_spans_its_ranges_and_shares_nothing() -> None:
    requests = WORKLOADS["mixed"].draw(VOCABULARY, seed=1)
    prompts, answers = {each.prompt_tokens for each in requests}, {each.new_tokens for each in requests}
    assert (len(prompts), min(prompts), max(prompts)) == (32, 32, 160)
    assert (min(answers), max(answers)) == (32, 128)
    assert len({request.prompt.split()[0] for request in requests}) == 32


def test_prefix_shares_512_tokens_and_no_more() -> None:
    prompts = [tuple(request.prompt.split()) for request in WORKLOADS["prefix"].draw(VOCABULARY, seed=1)]
    assert {len(prompt) for prompt in prompts} == {528}
    assert len({prompt[:512] for prompt in prompts}) == 1
    assert len({prompt[:513] for prompt in prompts}) == 32


@pytest.mark.parametrize("name", WORKLOADS)
def test_a_seed_repeats_and_another_gives_fresh_words_for_equal_work(name: str) -> None:
    first, again, second = (WORKLOADS[name].draw(VOCABULARY, seed) for seed in (1, 1, 2))
    assert first == again
    assert first[0].prompt[:40] != second[0].prompt[:40]
    assert sum(request.new_tokens for request in first) == sum(request.new_tokens for request in second)
