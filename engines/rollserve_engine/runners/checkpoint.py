"""Opens a checkpoint without reading it: the weights stay memory-mapped until they are packed."""

import ctypes
import mmap
import sys
from collections import Counter
from pathlib import Path
from typing import Any

import torch
import transformers
from safetensors import SafetensorError, safe_open
from torch import Tensor

from ..generation.backend import LoadError
from ..generation.tokenizer import Tokenizer
from ..metadata.architectures import unsupported_reason
from .pretrained import read_pretrained, read_tokenizer

STORED_DTYPES = {"BF16": torch.bfloat16, "F16": torch.float16, "F32": torch.float32}
TOKENIZER_FILES = ("tokenizer.json", "tokenizer.model", "spiece.model", "vocab.json", "vocab.txt")


class Checkpoint:
    def __init__(self, path: str, trust_remote_code: bool, adapter_path: str | None = None) -> None:
        transformers.logging.disable_progress_bar()
        self._path = self._tokenizer_path = Path(path)
        if adapter_path and any((Path(adapter_path) / name).is_file() for name in TOKENIZER_FILES):
            self._tokenizer_path = Path(adapter_path)
        self._options: dict[str, Any] = {"trust_remote_code": trust_remote_code}
        self.config = read_pretrained("config.json", transformers.AutoConfig, self._path, **self._options)
        if reason := unsupported_reason(self.config.to_dict()):
            raise LoadError(reason)

    def open_tokenizer(self) -> tuple[Tokenizer, int | None]:
        """The tokenizer, and its own end-of-text id."""
        tokenizer = read_tokenizer(self._tokenizer_path, config=self.config, **self._options)
        return Tokenizer(tokenizer), tokenizer.eos_token_id

    def _stored_dtype(self) -> torch.dtype | str:
        """What the files hold. config.json may say otherwise, and following it would copy and round every weight."""
        matrices: Counter[str] = Counter()
        for file in self._path.glob("*.safetensors"):
            try:
                with safe_open(file, "pt") as tensors:
                    parts = [tensors.get_slice(name) for name in tensors.keys()]  # noqa: SIM118 - not a dict
            except SafetensorError as error:
                raise LoadError(f"{file} is damaged or incomplete: {error}") from error
            matrices.update(part.get_dtype() for part in parts if len(part.get_shape()) == 2)
        return STORED_DTYPES.get(matrices.most_common(1)[0][0], "auto") if matrices else "auto"

    def open_model(self, dtype: torch.dtype | None = None) -> Any:
        """With a `dtype` other than the files', the weights are read and converted."""
        model, found = read_pretrained(
            "the weights",
            transformers.AutoModelForSeq2SeqLM if self.config.is_encoder_decoder else transformers.AutoModelForCausalLM,
            self._path,
            dtype=dtype or self._stored_dtype(),
            attn_implementation="eager",
            experts_implementation="eager",
            output_loading_info=True,
            **self._options,
        )
        if missing := sorted(found["missing_keys"]):
            raise LoadError(f"the checkpoint lacks {len(missing)} weight(s), such as {missing[0]}")
        return model.eval().requires_grad_(False)


def drop_pages(weight: Tensor) -> None:
    """Give back the memory of a weight that has been packed; it must not be read again.

    Freeing the tensor is not enough, since one mapping of the file lives as long as any tensor in it.
    """
    if sys.platform != "linux" or weight.device.type != "cpu" or not weight.is_contiguous():
        return
    start = weight.data_ptr() + -weight.data_ptr() % mmap.PAGESIZE
    length = (weight.data_ptr() + weight.nbytes - start) // mmap.PAGESIZE * mmap.PAGESIZE
    if length > 0:
        ctypes.CDLL(None).madvise(ctypes.c_void_p(start), ctypes.c_size_t(length), mmap.MADV_DONTNEED)
