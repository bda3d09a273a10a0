"""A decoder that is built from a description and the files' tensors, with no transformers model behind it."""

import pytest
import torch
import transformers
from transformers.modeling_rope_utils import ROPE_INIT_FUNCTIONS

from rollserve_engine.generation.backend import LoadError
from rollserve_engine.generation.sequence import Chunk
from rollserve_engine.kernels.cpu.kernels import CpuKernels
from rollserve_engine.kernels.reference import TorchKernels
from rollserve_engine.metadata.families import READERS, describe
from rollserve_engine.metadata.roles import Role, role_of
from rollserve_engine.modeling.families import FAMILIES
from rollserve_engine.modeling.packing import Packer
from rollserve_engine.modeling.rotary_tables import frequencies
from rollserve_engine.runners.base import flatten
from rollserve_engine.runners.cache import CacheSize
from rollserve_engine.runners.fused import FusedRunner
from rollserve_engine.weights.dense import read_tensors
from tests.support.checkpoints import FUSED, rope, save_tiny, transformers_model

IDS = list(range(5, 17))
ONLY_WITH_VISION = {"qwen2_vl_text", "qwen2_5_vl_text", "qwen3_vl_text"}
CPU = torch.device("cpu")
ORIGINAL = {"original_max_position_embeddings": 4096}
FACTORS = {"short_factor": [1 + pair / 16 for pair in range(32)], "long_factor": [9.0] * 32}


def stored(directory, name):
    save_tiny(directory, *FUSED[name])
    config = transformers.AutoConfig.from_pretrained(directory).to_dict()
    return describe(config), read_tensors([directory / "model.safetensors"])


def build(description, weights, packer=None):
    packer = packer or Packer(TorchKernels(CPU, torch.float32))
    runner = FusedRunner(description, weights, packer, 32, lambda progress: None)
    runner.allocate(CacheSize(3, state_slots=3))
    return runner


def run(runner, *logit_counts):
    chunks = [Chunk(index, IDS[index:], 0, [index], count) for index, count in enumerate(logit_counts)]
    return runner.forward(flatten(chunks, CPU)).clone()


def assert_equals_transformers(runner, directory):
    expected = transformers_model(directory)(torch.tensor([IDS])).logits[0]
    torch.testing.assert_close(run(runner, len(IDS)), expected, atol=1e-3, rtol=0)


def test_every_described_type_has_a_family():
    assert FAMILIES.keys() == READERS.keys() == {model_type for model_type, _ in FUSED.values()} | ONLY_WITH_VISION


def test_a_decoder_that_was_saved_by_itself(tmp_path):
    description, weights = stored(tmp_path, "gpt2")
    bare = {name.removeprefix("transformer."): weight for name, weight in weights.items()}
    assert_equals_transformers(build(description, bare), tmp_path)


@pytest.mark.parametrize("head", ["absent", "a copy", "the only one", "another"])
def test_a_tied_head_is_packed_once_unless_the_files_hold_another(tmp_path, head):
    description, weights = stored(tmp_path, "llama")
    if head != "absent":
        weights["lm_head.weight"] = weights["model.embed_tokens.weight"] * (2 if head == "another" else 1)
    if head == "the only one":
        del weights["model.embed_tokens.weight"]
    runner = build(description, weights)
    assert (runner._decoder.head is runner._decoder._embedding) == (head != "another")
    expected = transformers_model(tmp_path)(torch.tensor([IDS])).logits[0] * (2 if head == "another" else 1)
    torch.testing.assert_close(run(runner, len(IDS)), expected, atol=1e-3, rtol=0)


def test_a_missing_weight_is_named(tmp_path):
    description, weights = stored(tmp_path, "llama")
    del weights["model.layers.1.mlp.up_proj.weight"]
    with pytest.raises(LoadError, match=r"lacks model\.layers\.1\.mlp\.up_proj\.weight"):
        build(description, weights)


@pytest.mark.parametrize("name", ["qwen3", "phi", "gpt_neox", "gpt2", "qwen3_5_text"])
def test_each_product_is_packed_with_the_role_of_its_names(tmp_path, name):
    declared = {}

    class Noting(Packer):
        def pack(self, parts, role, *arguments, **options):
            declared.update({part.names[0]: role for part in parts})
            return super().pack(parts, role, *arguments, **options)

    assert_equals_transformers(build(*stored(tmp_path, name), Noting(TorchKernels(CPU, torch.float32))), tmp_path)
    joined = dict.fromkeys((Role.QUERY, Role.KEY, Role.VALUE), Role.QKV)
    assert declared == {name: joined.get(role_of(name), role_of(name)) for name in declared}


@pytest.mark.parametrize("name", ["llama", "phi", "qwen3_next", "qwen3_5_text"])
def test_rows_that_give_no_logits_leave_the_last_layer_early_and_change_no_bit(tmp_path, name):
    runner = build(*stored(tmp_path, name), Packer(CpuKernels(torch.float32, 1)))
    every = run(runner, 12, 11)
    assert torch.equal(run(runner, 1, 3), every[[11, 20, 21, 22]])
    assert runner._program.rows.value == 4
    assert not len(run(runner, 0, 0))


@pytest.mark.parametrize(
    "parameters",
    [
        rope("linear", factor=2.5),
        rope("dynamic", factor=2.0),
        rope("llama3", factor=8.0, low_freq_factor=1.0, high_freq_factor=4.0, **ORIGINAL),
        rope("yarn", factor=4.0, **ORIGINAL),
        rope("yarn", factor=4.0, beta_fast=16, beta_slow=2, truncate=False, attention_factor=1.5, **ORIGINAL),
        rope("yarn", factor=4.0, mscale=1.0, mscale_all_dim=0.7, **ORIGINAL),
        rope("longrope", **FACTORS, **ORIGINAL),
        rope("longrope", factor=1.0, **FACTORS, **ORIGINAL),
    ],
    ids=lambda parameters: parameters["rope_parameters"]["rope_type"],
)
def test_rope_equals_transformers_at_every_frequency(parameters):
    """The probe's 20 positions would not show an error in the slow ones."""
    config = transformers.LlamaConfig(head_dim=64, num_hidden_layers=1, max_position_embeddings=16384, **parameters)
    ours = describe(config.to_dict()).layers[0].attention.rope
    expected, amplitude = ROPE_INIT_FUNCTIONS[config.rope_parameters["rope_type"]](config)
    torch.testing.assert_close(frequencies(ours), expected, atol=0, rtol=2e-6)
    assert ours.amplitude == pytest.approx(amplitude)
