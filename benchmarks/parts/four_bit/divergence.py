"""How far each quantized model's predictions are from the 16-bit model's, on natural text."""

import json
import sys
import tempfile
from collections.abc import Callable
from pathlib import Path

import numpy
from numpy.typing import NDArray

from benchmarks import machine, prompts
from benchmarks.checkpoint import ModelFolder
from benchmarks.contenders import peers
from benchmarks.contenders.four_bit import ENTRIES, GGUF_FILES, INT4, INT8_CACHE, LLAMA_CPP, ROLLSERVE, Entry, ours
from benchmarks.harness import Harness
from benchmarks.parts.four_bit.weights import weight_bytes
from benchmarks.workspace import BenchmarkError, Command, Workspace

PART, DIVERGENCE = "divergence", "KL divergence"
SCORED = [*(f"{LLAMA_CPP}-{file}" for file in GGUF_FILES), *map(ours, (*GGUF_FILES, INT4)), INT8_CACHE.name]
_PASSAGES, _LOGITS, _FIGURES = "passages.json", "logits.npy", "figures.json"

Logits = NDArray[numpy.float32]


def measure(harness: Harness) -> None:
    harness.stop_all()
    workspace, checkpoint = harness.run.workspace, harness.checkpoint
    for name in (name for name in SCORED if name in harness.run.contenders):
        entry = ENTRIES[name]
        try:
            figures = (_of_rollserve if entry.engine == ROLLSERVE else _of_llama_cpp)(entry, workspace, checkpoint)
        except BenchmarkError as error:
            harness.record_failure(name, PART, error)
        else:
            harness.record(DIVERGENCE, name, 1, figures | {"weight_bytes": weight_bytes(entry, workspace, checkpoint)})


def compare(reference: Logits, logits: Logits) -> dict[str, float]:
    """The mean of KL(reference ‖ model), in nats. Both are [passages, positions, vocabulary]."""
    divergences = []
    for passage in zip(reference, logits, strict=True):
        expected, found = map(_log_softmax, passage)
        divergences.append((numpy.exp(expected) * (expected - found)).sum(-1))
    agreed = reference.argmax(-1) == logits.argmax(-1)
    return {"divergence": float(numpy.mean(divergences)), "same_best": float(agreed.mean()), "tokens": agreed.size}


def reference_folder(workspace: Workspace, checkpoint: ModelFolder) -> Path:
    """It holds the passages' token ids, and the 16-bit model's logits for them."""
    passages = json.dumps(prompts.passages_to_score(checkpoint, prompts.COMPARED_PASSAGES, prompts.COMPARED_TOKENS))

    def score(folder: Path) -> None:
        (folder / _PASSAGES).write_text(passages)
        script = [sys.executable, "-m", "benchmarks.drivers.logits.of_transformers"]
        workspace.run("reference-logits", [*script, checkpoint.folder, folder / _PASSAGES, folder / _LOGITS])

    return workspace.cached_folder(f"logits/{checkpoint.short_name}", f"{checkpoint.fingerprint}\n{passages}", score)


def _log_softmax(logits: Logits) -> NDArray[numpy.float64]:
    shifted: NDArray[numpy.float64] = logits.astype(numpy.float64) - logits.max(-1, keepdims=True)
    shifted -= numpy.log(numpy.exp(shifted).sum(-1, keepdims=True))
    return shifted


def _score(reference: Path, write_logits: Callable[[Path, Path], None]) -> dict[str, float]:
    with tempfile.TemporaryDirectory(dir=reference.parent) as scratch:
        write_logits(reference / _PASSAGES, logits := Path(scratch, _LOGITS))
        return compare(numpy.load(reference / _LOGITS, mmap_mode="r"), numpy.load(logits, mmap_mode="r"))


def _of_rollserve(entry: Entry, workspace: Workspace, checkpoint: ModelFolder) -> dict[str, float]:
    config = {
        "model_path": str(entry.source(workspace, checkpoint)),
        "threads": machine.usable_cores(),
        "int4": entry.weights == INT4,
        "int8_cache": entry is INT8_CACHE,
    }
    script: Command = [sys.executable, "-m", "benchmarks.drivers.logits.of_rollserve", json.dumps(config)]
    reference = reference_folder(workspace, checkpoint)
    return _score(reference, lambda *files: workspace.run(f"{entry.name}-logits", [*script, *files]))


def _of_llama_cpp(entry: Entry, workspace: Workspace, checkpoint: ModelFolder) -> dict[str, float]:
    """They change only with the file and the passages, so they are kept."""
    weights, reference = entry.source(workspace, checkpoint), reference_folder(workspace, checkpoint)

    def score(folder: Path) -> None:
        figures = _score(reference, lambda *files: peers.write_llama_cpp_logits(weights, workspace, *files))
        (folder / _FIGURES).write_text(json.dumps(figures))

    recipe = "\n".join(str(file.stat().st_mtime_ns) for file in (weights, reference / _LOGITS))
    folder = workspace.cached_folder(f"logits/{checkpoint.short_name}-{entry.name}", recipe, score)
    return dict(json.loads((folder / _FIGURES).read_text()))
