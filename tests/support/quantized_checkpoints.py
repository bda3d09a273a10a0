"""Tiny checkpoints that each quantization format's own tool wrote, and ways to spoil them."""

import json
import shutil

from safetensors.torch import load_file, save_file

from tests.weights.formats.write_fixtures import FIXTURES, letter_tokenizer


def copy_quantized(name, directory, change=None, **options):
    """`change` is given the tensors to edit, and `options` go into the quantization config."""
    shutil.copytree(FIXTURES / name, directory, ignore=shutil.ignore_patterns("answers.*"), dirs_exist_ok=True)
    letter_tokenizer().save_pretrained(directory)
    config = json.loads((directory / "config.json").read_text())
    config["quantization_config"] |= options
    (directory / "config.json").write_text(json.dumps(config))
    if change:
        tensors = load_file(FIXTURES / name / "model.safetensors")
        change(tensors)
        save_file(
            {name: tensor.contiguous().clone() for name, tensor in tensors.items()}, directory / "model.safetensors"
        )
    return directory


def answers_of(name):
    """The tool's last logits, and its product of each matrix with the probe."""
    answers = load_file(FIXTURES / name / "answers.safetensors")
    return answers.pop("logits"), answers
