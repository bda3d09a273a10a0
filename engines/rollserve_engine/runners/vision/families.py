"""How each family writes an image into its prompt.

transformers' own processors do that too, but most of them cannot be loaded without torchvision. So this uses only
their image processors, and the tests hold its prompts against theirs.
"""

from collections.abc import Iterator, Mapping
from typing import Any

from PIL import Image

from ...generation.backend import LoadError

Inputs = Mapping[str, Any]  # what the image processor made of one image


class VisionFamily:
    """The defaults are Qwen's."""

    tower_inputs: tuple[str, ...] = ("pixel_values", "image_grid_thw")
    bidirectional_tokens = 0  # as in `Capacity`

    def __init__(self, config: Any, image_processor: Any, tokenizer: Any) -> None:
        self.config, self.image_processor, self._tokenizer = config, image_processor, tokenizer
        self.token = self._token(config.image_token_id)  # one for each of an image's features
        self.marker = self.token  # what the chat template writes for an image

    def _token(self, id: int) -> str:
        if (token := self._tokenizer.convert_ids_to_tokens(id)) is None:
            raise LoadError(f"its tokenizer lacks the token {id}, which its config.json names for images")
        return str(token)

    def process(self, image: Image.Image, *, low_detail: bool) -> Inputs:
        return self._process(image)

    def _process(self, image: Image.Image, **options: Any) -> Inputs:
        inputs: Inputs = self.image_processor([image], return_tensors="pt", **options)
        return inputs

    def text(self, inputs: Inputs) -> str:
        """What takes the marker's place."""
        return self.token * int(inputs["image_grid_thw"].prod() // self.config.vision_config.spatial_merge_size**2)

    def columns(self, inputs: Inputs) -> int:
        """As in `PromptImage`."""
        if "image_grid_thw" not in inputs:
            return 0
        return int(inputs["image_grid_thw"][0, 2] // self.config.vision_config.spatial_merge_size)

    def tiles(self, inputs: Inputs) -> Iterator[Inputs]:
        """The arguments of `get_image_features`, for each part of the image that the tower sees by itself."""
        yield {name: inputs[name] for name in self.tower_inputs}


class Idefics3(VisionFamily):
    """SmolVLM too. It sees an image as a grid of tiles, and then once more as a whole."""

    def process(self, image: Image.Image, *, low_detail: bool) -> Inputs:
        options = {"do_image_splitting": False} if low_detail else {}
        return self._process(image, return_row_col_info=True, **options)

    def text(self, inputs: Inputs) -> str:
        vision, edge = self.config.vision_config, "<fake_token_around_image>"
        tile = self.token * (vision.image_size // vision.patch_size // self.config.scale_factor) ** 2
        rows, columns = (range(1, int(inputs[name][0][0]) + 1) for name in ("rows", "cols"))
        grid = "".join("".join(f"{edge}<row_{row}_col_{column}>{tile}" for column in columns) + "\n" for row in rows)
        return (grid and f"{grid}\n") + f"{edge}<global-img>{tile}{edge}"

    def tiles(self, inputs: Inputs) -> Iterator[Inputs]:
        names = [name for name in ("pixel_values", "pixel_attention_mask") if name in inputs]
        for parts in zip(*(inputs[name].split(1, dim=1) for name in names), strict=True):
            yield dict(zip(names, parts, strict=True))


class Gemma3(VisionFamily):
    tower_inputs = ("pixel_values",)

    def __init__(self, config: Any, image_processor: Any, tokenizer: Any) -> None:
        super().__init__(config, image_processor, tokenizer)
        self.marker, self._end = self._token(config.boi_token_id), self._token(config.eoi_token_id)
        self.bidirectional_tokens = config.mm_tokens_per_image
        if image_processor.do_pan_and_scan:
            raise LoadError("its processor is set to do_pan_and_scan, which is not supported")

    def text(self, inputs: Inputs) -> str:
        return f"\n\n{self.marker}{self.token * self.bidirectional_tokens}{self._end}\n\n"


class Gemma4(VisionFamily):
    tower_inputs = ("pixel_values", "image_position_ids")

    def __init__(self, config: Any, image_processor: Any, tokenizer: Any) -> None:
        super().__init__(config, image_processor, tokenizer)
        self._start, self._end = self._token(config.boi_token_id), self._token(config.eoi_token_id)
        if config.text_config.use_bidirectional_attention == "vision":
            self.bidirectional_tokens = image_processor.max_soft_tokens

    def text(self, inputs: Inputs) -> str:
        return f"{self._start}{self.token * int(inputs['num_soft_tokens_per_image'][0])}{self._end}"


class Mistral3(VisionFamily):
    tower_inputs = ("pixel_values", "image_sizes")

    @property
    def _side(self) -> int:
        """Of the square that one token stands for, in pixels."""
        return int(self.config.vision_config.patch_size * self.config.spatial_merge_size)

    def process(self, image: Image.Image, *, low_detail: bool) -> Inputs:
        return self._process(image, patch_size=self._side)

    def text(self, inputs: Inputs) -> str:
        rows, columns = (int(pixels) // self._side for pixels in inputs["image_sizes"][0])
        return "[IMG_BREAK]".join([self.token * columns] * rows) + "[IMG_END]"


FAMILIES: dict[str, type[VisionFamily]] = {
    **dict.fromkeys(("idefics3", "smolvlm"), Idefics3),
    **dict.fromkeys(("qwen2_vl", "qwen2_5_vl", "qwen3_vl", "qwen3_5", "qwen3_5_moe"), VisionFamily),
    "gemma3": Gemma3,
    "gemma4": Gemma4,
    "mistral3": Mistral3,
}
