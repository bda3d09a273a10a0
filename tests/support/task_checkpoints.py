"""Tiny random checkpoints with the heads of the built-in tasks, and a way to ask a task."""

import functools
import numbers
import re
import string

import pytest
import torch
import transformers

from rollserve_engine.schemas.request import InvalidRequest
from rollserve_engine.tasks import TaskRequest, load_task
from tests.support.checkpoints import CORPUS

LENGTH = 64
TEXTS = ["The dog sleeps.", CORPUS[0], "She sells unheard shells", CORPUS[2]]
LONG = "The quick brown fox jumps over the lazy dog, and she sells sea shells. " * 10
BERT = {
    "hidden_size": 32,
    "intermediate_size": 48,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "max_position_embeddings": LENGTH,
}


@functools.cache
def word_pieces():
    words = sorted({word for text in CORPUS[:3] for word in re.findall(r"\w+|\S", text)} | set(string.ascii_letters))
    tokens = ["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]", *words, *(f"##{letter}" for letter in string.ascii_letters)]
    vocabulary = {token: id for id, token in enumerate(tokens)}
    return transformers.BertTokenizer(vocab=vocabulary, do_lower_case=False, model_max_length=LENGTH)


def scramble(model):
    """The default initialisation (tiny weights, norms of 1, biases of 0) would hide most mistakes."""
    generator = torch.Generator().manual_seed(0)
    for weight in model.requires_grad_(False).parameters():
        noise = torch.randn(weight.shape, generator=generator) * 0.25
        weight.copy_(noise if weight.dim() > 1 else weight + noise)
    return model.eval()


def save_head(directory, head, model_type="bert", shape=BERT, labels=None, tokenizer=None, **options):
    """`head` is the end of an auto class's name, such as `ForMaskedLM`."""
    tokenizer = tokenizer or word_pieces()
    if labels:
        options |= {"id2label": dict(enumerate(labels)), "label2id": {label: id for id, label in enumerate(labels)}}
    config = transformers.AutoConfig.for_model(model_type, **{"vocab_size": len(tokenizer)} | shape | options)
    scramble(getattr(transformers, f"AutoModel{head}").from_config(config)).save_pretrained(directory)
    tokenizer.save_pretrained(directory)
    return directory


def load(directory, **properties):
    return load_task({"model_id": str(directory), "device_id": "-1", **properties})


def body(inputs, **parameters):
    return {"inputs": inputs, "parameters": parameters}


def run(task, *documents):
    return task.run([TaskRequest(document) for document in documents])


def ask(task, inputs, **parameters):
    (result,) = run(task, body(inputs, **parameters))
    if isinstance(result, Exception):
        raise result
    return result


def close_to(value, tolerance=1e-4):
    """Like pytest.approx, for nested lists and objects."""
    if isinstance(value, dict):
        return {key: close_to(entry, tolerance) for key, entry in value.items()}
    if isinstance(value, list):
        return [close_to(entry, tolerance) for entry in value]
    inexact = isinstance(value, numbers.Real) and not isinstance(value, numbers.Integral)
    return pytest.approx(float(value), abs=tolerance) if inexact else value


def assert_fails_alone(task, good, bad, message):
    (alone,) = run(task, good)
    before, refusal, after = run(task, good, bad, good)
    assert isinstance(refusal, InvalidRequest), repr(refusal)
    assert re.search(message, str(refusal)), refusal
    assert not isinstance(alone, Exception), alone
    assert before == close_to(alone)
    assert after == close_to(alone)


class Forwards(list):
    """The number of rows in each forward of a model, while in the `with`."""

    def __init__(self, model):
        self._model = model

    def __enter__(self):
        self._hook = self._model.register_forward_hook(lambda _, __, output: self.append(len(output[0])))
        return self

    def __exit__(self, *_):
        self._hook.remove()
