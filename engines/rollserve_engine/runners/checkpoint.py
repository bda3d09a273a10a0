"""Opens a transformers checkpoint and its PEFT adapter, for the runners and for the built-in tasks."""

import copy
import json
import os
from collections import Counter
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from functools import cached_property
from pathlib import Path
from typing import Any

import huggingface_hub as hub
import torch
import transformers
from huggingface_hub.errors import EntryNotFoundError
from safetensors import SafetensorError
from torch import Tensor

from ..generation.backend import LoadError
from ..kernels.lazy_tensor import LazyTensor, is_quantized
from ..metadata import lora
from ..metadata.architectures import VISION_LANGUAGE_TYPES, unsupported_reason
from ..metadata.auto_classes import model_type_unsupported_reason
from ..metadata.files import INDEX, DamagedFile, shards_in, stored_dtype, weight_files, weights_entry
from ..metadata.quantization.config import Quantization, QuantizationError, find_quantization, stored_quantization
from ..metadata.quantization.runtimes import RUNTIMES, has_runtime
from ..weights.decoding import decode
from ..weights.dense import all_lazy, can_be_mapped, read_tensors
from .matrices import dequantize, find_matrices, widen

STORED_DTYPES = {"BF16": torch.bfloat16, "F16": torch.float16, "F32": torch.float32}
TOKENIZER_FILES = ("tokenizer.json", "[!.]*.model", "vocab.json", "vocab.txt")
FEW_WEIGHTS = 0.01  # as a share of all


@contextmanager
def reading_weights() -> Iterator[None]:
    try:
        yield
    except (DamagedFile, QuantizationError) as error:
        raise LoadError(f"{error}; {error.fix}") from error
    except OSError as error:
        raise LoadError(f"cannot read {error.filename}: {error.strerror}") from error


class Checkpoint:
    """Another format overrides `__init__`, `quantization`, `weights`, `generation_config` and `open_tokenizer`."""

    def __init__(
        self, location: str, trust_remote_code: bool, adapter_path: str | None = None, revision: str | None = None
    ) -> None:
        """`location` is a directory or a hub id. If it holds an adapter, the base model is the one that it names."""
        transformers.logging.disable_progress_bar()
        self._location, self._revision, self._trust_remote_code = location, revision, trust_remote_code
        if Path(location).is_absolute() and not Path(location).is_dir():
            raise LoadError(f"{location} is not a directory")
        is_adapter = not adapter_path and self.file("config.json") is None
        if is_adapter and self.file(lora.CONFIG_FILE) is None:
            raise LoadError(f"{location} has no config.json, so it is not a transformers checkpoint")
        self.adapter = None
        if adapter_path or is_adapter:
            from .peft_adapter import PeftAdapter  # PEFT takes seconds to import.

            self.adapter = PeftAdapter(adapter_path or location, revision if is_adapter else None)
            if is_adapter:
                self._location, self._revision = self.adapter.base_model()
        self.config = self.from_pretrained("config.json", transformers.AutoConfig)

    @cached_property
    def quantization(self) -> str | None:
        """The name of the weights' format, unless transformers reads them as they are. `weights` then reads them."""
        return self._stored_quantization.method.value if self._stored_quantization else None

    @cached_property
    def _stored_quantization(self) -> Quantization | None:
        with reading_weights():
            return find_quantization(self.config.to_dict(), Path(self._location))

    def weights(self) -> Mapping[str, Tensor]:
        """By their names in the files. Dense ones are mapped, and each quantized matrix is a `LazyTensor`."""
        with reading_weights():
            files = self._weight_files()
            if self._stored_quantization is None:
                return read_tensors(files)
            if not all(map(can_be_mapped, files)):
                raise LoadError(f"{files[0]} is in the format of torch before 1.6; save it as safetensors")
            return decode(read_tensors(files), self._stored_quantization)

    def _weight_files(self) -> list[Path]:
        entry = weights_entry(self.config.to_dict(), lambda name: self.file(name) is not None)
        names = shards_in(self._required(entry)) if entry and entry.endswith(INDEX) else [entry or "model.safetensors"]
        return [self._required(name) for name in names]

    def _required(self, name: str) -> Path:
        if (file := self.file(name)) is None:
            raise LoadError(f"cannot read the weights in {self._location}: it has no {name}")
        return file

    def matrix_dtype(self) -> torch.dtype:
        """Of most of the dense matrices' values. If there are few of them, what widens quantized ones closely."""
        matrices = [weight for weight in self.weights().values() if weight.dim() > 1 and weight.is_floating_point()]
        values: Counter[torch.dtype] = Counter()
        for matrix in matrices:
            if not (is_quantized(matrix)):
                values[matrix.dtype] += matrix.numel()
        enough = values.total() > FEW_WEIGHTS * sum(matrix.numel() for matrix in matrices)
        return values.most_common(1)[0][0] if enough else torch.float16

    def generation_config(self) -> Any:
        if self.file("generation_config.json") is None:
            return transformers.GenerationConfig.from_model_config(self.config)
        return self.from_pretrained("generation_config.json", transformers.GenerationConfig)

    def file(self, name: str) -> Path | None:
        if Path(self._location).is_dir():
            return path if (path := Path(self._location, name)).is_file() else None
        try:
            return Path(hub.hf_hub_download(self._location, name, revision=self._revision))
        except EntryNotFoundError:
            return None
        except Exception as error:  # The client's HTTP library, and so its errors, differ between its releases.
            raise LoadError(f"cannot download {name} of {self._location}: {' '.join(str(error).split())}") from error

    def read_json(self, name: str) -> Any:
        """None if there is no such file."""
        file = self.file(name)
        try:
            return json.loads(file.read_bytes()) if file else None
        except ValueError as error:
            raise LoadError(f"{file} is not JSON: {error}") from None

    def from_pretrained(self, what: str, auto_class: Any, directory: str | None = None, **options: Any) -> Any:
        """`what` names the part in an error. `directory` is read in place of the checkpoint."""
        location, revision = (directory, None) if directory else (self._location, self._revision)
        options |= {"revision": revision, "trust_remote_code": self._trust_remote_code}
        with self._explained(what, location):
            return auto_class.from_pretrained(location, **options)

    @contextmanager
    def _explained(self, what: str, location: str) -> Iterator[None]:
        try:
            yield
        except (OSError, ValueError, ImportError, SafetensorError) as error:
            if "trust_remote_code" in str(error):
                advice = "allow that with option.trust_remote_code=true"
                raise LoadError(f"the model runs code of its own; {advice}") from error
            first_line = str(error).strip().partition("\n")[0]
            raise LoadError(f"cannot read {what} in {location}: {first_line}") from error

    def _adapter_with_tokenizer(self) -> str | None:
        if self.adapter and any(any(Path(self.adapter.location).glob(name)) for name in TOKENIZER_FILES):
            return self.adapter.location
        return None

    def open_tokenizer(self) -> Any:
        """An adapter's own comes first, since it may have added tokens."""
        own = self._adapter_with_tokenizer()
        tokenizer = self.from_pretrained("the tokenizer", transformers.AutoTokenizer, own, config=self.config)
        # With no tokenizer files, transformers builds an empty one and does not warn.
        if len(tokenizer) <= len(tokenizer.added_tokens_decoder) + 1:
            raise LoadError(f"{own or self._location} has no tokenizer: add tokenizer.json or the vocabulary files")
        # A vision-language model's template may lie only where its processor looks.
        if tokenizer.chat_template is None and isinstance(saved := self.read_json("chat_template.json"), dict):
            tokenizer.chat_template = saved.get("chat_template")
        if isinstance(tokenizer.chat_template, str):  # An editor's byte order mark would begin every prompt.
            tokenizer.chat_template = tokenizer.chat_template.removeprefix("\ufeff")
        return tokenizer

    def open_model(self, auto_class: Any, unused: tuple[str, ...] = (), hint: str = "", **options: Any) -> Any:
        """The base model, without the adapter. Weights whose names begin with one of `unused` may be absent."""
        if not self._is_left_to_transformers(options.get("device_map", "cpu")) and self.quantization:
            dtype, device_map = options.pop("dtype", "auto"), options.pop("device_map", "cpu")
            if device_map == "auto":
                raise LoadError("over several GPUs, plain mode needs the package of this checkpoint's quantization")
            model = self.open_lazily(auto_class, unused, hint, **options)
            widen(model, self.matrix_dtype() if dtype == "auto" else dtype, "for transformers' own forward")
            return model.to(device_map)
        if Path(self._location, lora.CONFIG_FILE).is_file():
            # transformers would apply an adapter that lies beside the weights, or fail on a merged one's leftover.
            options["adapter_kwargs"] = {"subfolder": os.devnull}
        model, found = self.from_pretrained("the weights", auto_class, output_loading_info=True, **options)
        return self._if_complete(model, found, unused, hint)

    def _is_left_to_transformers(self, device_map: Any) -> bool:
        """Whether it is quantized by a method that transformers can keep quantized, or that only it can read."""
        from transformers.quantizers.auto import AUTO_QUANTIZER_MAPPING

        method = stored_quantization(config := self.config.to_dict())
        if has_runtime(method):
            return True
        try:
            find_quantization(config)
        except QuantizationError:
            return method in AUTO_QUANTIZER_MAPPING
        return method in AUTO_QUANTIZER_MAPPING and method not in RUNTIMES and str(device_map) != "cpu"

    def open_lazily(self, auto_class: Any, unused: tuple[str, ...] = (), hint: str = "", **options: Any) -> Any:
        """A float32 model whose matrices are all lazy. transformers renames and stacks them as it would the files'."""
        config = copy.deepcopy(options.pop("config", self.config))
        for part in (config, config.get_text_config()):
            for field in ("quantization_config", "compression_config"):
                vars(part).pop(field, None)  # transformers would ask for the format's own runtime.
        weights = all_lazy(self.weights())
        options |= {"state_dict": weights, "dtype": torch.float32, "generation_config": self.generation_config()}
        with self._explained("the weights", self._location):
            with torch.device("meta"):  # An auto class takes no state dict, but it tells which class does.
                chosen = {key: value for key, value in options.items() if key.endswith("_implementation")}
                empty = auto_class.from_config(config, trust_remote_code=self._trust_remote_code, **chosen)
            options |= {"config": empty.config, "output_loading_info": True, "ignore_mismatched_sizes": True}
            model, found = type(empty).from_pretrained(None, **options)
        model.name_or_path = model.config.name_or_path = self._location  # PEFT would look for "None" on the hub.
        packed = {id(matrix.weight) for matrix in find_matrices(model)}
        dequantize(model, None, [weight for weight in model.parameters() if id(weight) not in packed])
        for name, table in model.named_buffers():
            if isinstance(table, LazyTensor):
                path, _, attribute = name.rpartition(".")
                setattr(model.get_submodule(path), attribute, table.dequantized())
        return self._if_complete(model, found, unused, hint)

    def _if_complete(self, model: Any, found: Mapping[str, Any], unused: tuple[str, ...], hint: str) -> Any:
        absent = {*found["missing_keys"], *(entry[0] for entry in found["mismatched_keys"])}
        absent.difference_update(self.adapter.shapes if self.adapter else ())  # It may bring the head.
        if missing := sorted(name for name in absent if not name.startswith(unused)):
            raise LoadError(f"the checkpoint lacks {len(missing)} weight(s), such as {missing[0]}{hint}")
        return model.eval().requires_grad_(False)

    def check_runners_can_serve(self) -> None:
        config = self.config.to_dict()
        if reason := unsupported_reason(config):
            raise LoadError(reason)
        is_stock = type(self.config).__module__.startswith("transformers.") and "auto_map" not in config
        if is_stock and (reason := model_type_unsupported_reason(config, "text-generation")):
            raise LoadError(reason)
        if self.adapter:
            self.adapter.check_generates_text()

    def generating_class(self) -> Any:
        if self.config.is_encoder_decoder:
            return transformers.AutoModelForSeq2SeqLM
        if self.config.model_type in VISION_LANGUAGE_TYPES:
            return transformers.AutoModelForImageTextToText
        return transformers.AutoModelForCausalLM

    def open_for_runner(self, dtype: torch.dtype | None = None, *, lazily: bool = False) -> Any:
        """The weights stay memory-mapped until they are packed, unless `dtype` is not the one in the files.

        A quantized checkpoint is always opened lazily, and then `dtype` does not count.
        """
        options: dict[str, Any] = {"attn_implementation": "eager", "experts_implementation": "eager"}
        if lazily or self.quantization:
            return self.open_lazily(self.generating_class(), **options)
        return self.open_model(self.generating_class(), dtype=dtype or self._stored_dtype(), **options)

    def _stored_dtype(self) -> torch.dtype | str:
        """What the files hold. config.json may say otherwise, and following it would copy and round every weight."""
        with reading_weights():
            stored = stored_dtype(weight_files(Path(self._location), self.config.to_dict()))
        return STORED_DTYPES.get(stored or "", "auto")
