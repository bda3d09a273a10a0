"""Which checkpoints a swarm can run, on our blocks or on Petals' own, and how their servers are told apart."""

import hashlib
import json
import re
from dataclasses import fields, is_dataclass
from typing import Any

from .architectures import GENERATING_SUFFIXES, Config, read_size, unsupported_reason
from .description import Description
from .families import READERS, stated_decoder, stated_unsupported_reason

STOCK_TYPES = frozenset({"llama", "bloom", "falcon"})
STOCK_ONLY_TYPES = STOCK_TYPES - READERS.keys()  # We have no layers for these.
DEFAULT_THETA = 10000.0
PUBLIC = "public"  # in place of addresses
ADDRESS = re.compile(r"/(ip4|ip6|dns|dns4|dns6)/[^/\s,]+/(tcp|udp)/\d+(/[\w-]+)*/p2p/[1-9A-HJ-NP-Za-km-z]{40,}")
TOKENIZER_VARIABLE = "ROLLSERVE_TOKENIZER"  # names the folder of the exported tokenizer and reference
SIGNATURE = "rollserve "  # begins the public name of a server that `rollserve swarm` started
BLOCK_WEIGHT = re.compile(r"(?:(?:model|transformer|gpt_neox|language_model|text_model)\.)*(?:layers|h)\.(\d+)\.(.+)")


def _rope(config: Config) -> dict[str, Any]:
    """From any of the spellings that transformers has had."""
    rope = config.get("rope_scaling") or config.get("rope_parameters") or {}
    return {
        "kind": rope.get("rope_type") or rope.get("type") or "default",
        "theta": float(rope.get("rope_theta") or config.get("rope_theta") or DEFAULT_THETA),
        "factor": float(rope.get("factor") or 1),
        "rotary_factor": rope.get("partial_rotary_factor") or config.get("partial_rotary_factor") or 1,
    }


def block_count(config: Config) -> int:
    return read_size(stated_decoder(config), "num_hidden_layers", "n_layer")


def width(config: Config) -> int:
    return read_size(stated_decoder(config), "n_embed", "n_embd", "hidden_size")


def context_length(config: Config) -> int:
    return read_size(stated_decoder(config), "max_position_embeddings", "n_positions", "seq_length") or 2048


def block_of(weight: str) -> int | None:
    """None for the embeddings, the last norm and the head, which are the client's."""
    match = BLOCK_WEIGHT.fullmatch(weight)
    return int(match[1]) if match else None


def petals_unsupported_reason(config: Config, trust_remote_code: bool = False) -> str | None:
    """Why neither our blocks nor Petals' own can run it, as far as config.json shows. A load looks further."""
    kind, why_not_stock = config.get("model_type"), stock_unsupported_reason(config)
    if not why_not_stock:
        return None
    if kind in STOCK_ONLY_TYPES:
        return why_not_stock
    text = stated_decoder(config)
    if (inner := text.get("model_type", kind)) not in READERS:
        return f"a swarm lacks the architecture {inner!r}: it has {', '.join(sorted(STOCK_TYPES | READERS.keys()))}"
    reason = _unsupported_by_our_blocks(config, trust_remote_code)
    return unsupported_reason(config) or (reason and f"a swarm cannot run this {kind} checkpoint: {reason}")


def _unsupported_by_our_blocks(config: Config, trust_remote_code: bool) -> str | None:
    if trust_remote_code and "AutoModelForCausalLM" in (config.get("auto_map") or ()):
        return "it does not run a model's own code; without option.trust_remote_code it computes transformers' model"
    if not block_count(config):
        return "its config.json does not give the number of its layers"
    return stated_unsupported_reason(config) or indivisible_reason(stated_decoder(config))


def indivisible_reason(config: Config) -> str | None:
    """Only hidden states go from one server to the next."""
    if config.get("num_kv_shared_layers"):
        return "its last layers read the keys and values of earlier ones (num_kv_shared_layers), on other servers"
    if config.get("hidden_size_per_layer_input"):
        return "each layer needs the tokens' own embeddings (hidden_size_per_layer_input), which no server is sent"
    return None


def stock_unsupported_reason(config: Config) -> str | None:
    """transformers 4.34 ignores the fields that it does not know, so each of these would give wrong text in silence."""
    kind = config.get("model_type")
    if kind not in STOCK_TYPES:
        return f"Petals' own blocks lack the architecture {kind!r}: they have only {', '.join(sorted(STOCK_TYPES))}"
    reason = _unsupported_feature(config)
    return reason and f"Petals' own blocks cannot run this {kind} checkpoint: {reason}"


def _unsupported_feature(config: Config) -> str | None:
    size, heads, rope = width(config), read_size(config, "num_attention_heads", "n_head"), _rope(config)
    names = config.get("architectures") or ()
    if not (size and heads and block_count(config)):
        return "its config.json does not give the number of its layers, their width and their heads"
    if names and not any(name.endswith(GENERATING_SUFFIXES) or name == "BloomModel" for name in names):
        return f"{names[0]} does not generate text"
    if config.get("quantization_config"):
        return "its weights are quantized; use the unquantized checkpoint"
    if rope["kind"] not in ("default", "linear", "dynamic"):
        return f"it has no {rope['kind']!r} RoPE scaling"
    if rope["rotary_factor"] != 1:
        return "it has no partial_rotary_factor"
    known: dict[str, object] = {"head_dim": size // heads, "mlp_bias": False}
    if config["model_type"] == "falcon":
        # Its Falcon block has these built in, whatever the config says.
        if not config.get("new_decoder_architecture"):
            return "it has only the layout of Falcon-40B and 180B (new_decoder_architecture)"
        if rope["theta"] != DEFAULT_THETA or rope["kind"] == "linear":
            return f"its Falcon has only unscaled RoPE with a rope_theta of {DEFAULT_THETA:g}"
        known |= {"ffn_hidden_size": 4 * size, "num_ln_in_parallel_attn": 2, "parallel_attn": True}
        known |= {"alibi": False, "activation": "gelu"}
    for name, value in known.items():
        if config.get(name) not in (None, value):
            return f"{name} is {config[name]}, and it can only do {value}"
    return None


def translate(config: Config) -> dict[str, Any]:
    """The config.json that means the same to transformers 4.34."""
    rope = _rope(config)
    # Dynamic scaling begins past the context length, which no request passes.
    scaling = {"type": "linear", "factor": rope["factor"]} if rope["kind"] == "linear" and rope["factor"] != 1 else None
    dropped = ("rope_parameters", "dtype", "head_dim", "auto_map")
    return {name: value for name, value in config.items() if name not in dropped} | {
        "rope_theta": rope["theta"],
        "rope_scaling": scaling,
        "torch_dtype": config.get("dtype") or config.get("torch_dtype"),
    }


def is_misread(config: Config) -> bool:
    """Whether a stock Petals server, given this config.json as it is, computes something else."""
    meant = translate(config)
    read = config.get("rope_theta", DEFAULT_THETA), bool(config.get("rope_scaling"))
    return read[0] != meant["rope_theta"] or (bool(meant["rope_scaling"]) and not read[1])


def misread_reason(config: Config) -> str | None:
    return "stock Petals ignores this checkpoint's rope_parameters" if is_misread(config) else None


def signature(config: Config) -> str:
    """The public name of our servers of a model that stock ones run too. It tells a client which compute its own."""
    meant = translate(config)
    facts = [config["model_type"], block_count(config), width(config), config.get("vocab_size")]
    facts += [meant["rope_theta"], meant["rope_scaling"]]
    return SIGNATURE + hashlib.sha256(json.dumps(facts).encode()).hexdigest()[:8]


def _canonical(value: object) -> object:
    """The same on every platform, and after a field with a default is added."""
    if is_dataclass(value):
        given = ((field, getattr(value, field.name)) for field in fields(value))
        return {field.name: _canonical(own) for field, own in given if own != field.default}
    if isinstance(value, tuple):
        return list(map(_canonical, value))
    return f"{value:.6g}" if isinstance(value, int | float) else str(value)


def fused_signature(description: Description, weights_digest: str) -> str:
    """The same for any other model: all that its layers compute, and a sample of its weights."""
    facts = json.dumps([_canonical(description), weights_digest], sort_keys=True)
    return SIGNATURE + hashlib.sha256(facts.encode()).hexdigest()[:16]


def default_prefix(name: str, config: Config) -> str:
    """Petals' own name for a hub id, so that a client finds stock servers. `name` may also be a folder's."""
    kind, short = config["model_type"], name.rpartition("/")[2]
    names = {"bloom": f"{name}-petals", "llama": short.removesuffix("-hf") + "-hf"}
    return re.sub(r"[.\s]", "-", names.get(kind, short))


def invalid_peers_reason(peers: tuple[str, ...]) -> str | None:
    if peers == (PUBLIC,):
        return None
    if PUBLIC in peers:
        return f"`{PUBLIC}` cannot be mixed with addresses"
    wrong = next((peer for peer in peers if not ADDRESS.fullmatch(peer)), None)
    return wrong and f"{wrong!r} is not an address such as /ip4/10.0.0.5/tcp/31337/p2p/12D3KooW..."


def invalid_prefix_reason(prefix: str | None) -> str | None:
    return f"{prefix!r} must hold no dot and no blank" if prefix and re.search(r"[.\s]", prefix) else None
