"""Writes the checkpoints in `fixtures/` with each format's own tool, and beside each the tool's own answers.

The tests need none of these tools. To write the fixtures again, on a CPU:

    python -m venv quantizers && . quantizers/bin/activate
    pip install torch==2.13.0
    pip install torch==2.13.0 transformers==5.27.1 auto-round==0.16.1 compressed-tensors==0.21.0 bitsandbytes==0.51.0
    pip install --no-build-isolation --no-deps autoawq==0.2.9
    HF_HUB_OFFLINE=1 python tests/weights/formats/write_fixtures.py NAME ...

Some take other releases, so write them last. `compressed_actorder` takes compressed-tensors==0.13.0, since 0.21 does
not write that form. `gptq_desc_act` and `gptq_v2` take gptqmodel==6.0.3 (with --no-build-isolation) and
transformers==5.7.0, without the `kernels` package.

`answers.safetensors` holds the logits of PROMPT, and for each quantized matrix its product with `probe(inputs)`.
"""

import shutil
import string
import sys
import tempfile
from functools import partial
from pathlib import Path

import tokenizers
import torch
import transformers
from safetensors.torch import load_file, save_file

FIXTURES = Path(__file__).parent / "fixtures"
LETTERS = ["<eos>", *string.ascii_lowercase, *" .,!?"]
PROMPT = [8, 5, 12, 15, 27, 23, 18, 4]
COMMON = {"vocab_size": len(LETTERS), "bos_token_id": 0, "eos_token_id": 0, "pad_token_id": 0}
LAYER = {"num_hidden_layers": 1, "num_attention_heads": 2, "max_position_embeddings": 128}
LLAMA = LAYER | {"hidden_size": 64, "intermediate_size": 96, "num_key_value_heads": 1, "tie_word_embeddings": True}
NARROW = LLAMA | {"hidden_size": 32, "intermediate_size": 64}
EXPERTS = NARROW | {"num_key_value_heads": 2, "num_experts": 3, "num_experts_per_tok": 2, "moe_intermediate_size": 32}
GPT = {"n_embd": 32, "n_layer": 1, "n_head": 2, "n_positions": 64}


def probe(inputs):
    """No two inputs weigh the same, so any that is misplaced shows."""
    return torch.arange(1.0, 1 + inputs).square().sin()


def letter_tokenizer():
    model = tokenizers.Tokenizer(tokenizers.models.BPE({letter: id for id, letter in enumerate(LETTERS)}, []))
    model.decoder = tokenizers.decoders.Fuse()
    return transformers.PreTrainedTokenizerFast(tokenizer_object=model, eos_token="<eos>", pad_token="<eos>")


def save_dense(directory, model_type, options, dtype):
    torch.manual_seed(0)
    model = transformers.AutoModelForCausalLM.from_config(
        transformers.AutoConfig.for_model(model_type, **COMMON | options)
    )
    for weight in model.requires_grad_(False).parameters():
        noise = torch.randn(weight.shape) * 0.15
        if weight.dim() == 2:  # Some rows have only positive weights, and so the zero point 0.
            noise[1::13] = noise[1::13].abs() / 2
        weight.copy_(noise if weight.dim() > 1 else weight + noise)
    model.to(dtype).save_pretrained(directory)
    letter_tokenizer().save_pretrained(directory)


def products(model, marks, dtype):
    """By each quantized module's own forward. A row of the identity gives a column of weights, unrounded."""
    found = {}
    for name, module in model.named_modules():
        if any(getattr(module, mark, None) is not None for mark in marks):
            inputs = getattr(module, "in_features", None) or module.infeatures
            columns = module(torch.eye(inputs + 1, inputs, dtype=dtype)[None])[0].float()
            found[f"{name}.weight"] = probe(inputs) @ (columns[:-1] - columns[-1])
    return found


def with_logits(model, answers):
    return answers | {"logits": model.eval()(torch.tensor([PROMPT])).logits[0, -2:].float()}


def load(directory, **options):
    return transformers.AutoModelForCausalLM.from_pretrained(directory, device_map="cpu", **options)


def auto_round(source, target, format, **options):
    from auto_round import AutoRound

    options = {"iters": 0, "disable_opt_rtn": True, "disable_model_free": True, "group_size": 32} | options
    _, written = AutoRound(str(source), device_map="cpu", **options).quantize_and_save(
        str(source / "out"), format=format
    )
    shutil.copytree(written, target)
    if format == "auto_awq":
        return autoawq_answers(target)
    model = load(target, quantization_config=transformers.AutoRoundConfig(backend="torch"), dtype=torch.float16)
    return with_logits(model, products(model, ["qweight"], torch.float16))


def calibration_ids():
    return torch.randint(1, len(LETTERS), (16, 1, 32), generator=torch.Generator().manual_seed(0))


def gptqmodel(source, target, **options):
    from gptqmodel import BACKEND, GPTQModel, QuantizeConfig

    tool = GPTQModel.load(str(source), QuantizeConfig(device="cpu", offload_to_disk=False, **options))
    tool.quantize([{"input_ids": ids, "attention_mask": torch.ones_like(ids)} for ids in calibration_ids()])
    tool.save(str(target))
    model = GPTQModel.load(str(target), device="cpu", backend=BACKEND.TORCH, dtype=torch.float16).model
    return with_logits(model, products(model, ["qweight"], torch.float16))


def autoawq(source, target):
    from awq import AutoAWQForCausalLM

    tool = AutoAWQForCausalLM.from_pretrained(str(source), device_map="cpu")
    options = {"zero_point": True, "q_group_size": 32, "w_bit": 4, "version": "GEMM"}
    samples = calibration_ids()[:, 0].tolist()
    tool.quantize(letter_tokenizer(), options, calib_data=samples, max_calib_seq_len=32, apply_clip=False)
    tool.save_quantized(str(target))
    return autoawq_answers(target)


def autoawq_answers(directory):
    """By AutoAWQ's dequantization and its activation. Its own loader needs kernels."""
    from awq.modules.act import ScaledActivation
    from awq.utils.packing_utils import dequantize_gemm

    config, tensors = transformers.AutoConfig.from_pretrained(directory), load_file(directory / "model.safetensors")
    del config.quantization_config
    model, answers = transformers.AutoModelForCausalLM.from_config(config, dtype=torch.float32), {}
    for name in [name.removesuffix(".qweight") for name in tensors if name.endswith(".qweight")]:
        parts = (tensors[f"{name}.{part}"] for part in ("qweight", "qzeros", "scales"))
        weight = tensors[f"{name}.weight"] = dequantize_gemm(*parts, 4, 32).T.float()
        mlp = name.rpartition(".")[0]
        if name.endswith("c_proj") and (divisors := tensors.get(f"{mlp}.act.scales")) is not None:
            model.get_submodule(mlp).act = ScaledActivation(model.get_submodule(mlp).act, divisors.float())
            weight = weight / divisors
        answers[f"{name}.weight"] = weight @ probe(weight.shape[1])
    model.load_state_dict(tensors, strict=False)
    return with_logits(model, answers)


def bitsandbytes(source, target, **options):
    from bitsandbytes import functional

    load(source, quantization_config=transformers.BitsAndBytesConfig(**options)).save_pretrained(target)
    model, answers = load(target), {}
    for name, module in list(model.named_modules()):
        weight = getattr(module, "weight", None)
        if getattr(weight, "SCB", None) is not None:
            dense = functional.int8_vectorwise_dequant(weight.data, weight.SCB)
        elif getattr(weight, "quant_state", None) is not None:
            dense = functional.dequantize_4bit(weight.data, weight.quant_state).float()
        else:
            continue
        answers[f"{name}.weight"] = dense @ probe(dense.shape[1])
        # Its int8 forward would quantize the activations too.
        module.forward = partial(torch.nn.functional.linear, weight=dense.half(), bias=module.bias)
    return with_logits(model, answers)


def compressed_tensors(source, target, schemes, ignore=("lm_head",)):
    """`schemes` gives the arguments for the weights of the modules that match each pattern."""
    from compressed_tensors import ModelCompressor
    from compressed_tensors.quantization import QuantizationConfig, apply_quantization_config
    from compressed_tensors.quantization.utils import calculate_qparams, generate_gparam

    model, groups = load(source), {}
    for index, (pattern, weights) in enumerate(schemes.items()):
        groups[f"group_{index}"] = {"targets": [f"re:.*({pattern})_proj"], "weights": weights}
        if weights["num_bits"] == 8 and weights.pop("activations", False):
            activations = {"num_bits": 8, "type": weights.get("type", "int"), "strategy": "tensor"}
            groups[f"group_{index}"]["input_activations"] = activations
    apply_quantization_config(model, QuantizationConfig(config_groups=groups, ignore=list(ignore)))
    names = [name for name, module in model.named_modules() if hasattr(module, "weight_scale")]
    for module in map(model.get_submodule, names):
        weight, arguments, options = module.weight.float(), module.quantization_scheme.weights, {}
        if hasattr(module, "weight_g_idx"):
            order = torch.randperm(weight.shape[1])
            module.weight_g_idx.copy_(order.argsort() // arguments.group_size)
            weight = weight[:, order]
        if hasattr(module, "weight_global_scale"):
            options["global_scale"] = module.weight_global_scale.copy_(generate_gparam(*weight.aminmax()))
        if hasattr(module, "input_scale"):
            module.input_scale.fill_(0.1)
        rows, columns = (*module.weight_scale.shape, 1)[:2]
        blocks = weight.view(rows, len(weight) // rows, columns, -1)
        scales, zero_points = calculate_qparams(blocks.amin((1, 3)), blocks.amax((1, 3)), arguments, **options)
        module.weight_scale.copy_(scales.view_as(module.weight_scale))
        if hasattr(module, "weight_zero_point"):
            module.weight_zero_point.copy_(zero_points.view_as(module.weight_zero_point))
    compressor = ModelCompressor.from_pretrained_model(model)
    compressor.compress_model(model)
    model.save_pretrained(target)
    compressor.update_config(str(target))
    compressor.decompress_model(model)
    answers = {}
    for name in names:
        module = model.get_submodule(name)
        module.quantization_enabled = False  # of the activations
        answers[f"{name}.weight"] = module.weight.float() @ probe(module.in_features)
    return with_logits(model.float(), answers)


def in_layer(**modules):
    part = {True: "self_attn", False: "mlp"}
    return {f"model.layers.0.{part[len(name) == 1]}.{name}_proj": value for name, value in modules.items()}


INT4, INT8, FP8 = {"num_bits": 4}, {"num_bits": 8}, {"num_bits": 8, "type": "float"}
GROUPS, CHANNELS, TENSOR = {"strategy": "group", "group_size": 32}, {"strategy": "channel"}, {"strategy": "tensor"}
ASYMMETRIC = {"symmetric": False}
FP4 = {"num_bits": 4, "type": "float"}
MX = GROUPS | {"scale_dtype": torch.uint8, "zp_dtype": torch.uint8}
NV = {"strategy": "tensor_group", "group_size": 16, "scale_dtype": torch.float8_e4m3fn}
F16, BF16 = torch.float16, torch.bfloat16

# For each fixture: the dense model, and what quantizes it.
RECIPES = {
    "awq": (("llama", LLAMA, F16), partial(auto_round, format="auto_awq", sym=False)),
    "awq_scaled_activation": (("starcoder2", NARROW | {"num_key_value_heads": 2}, F16), autoawq),
    "gptq_mixed": (
        ("llama", LLAMA | {"tie_word_embeddings": False}, F16),
        partial(
            auto_round,
            format="auto_gptq",
            quant_lm_head=True,
            low_cpu_mem_usage=False,
            layer_config={"lm_head": {"bits": 4}}
            | in_layer(q={"bits": 2}, k={"bits": 8}, o={"group_size": -1}, up={"bits": 3}, v={"bits": 16}),
        ),
    ),
    "gptq_experts": (("qwen3_moe", EXPERTS, F16), partial(auto_round, format="auto_gptq")),
    "gptq_conv1d": (("gpt2", GPT, F16), partial(auto_round, format="auto_gptq")),
    "gptq_desc_act": (
        ("llama", LLAMA, F16),  # In down_proj the last group is short.
        partial(gptqmodel, group_size=32, desc_act=True, sym=False, dynamic={"+:.*down_proj": {"group_size": 64}}),
    ),
    "gptq_v2": (("llama", LLAMA, F16), partial(gptqmodel, bits=3, group_size=32, sym=False, format="gptq_v2")),
    "auto_round": (("llama", LLAMA, F16), partial(auto_round, format="auto_round", bits=2, sym=False)),
    "compressed_packed": (
        ("llama", LLAMA, F16),
        partial(
            compressed_tensors,
            schemes={
                r"\.q|\.v": INT4 | GROUPS,
                r"\.k": INT8 | CHANNELS | ASYMMETRIC,
                r"\.o": {"num_bits": 3} | GROUPS | ASYMMETRIC,
                "gate": INT4 | GROUPS | {"group_size": 8},
                "up|down": INT4 | GROUPS | ASYMMETRIC,
            },
            ignore=["lm_head", "re:.*v_proj"],
        ),
    ),
    "compressed_actorder": (
        ("llama", NARROW, F16),
        partial(compressed_tensors, schemes={"": INT4 | GROUPS | ASYMMETRIC | {"group_size": 16, "actorder": "group"}}),
    ),
    "compressed_int8": (
        ("llama", NARROW, F16),
        partial(
            compressed_tensors,
            schemes={
                r"\.[qkvo]": INT8 | CHANNELS | {"activations": True},
                "gate|up": INT8 | TENSOR | {"activations": True},
                "down": INT8 | GROUPS | ASYMMETRIC | {"activations": True},
            },
        ),
    ),
    "compressed_fp8": (
        ("llama", NARROW, BF16),
        partial(
            compressed_tensors,
            schemes={
                r"\.[qk]": FP8 | CHANNELS | {"activations": True},
                r"\.[vo]": FP8 | TENSOR | {"activations": True},
                "gate|up": FP8 | {"strategy": "block", "block_structure": [32, 16], "activations": True},
                "down": FP8 | MX,
            },
        ),
    ),
    "compressed_fp4": (
        ("llama", NARROW, BF16),
        partial(compressed_tensors, schemes={r"\.[qkvo]": FP4 | MX, "gate|up|down": FP4 | NV}),
    ),
    "bitsandbytes_int8": (("llama", NARROW, F16), partial(bitsandbytes, load_in_8bit=True)),
    "bitsandbytes_nf4": (
        ("llama", LLAMA | {"intermediate_size": 288}, F16),
        partial(bitsandbytes, load_in_4bit=True, bnb_4bit_quant_type="nf4", bnb_4bit_use_double_quant=True),
    ),
    "bitsandbytes_fp4": (("gpt2", GPT, F16), partial(bitsandbytes, load_in_4bit=True, bnb_4bit_quant_type="fp4")),
}


@torch.no_grad()
def write(name):
    dense, quantize = RECIPES[name]
    with tempfile.TemporaryDirectory() as scratch:
        source, target = Path(scratch, "dense"), Path(scratch, "quantized")
        save_dense(source, *dense)
        answers = quantize(source, target)
        (FIXTURES / name).mkdir(parents=True, exist_ok=True)
        for file in ("config.json", "model.safetensors"):
            shutil.copyfile(target / file, FIXTURES / name / file)
        save_file({key: value.contiguous() for key, value in answers.items()}, FIXTURES / name / "answers.safetensors")


if __name__ == "__main__":
    for name in sys.argv[1:]:
        write(name)
