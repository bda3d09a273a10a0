"""A summarizer that is asked with no parameters writes by its generation_config.json, in either mode."""

import copy
import json

import pytest
import torch
import transformers

from rollserve.api.djl.parsing import read_generation_request
from rollserve_engine.generation.engine import Engine
from rollserve_engine.protocol.generate import Generate
from rollserve_engine.schemas.fields import Fields
from rollserve_engine.tasks import TaskRequest
from tests.support import in_process
from tests.support.checkpoints import CORPUS, FALLBACK, byte_level_tokenizer, save_tiny
from tests.support.task_checkpoints import ask, load

EOS = 2
# As facebook/bart-large-cnn has them.
SETTINGS = {"max_length": 142, "min_length": 56, "no_repeat_ngram_size": 3, "num_beams": 4, "length_penalty": 2.0} | {
    "early_stopping": True,
    "forced_bos_token_id": 0,
    **dict.fromkeys(("decoder_start_token_id", "eos_token_id", "forced_eos_token_id"), EOS),
}


@pytest.fixture(scope="module")
def path(tmp_path_factory):
    tokenizer = copy.deepcopy(byte_level_tokenizer())
    tokenizer.eos_token = tokenizer.convert_ids_to_tokens(EOS)  # Its own end of text counts too.
    path = save_tiny(tmp_path_factory.mktemp("bart"), *FALLBACK["bart"], tokenizer=tokenizer)
    (path / "generation_config.json").write_text(json.dumps(SETTINGS))
    return path


@pytest.fixture(scope="module")
def backend(path):
    return in_process.load(path)


@pytest.fixture(scope="module")
def task(path):
    return load(path)


def theirs(task, **options):
    ids = torch.tensor([task.tokenizer.encode(CORPUS[0])])
    return task.model.generate(ids, attention_mask=torch.ones_like(ids), **options)[0, 1:].tolist()


def rolling(backend, task, **parameters):
    request, _ = read_generation_request(Fields("", {"inputs": CORPUS[0], "parameters": parameters}), 0, 30)
    engine = Engine(backend, 1)
    engine.add(Generate(1, task.tokenizer.encode(CORPUS[0]), request.parameters))
    return in_process.tokens_of(in_process.run_steps(engine), 1)


def test_the_rolling_engine_follows_the_length_and_the_rule_on_repeats(backend, task):
    expected = theirs(task, num_beams=1)
    assert len(expected) == 141
    assert rolling(backend, task) == expected[:-1]  # Its last is the forced end of text.


def test_the_minimum_holds_back_an_early_end(backend, task):
    eager = {"logit_bias": {str(EOS): 100}}
    assert rolling(backend, task, **eager).index(EOS) == SETTINGS["min_length"] - 1
    assert rolling(backend, task, min_new_tokens=0, **eager) == [0, EOS]


def test_a_requests_own_parameters_come_first(backend, task):
    expected = theirs(task, num_beams=1, no_repeat_ngram_size=0)[:20]
    assert rolling(backend, task, max_new_tokens=20, no_repeat_ngram_size=0) == expected
    assert rolling(backend, task, max_new_tokens=20) != expected


def test_plain_mode_follows_the_beam_search_too_even_in_a_stream(task):
    expected = task.tokenizer.decode(theirs(task)[:-1], skip_special_tokens=True)
    assert ask(task, CORPUS[0]) == [{"generated_text": expected}]
    assert list(task.stream(TaskRequest({"inputs": CORPUS[0], "stream": True}))) == [[expected]]


def test_settings_that_an_old_checkpoint_keeps_in_its_config_count(tmp_path):
    save_tiny(tmp_path, *FALLBACK["bart"])
    (tmp_path / "generation_config.json").unlink()
    file = tmp_path / transformers.CONFIG_NAME
    file.write_text(json.dumps(json.loads(file.read_text()) | SETTINGS))
    defaults = in_process.load(tmp_path).generation_defaults
    assert (defaults.max_new_tokens, defaults.min_tokens, defaults.no_repeat_ngram_size) == (140, 55, 3)
