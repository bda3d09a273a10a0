"""Tiny random vision-language checkpoints, and pictures for them."""

import base64
import copy
import io

import numpy as np
import torch
import transformers
from PIL import Image

from tests.support.checkpoints import (
    FUSED,
    GROUPED,
    HYBRID,
    MIXED,
    SHAPE,
    SHARED_EXPERT,
    VOCABULARY,
    byte_level_tokenizer,
    rope,
)

SMOLVLM = "HuggingFaceTB/SmolVLM-256M-Instruct"
VISION = {"hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2}
SQUARE = VISION | {"image_size": 32, "patch_size": 4}
QWEN_VISION = {"depth": 2, "hidden_size": 16, "intermediate_size": 16, "num_heads": 2, "out_hidden_size": 48}
QWEN_VISION |= {"patch_size": 4}
TEXT = GROUPED | {"vocab_size": VOCABULARY, "max_position_embeddings": 512, "head_dim": 12, "pad_token_id": 0}
TEXT |= {"bos_token_id": 0, "eos_token_id": 0}
QWEN_TEXT = TEXT | rope("default", mrope_section=[2, 2, 2])
QWEN_HYBRID = TEXT | HYBRID | rope("default", mrope_section=[2, 1, 1], partial_rotary_factor=0.5)
WIDE_WINDOW = {"sliding_window": 12}  # It holds most of an image's tokens, and not all.
GEMMA4_TEXT = TEXT | FUSED["gemma4_text"][1] | WIDE_WINDOW | {"use_bidirectional_attention": "vision"}
GEMMA4_TEXT |= {"num_hidden_layers": 3, "layer_types": ["sliding_attention", "full_attention", "full_attention"]}
VISION_LANGUAGE = {
    **dict.fromkeys(("idefics3", "smolvlm"), (TEXT | {"model_type": "llama"}, SQUARE)),
    "mistral3": (TEXT | {"model_type": "mistral"}, VISION | {"model_type": "pixtral", "head_dim": 8, "patch_size": 4}),
    **dict.fromkeys(("llava", "llava_next"), (TEXT | {"model_type": "llama"}, VISION)),
    "llava_onevision": (TEXT | {"model_type": "qwen2"}, VISION),
    "internvl": (TEXT | {"model_type": "qwen2"}, VISION),
    "gemma3": (TEXT | MIXED | WIDE_WINDOW, SQUARE),
    "gemma4": (GEMMA4_TEXT, VISION | {"num_key_value_heads": 2, "head_dim": 8, "patch_size": 4}),
    "qwen2_vl": (
        QWEN_TEXT,
        {"depth": 1, "embed_dim": 16, "hidden_size": SHAPE["hidden_size"], "num_heads": 2, "patch_size": 4},
    ),
    "qwen2_5_vl": (QWEN_TEXT, QWEN_VISION | {"window_size": 16, "fullatt_block_indexes": [1]}),
    "qwen3_vl": (QWEN_TEXT, QWEN_VISION | {"deepstack_visual_indexes": [0, 1]}),
    "qwen3_5": (QWEN_HYBRID, QWEN_VISION),
    "qwen3_5_moe": (QWEN_HYBRID | SHARED_EXPERT, QWEN_VISION),
    "emu3": (TEXT, {"codebook_size": 16, "base_channels": 32, "channel_multiplier": [1, 2], "hidden_size": 64}),
}

TILES = {"size": {"longest_edge": 64}, "max_image_size": {"longest_edge": 32}}
QWEN = (
    ("Qwen2VL", {"patch_size": 4, "min_pixels": 64, "max_pixels": 4000}),
    {"image": "<|image_pad|>", "vision_start": "<|vision_start|>", "vision_end": "<|vision_end|>"},
    "<|vision_start|><|image_pad|><|vision_end|>",
)
# Each type's image processor, the tokens that its config names, and what its chat template writes for an image.
WITH_IMAGES = {
    "idefics3": (("Idefics3", TILES), {"image": "<image>"}, "<image>"),
    "smolvlm": (("SmolVLM", TILES), {"image": "<image>"}, "<image>"),
    "gemma3": (
        ("Gemma3", {"size": {"height": 32, "width": 32}}),
        {"image": "<image_soft_token>", "boi": "<start_of_image>", "eoi": "<end_of_image>"},
        "<start_of_image>",
    ),
    "gemma4": (
        ("Gemma4", {"patch_size": 4, "max_soft_tokens": 70}),
        {"image": "<|image|>", "boi": "<|image>", "eoi": "<image|>"},
        "<|image|>",
    ),
    "mistral3": (("Pixtral", {"size": {"longest_edge": 64}, "patch_size": 4}), {"image": "[IMG]"}, "[IMG]"),
    **dict.fromkeys(("qwen2_vl", "qwen2_5_vl", "qwen3_vl", "qwen3_5", "qwen3_5_moe"), QWEN),
}
OTHER_TOKENS = ["[IMG_BREAK]", "[IMG_END]", "<fake_token_around_image>", "<global-img>"]
OTHER_TOKENS += [f"<row_{row}_col_{column}>" for row in (1, 2) for column in (1, 2)]
TEMPLATE = (
    "{% for m in messages %}{{ m.role }}: {% if m.content is string %}{{ m.content }}{% else %}"
    "{% for part in m.content %}{{ part.text if part.type == 'text' else 'MARKER' }}{% endfor %}{% endif %}"
    "{% endfor %}assistant:"
)


def save_vision_language(directory, kind, dtype=torch.float32):
    """Returns transformers' model."""
    (text, vision), tokenizer, options = map(dict, VISION_LANGUAGE[kind]), copy.deepcopy(byte_level_tokenizer()), {}
    if kind in WITH_IMAGES:
        (processor, settings), tokens, marker = WITH_IMAGES[kind]
        tokenizer.add_tokens([*tokens.values(), *OTHER_TOKENS], special_tokens=True)
        tokenizer.chat_template = TEMPLATE.replace("MARKER", marker)
        options = {f"{name}_token_id": tokenizer.convert_tokens_to_ids(token) for name, token in tokens.items()}
        options |= {"mm_tokens_per_image": 16} if kind == "gemma3" else {}
        getattr(transformers, f"{processor}ImageProcessorPil")(**settings).save_pretrained(directory)
    options |= {"vq_config": vision, "vocabulary_map": {}} if kind == "emu3" else {"vision_config": vision}
    config = transformers.AutoConfig.for_model(kind, text_config=text, pad_token_id=0, **options)
    torch.manual_seed(0)
    model = transformers.AutoModelForImageTextToText.from_config(config).eval().requires_grad_(False)
    for weight in model.parameters():
        weight.copy_((weight + torch.randn(weight.shape) * 0.25).to(dtype))
    copy.deepcopy(model).to(dtype).save_pretrained(directory)
    tokenizer.save_pretrained(directory)
    return model


def picture(seed, size=(56, 40)):
    """Blotches, since noise would look alike to any model once it is scaled down."""
    colours = np.random.default_rng(seed).integers(0, 256, (5, 7, 3), dtype=np.uint8)
    return Image.fromarray(colours).resize(size, Image.Resampling.NEAREST)


def as_file(image, format="PNG", **options):
    file = io.BytesIO()
    image.save(file, format, **options)
    return file.getvalue()


def image_part(file, **fields):
    """In OpenAI's form, of a picture, a file's bytes or a URL."""
    file = as_file(file) if isinstance(file, Image.Image) else file
    url = file if isinstance(file, str) else "data:image/png;base64," + base64.b64encode(file).decode()
    return {"type": "image_url", "image_url": {"url": url, **fields}}
