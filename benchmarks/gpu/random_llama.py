"""Llama checkpoints with random weights, so that a large model needs no download.

Every request runs to a fixed length, so the weights do not change the work.
"""

from pathlib import Path
from typing import Any, NamedTuple

import torch
import transformers
from safetensors.torch import save_file
from torch import Tensor

from benchmarks.parts.families.tokenizer import END, build_tokenizer, vocabulary

SPREAD = 0.02
GROUP = 128
CODE_SPREAD = 4.32  # of the codes 1 to 15, which lie evenly about their zero point
GPTQ = {"quant_method": "gptq", "bits": 4, "group_size": GROUP, "sym": True, "desc_act": False}


class Shape(NamedTuple):
    hidden_size: int
    intermediate_size: int
    num_hidden_layers: int
    num_attention_heads: int
    num_key_value_heads: int
    vocab_size: int
    tie_word_embeddings: bool = False

    @property
    def matrices(self) -> dict[str, tuple[int, int]]:
        """Of one layer, each with its outputs and inputs."""
        hidden, inner = self.hidden_size, self.intermediate_size
        keys = hidden // self.num_attention_heads * self.num_key_value_heads
        attention = {"q": (hidden, hidden), "k": (keys, hidden), "v": (keys, hidden), "o": (hidden, hidden)}
        mlp = {"gate": (inner, hidden), "up": (inner, hidden), "down": (hidden, inner)}
        parts = {"self_attn": attention, "mlp": mlp}
        return {f"{part}.{name}_proj": size for part, sizes in parts.items() for name, size in sizes.items()}

    @property
    def layer_weights(self) -> int:
        return self.num_hidden_layers * sum(outputs * inputs for outputs, inputs in self.matrices.values())

    @property
    def head_weights(self) -> int:
        return self.vocab_size * self.hidden_size


SHAPES = {
    "SmolLM2-135M": Shape(576, 1536, 30, 9, 3, 49152, True),
    "Llama-3.2-1B": Shape(2048, 8192, 16, 32, 8, 128256, True),
    "Llama-3-8B": Shape(4096, 14336, 32, 32, 8, 128256),
    "tiny": Shape(128, 256, 2, 4, 2, 20000),
}
DEVICE = "cuda" if torch.cuda.is_available() else "cpu"


def _dense(outputs: int, inputs: int) -> dict[str, Tensor]:
    return {"weight": (torch.randn(outputs, inputs, device=DEVICE) * SPREAD).bfloat16()}


def _gptq(outputs: int, inputs: int) -> dict[str, Tensor]:
    words = torch.zeros(inputs // 8, outputs, dtype=torch.int32, device=DEVICE)
    for shift in range(0, 32, 4):
        words |= torch.randint_like(words, 1, 16) << shift
    return {
        "qweight": words,
        "qzeros": torch.full((inputs // GROUP, outputs // 8), 0x77777777, dtype=torch.int32),
        "scales": torch.full((inputs // GROUP, outputs), SPREAD / CODE_SPREAD, dtype=torch.float16),
        "g_idx": torch.arange(inputs, dtype=torch.int32) // GROUP,
    }


def made_up_tokenizer(shape: Shape) -> Any:
    return transformers.PreTrainedTokenizerFast(
        tokenizer_object=build_tokenizer(*vocabulary(shape.vocab_size)), eos_token=END
    )


def save_random(shape: Shape, tokenizer: Any, folder: Path, *, four_bit: bool = False) -> None:
    """With `four_bit`, as GPTQ's tools write it: the embedding and the head stay bfloat16."""
    torch.manual_seed(0)
    ones, matrix = {"weight": torch.ones(shape.hidden_size, dtype=torch.bfloat16)}, _gptq if four_bit else _dense
    modules = {"model.norm": ones}
    for name in ("model.embed_tokens", "lm_head")[: 2 - shape.tie_word_embeddings]:
        modules[name] = {"weight": _dense(shape.vocab_size, shape.hidden_size)["weight"].cpu()}
        modules[name]["weight"][len(tokenizer) :] /= 100  # Ids that the tokenizer lacks must never win.
    for index in range(shape.num_hidden_layers):
        layer = f"model.layers.{index}"
        modules |= {f"{layer}.{norm}_layernorm": ones for norm in ("input", "post_attention")}
        for name, size in shape.matrices.items():
            modules[f"{layer}.{name}"] = {part: tensor.cpu() for part, tensor in matrix(*size).items()}
    tensors = {f"{name}.{part}": tensor for name, parts in modules.items() for part, tensor in parts.items()}
    fields: dict[str, Any] = shape._asdict() | ({"quantization_config": GPTQ} if four_bit else {})
    fields |= {"architectures": ["LlamaForCausalLM"], "dtype": "bfloat16", "max_position_embeddings": 8192}
    transformers.LlamaConfig(**fields, bos_token_id=None, eos_token_id=tokenizer.eos_token_id).save_pretrained(folder)
    tokenizer.save_pretrained(folder)
    distinct = {name: tensor.clone() if tensor.dim() == 1 else tensor for name, tensor in tensors.items()}
    save_file(distinct, folder / "model.safetensors", {"format": "pt"})
