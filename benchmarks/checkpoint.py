"""The model under test, as one local folder from which every contender takes its weights."""

from dataclasses import dataclass
from pathlib import Path

from huggingface_hub import snapshot_download

from benchmarks.errors import BenchmarkError


@dataclass(frozen=True)
class Checkpoint:
    name: str
    folder: Path

    @classmethod
    def fetch(cls, name: str) -> "Checkpoint":
        """`name` is a local folder or a model on the Hugging Face Hub."""
        checkpoint = cls(name, Path(name).resolve() if Path(name).is_dir() else _download(name))
        if not checkpoint.weight_bytes or not checkpoint.tokenizer_file.exists():
            raise BenchmarkError(f"{name} needs safetensors weights and a tokenizer.json")
        return checkpoint

    @property
    def short_name(self) -> str:
        return Path(self.name).name

    @property
    def tokenizer_file(self) -> Path:
        return self.folder / "tokenizer.json"

    @property
    def weight_bytes(self) -> int:
        return sum(file.stat().st_size for file in self._weight_files())

    @property
    def fingerprint(self) -> str:
        """Changes with the weights, so that a stale conversion is not reused."""
        files = (f"{file} {file.stat().st_size} {file.stat().st_mtime_ns}" for file in self._weight_files())
        return "\n".join(files)

    def _weight_files(self) -> list[Path]:
        return sorted(self.folder.glob("*.safetensors"))


def _download(name: str) -> Path:
    wanted = ["*.json", "*.safetensors", "merges.txt", "tokenizer.model"]
    try:
        return Path(snapshot_download(name, allow_patterns=wanted, ignore_patterns=["*/*"]))
    except (OSError, ValueError) as error:
        raise BenchmarkError(f"cannot fetch the model {name}: {error}") from error
