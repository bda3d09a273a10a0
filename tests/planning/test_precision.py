"""What a worker is told of `option.quantize` and `option.kv_cache_dtype`, and what the user is told."""

import json
import re

import pytest

from rollserve.config.server import load_server_config
from rollserve.models.store import locate
from rollserve.planning.placement import Machine
from rollserve.planning.planner import Planner
from rollserve.replicas.engine_config import engine_config
from tests.support.origins import CHECKPOINT, gguf_parts, write_files

LLAMA = {"model_type": "llama", "num_attention_heads": 4, "hidden_size": 128, "num_hidden_layers": 1}


def checkpoint(tensors, **config):
    """`tensors` gives each one's type, bytes for a value, and shape."""
    header, size = {}, 0
    for name, (dtype, width, rows, columns) in tensors.items():
        header[name] = {"dtype": dtype, "shape": [rows, columns], "data_offsets": [size, size + width * rows * columns]}
        size += width * rows * columns
    text = json.dumps(header).encode()
    weights = len(text).to_bytes(8, "little") + text + bytes(size)
    return CHECKPOINT | {"config.json": json.dumps(LLAMA | config), "model.safetensors": weights}


DENSE = {"m.weight": ("BF16", 2, 64, 128)}
AWQ = {"m.qweight": ("I32", 4, 128, 8), "m.qzeros": ("I32", 4, 1, 8), "m.scales": ("F16", 2, 1, 64)}
FP8 = {"m.weight": ("F8_E4M3", 1, 64, 128), "m.weight_scale": ("F32", 4, 64, 1)}
SAYS_AWQ = {"quantization_config": {"quant_method": "awq"}}
FILES = {
    "dense": lambda: checkpoint(DENSE),
    "T5": lambda: checkpoint(DENSE, model_type="t5", is_encoder_decoder=True),
    "AWQ": lambda: checkpoint(AWQ, **SAYS_AWQ),
    "older AWQ": lambda: checkpoint(AWQ) | {"quant_config.json": '{"w_bit": 4, "q_group_size": 128}'},
    "pickled AWQ": lambda: checkpoint({}, **SAYS_AWQ, transformers_weights="w.bin") | {"w.bin": "any"},
    "FP8": lambda: checkpoint(FP8, quantization_config={"quant_method": "fp8"}),
    **{kind: lambda kind=kind: gguf_parts("m.gguf", kind=kind) for kind in ("F16", "Q4_0", "Q8_0", "IQ2_XS")},
}


@pytest.mark.parametrize(
    ("stored", "lines", "gpus", "told", "said"),
    [
        ("dense", "quantize=int4", 0, "int4", ""),
        ("dense", "load_in_4bit=true kv_cache_dtype=int8", 0, "int4 int8_cache", ""),
        ("dense", "quantize=awq", 0, "int4", "NOTE quantize=awq is served as int4: these bfloat16 weights are rounded"),
        ("dense", "quantize=fp8", 0, "int8", "NOTE quantize=fp8 is served as int8"),
        ("dense", "quantize=int4", 1, "int4", ""),
        ("dense", "quantize=int8 tensor_parallel_degree=2", 2, "int8", ""),
        ("T5", "quantize=int4", 1, "", "WARNING option.quantize IS NOT APPLIED on a GPU's fallback runner"),
        ("dense", "quantize=int4 engine=DeepSpeed", 0, "int4", ""),
        ("AWQ", "engine=DeepSpeed", 0, "", ""),
        ("dense", "kv_cache_dtype=int8", 1, "", "WARNING option.kv_cache_dtype IS NOT APPLIED on a GPU"),
        ("dense", "kv_cache_dtype=int8 rolling_batch=disable", 0, "", "WARNING kv_cache_dtype has no effect"),
        ("dense", "kv_cache_dtype=int8 runner=fallback", 0, "", "WARNING .* the fallback runner keeps"),
        ("T5", "kv_cache_dtype=int8", 0, "", "WARNING .* the fallback runner keeps"),
        ("dense", "speculative_model_quantization=int4", 0, "draft_int4", ""),
        ("dense", "speculative_model_quantization=int4", 1, "draft_int4", ""),
        ("AWQ", "speculative_model_quantization=int4", 0, "draft_int4", "WARNING .* the model is quantized itself"),
        ("F16", "quantize=int4", 0, "int4", ""),
        ("AWQ", "quantize=awq", 0, "", ""),
        ("older AWQ", "quantize=awq_marlin kv_cache_dtype=int8", 0, "int8_cache", ""),
        ("pickled AWQ", "quantize=awq", 0, "", ""),
        ("AWQ", "quantize=int4", 0, "", ""),
        ("AWQ", "quantize=gptq", 0, "", r"WARNING quantize=gptq IS NOT APPLIED: .* already \(AWQ, 4 bits\)"),
        ("AWQ", "load_in_8bit=true", 0, "", "WARNING load_in_8bit=true IS NOT APPLIED"),
        ("AWQ", "quantize=awq", 1, "", ""),
        (
            "AWQ",
            "runner=fallback",
            1,
            "",
            r"NOTE on a GPU's fallback runner its quantized weights \(AWQ, 4 bits\) are widened",
        ),
        ("FP8", "quantize=fp8", 0, "", "NOTE 1 of its 1 quantized matrices have no kernel and are widened"),
        ("Q4_0", "quantize=gguf load_format=gguf", 0, "", "NOTE load_format=gguf changes nothing"),
        ("Q8_0", "quantize=int4", 0, "", r"WARNING .* already \(GGUF, Q8_0\), and stay as they are"),
        ("IQ2_XS", "", 0, "", "NOTE IQ2_XS weights have no kernel and are widened to 8 bits"),
    ],
)
def test_a_setting_is_applied_or_explained(tmp_path, stored, lines, gpus, told, said):
    write_files(tmp_path, FILES[stored]() | {"serving.properties": lines.replace(" ", "\n")})
    checked, loaded = (
        Planner(locate(str(tmp_path), tmp_path), tmp_path, load_server_config(None, [], {}), Machine(2, gpus))
        for _ in range(2)
    )
    spec, plan = loaded.prepare(lambda progress: None), loaded.plan
    config = engine_config(spec, plan.groups[0].device, plan.parallelism[0], 0, 1, 1)
    assert [name for name in ("int4", "int8", "int8_cache", "draft_int4") if getattr(config, name)] == told.split()
    findings = [f"{finding.level.name} {finding.problem}" for finding in checked.check().findings]
    assert [bool(re.match(said, finding)) for finding in findings] == [True] * bool(said), findings
    assert (set(plan.findings), spec.memory) == (set(checked.plan.findings), checked.plan.memory)


@pytest.mark.parametrize("stored", ["AWQ", "older AWQ", "Q4_0"])
def test_a_swarm_takes_quantized_weights(tmp_path, stored):
    write_files(tmp_path, FILES[stored]() | {"serving.properties": "engine=Petals\noption.initial_peers=public"})
    plan = Planner(locate(str(tmp_path), tmp_path), tmp_path, load_server_config(None, [], {}), Machine(2, 0)).check()
    assert plan.findings == []
