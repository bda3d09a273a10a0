"""Why a worker could not open a checkpoint, as far as that shows without torch. Each check raises LoadFailed."""

import codecs
import json
import re
from collections.abc import Iterator
from pathlib import Path

from rollserve_engine.metadata import lora
from rollserve_engine.metadata.architectures import Config
from rollserve_engine.metadata.auto_classes import model_type_unsupported_reason
from rollserve_engine.metadata.files import INDEX, DamagedFile, read_header, refuse_lfs_pointer, weights_entry
from rollserve_engine.metadata.petals import STOCK_ONLY_TYPES
from rollserve_engine.metadata.quantization.config import (
    OTHER_CHECKPOINT,
    QuantizationError,
    find_quantization,
    quantized_reason,
    stored_quantization,
)
from rollserve_engine.metadata.quantization.runtimes import has_runtime

from ..artifacts.checkpoint import ADAPTER_CONFIG, CONFIG, COPY_ALL, read_config, refuse_dangling_link
from ..artifacts.fetch import Files
from ..config.findings import Finding, warning
from ..config.settings.model import ModelSettings
from ..errors import LoadFailed
from .mode import HandlerPlan
from .weights import StoredWeights, describe_weights

TOKENIZER, TOKENIZER_CONFIG, GENERATION_CONFIG = "tokenizer.json", "tokenizer_config.json", "generation_config.json"
VOCABULARY = re.compile(r"^tokenizer\.|vocab|tekken|tiktoken|\.(model|spm|tokenizer)$")
READS_BYTES = re.compile(r"byt5|myt5|canine|perceiver", re.IGNORECASE)  # These tokenizers have no vocabulary.
# The tensors of quantized checkpoints whose config.json does not say so.
PACKED_TENSORS = {".qweight": "GPTQ or AWQ", ".weight_packed": "compressed-tensors", ".biases": "MLX"}
# How people name a repository of quantized weights that are not read.
QUANTIZED_NAME = re.compile(r"[-_.](exl2|exl3|aqlm|hqq)([-_.]|$)", re.IGNORECASE)
TAIL_BYTES = 256


def _runs_stock_transformers(settings: ModelSettings, plan: HandlerPlan, directory: Path | None) -> bool:
    """Otherwise the worker may know more than the server: another version, or classes that a model.py registers."""
    has_requirements = directory and (directory / "requirements.txt").is_file()
    return not (has_requirements or plan.code or settings.python_executable or settings.names_petals)


def check_config(config: Config, settings: ModelSettings, plan: HandlerPlan, directory: Path | None) -> None:
    """Needs no weights, so it can come before their download."""
    has_code = bool(config.get("auto_map"))
    if not _runs_stock_transformers(settings, plan, directory):
        return
    try:
        find_quantization(config)
    except QuantizationError as error:
        if not has_runtime(stored_quantization(config)):
            raise LoadFailed(str(error), error.fix) from error
    if has_code and settings.trust_remote_code:
        return
    if reason := model_type_unsupported_reason(config, plan.task):
        if has_code:
            raise LoadFailed("the model runs code of its own", "allow that with option.trust_remote_code=true")
        raise LoadFailed(reason, "name another checkpoint or option.task, or load it in a model.py")


def guess_from_name(
    settings: ModelSettings, plan: HandlerPlan, directory: Path | None, origin: str
) -> Iterator[Finding]:
    """For a checkpoint that is not on disk."""
    found = QUANTIZED_NAME.search((settings.model_id or "").partition("?")[0].rstrip("/").rpartition("/")[2])
    if found and _runs_stock_transformers(settings, plan, directory):
        yield warning(origin, f"by its name, {quantized_reason(found[1].lower())}", OTHER_CHECKPOINT)


def check_files(files: Files, settings: ModelSettings, plan: HandlerPlan) -> StoredWeights:
    try:
        if files.adapter:
            read_header(next(filter(Path.is_file, (files.adapter / name for name in lora.WEIGHT_FILES))))
            _check_json(files.adapter / ADAPTER_CONFIG)
        if files.gguf:  # It was checked when it was read, and the files beside it do not count.
            return describe_weights(files)
        weights = _check_weights(files, settings)
        _check_json(files.path / CONFIG)
        if not settings.names_petals:  # It reads an index with our own code.
            _check_index(files)
        if settings.trust_remote_code:
            _check_code(files)
        if plan.task != "image-classification":
            _check_tokenizer(files, settings)
    except (DamagedFile, QuantizationError) as error:
        raise LoadFailed(str(error), error.fix) from error
    except OSError as error:
        raise LoadFailed(f"cannot read {error.filename}: {error.strerror}", "let the server's user read it") from error
    return weights


def file_warnings(files: Files) -> Iterator[Finding]:
    """transformers passes over a generation_config.json that it cannot read, and with it the model's end tokens."""
    if files.gguf:
        return
    file = files.path / GENERATION_CONFIG
    try:
        refuse_dangling_link(file)
        _check_json(file)
    except (DamagedFile, LoadFailed, OSError) as error:
        problem = f"{getattr(error, 'problem', error)}, so its settings and end tokens are not used"
        yield warning(str(file), problem, getattr(error, "fix", COPY_ALL))


def _check_weights(files: Files, settings: ModelSettings) -> StoredWeights:
    names = [name for file in files.weights for name in read_header(file)]
    weights = describe_weights(files)
    if weights.quantized and settings.names_petals and files.config.get("model_type") in STOCK_ONLY_TYPES:
        problem = f"Petals' own blocks cannot run quantized weights ({weights.format})"
        raise LoadFailed(problem, "name the unquantized checkpoint")
    runs_own_code = settings.trust_remote_code and files.config.get("auto_map")
    if not (runs_own_code or weights.quantized or stored_quantization(files.config)):
        for suffix, method in PACKED_TENSORS.items():
            if any(name.endswith(suffix) for name in names):
                problem = f"its weights are stored quantized ({method}), but its {CONFIG} has no quantization_config"
                raise LoadFailed(problem, f"{COPY_ALL}, or name another")
    return weights


def _check_index(files: Files) -> None:
    entry = weights_entry(files.config, lambda name: (files.path / name).is_file()) or ""
    if entry.endswith(INDEX):
        _check_json(files.path / entry)
        if not isinstance(read_config(files.path / entry).get("metadata"), dict):
            raise DamagedFile(files.path / entry, "has no metadata, which transformers needs", 'add "metadata": {}')


def _check_json(file: Path) -> None:
    """Of a tokenizer.json only the ends are read: parsing tens of megabytes would hold up a running server."""
    if not file.is_file():
        return
    refuse_lfs_pointer(file)
    with file.open("rb") as content:
        start = content.read(4)
        if start.startswith((codecs.BOM_UTF8, codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)):
            cause = "begins with a byte order mark, which transformers cannot read"
            raise DamagedFile(file, cause, "save it as UTF-8 without one")
        if file.name == TOKENIZER:
            content.seek(max(0, file.stat().st_size - TAIL_BYTES))
            if not content.read().rstrip().endswith(b"}"):
                raise DamagedFile(file, "is damaged or incomplete: its end is missing")
            return
    try:
        json.loads(file.read_text("utf-8"))
    except (ValueError, RecursionError) as error:
        raise DamagedFile(file, f"is not JSON in UTF-8: {error}", "correct it, or copy it again") from error


def _vocabulary_in(directory: Path) -> list[Path]:
    return sorted(file for file in directory.iterdir() if VOCABULARY.search(file.name) and file.name[0] != ".")


def tokenizer_directory(files: Files) -> Path:
    """An adapter's own tokenizer comes first."""
    return files.adapter if files.adapter and _vocabulary_in(files.adapter) else files.path


def _check_tokenizer(files: Files, settings: ModelSettings) -> None:
    directory = tokenizer_directory(files)
    _check_json(directory / TOKENIZER_CONFIG)
    _check_json(directory / TOKENIZER)
    if (directory / TOKENIZER).is_file():
        return
    vocabulary = _vocabulary_in(directory)
    present = [file for file in vocabulary if file.is_file()]
    for file in present:
        refuse_lfs_pointer(file)
    options = read_config(directory / TOKENIZER_CONFIG) if (directory / TOKENIZER_CONFIG).is_file() else {}
    classes = [options.get("tokenizer_class"), files.config.get("tokenizer_class"), files.config.get("model_type")]
    if present or READS_BYTES.search(str(classes)) or (settings.trust_remote_code and options.get("auto_map")):
        return
    for file in vocabulary:
        refuse_dangling_link(file)
    raise LoadFailed(f"{directory} has no tokenizer", f"add its {TOKENIZER}, or the vocabulary files")


def _check_code(files: Files) -> None:
    """`owner/repository--module.Class` lies on the hub; `module.Class` lies beside the weights."""
    auto_map = files.config.get("auto_map")
    reference = auto_map.get("AutoConfig") if isinstance(auto_map, dict) else None
    if isinstance(reference, str) and "--" not in reference:
        module = files.path / f"{reference.rpartition('.')[0]}.py"
        if not module.is_file():
            raise LoadFailed(f"{files.path} lacks {module.name}, which auto_map in its {CONFIG} names", COPY_ALL)
