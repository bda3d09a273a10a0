"""Which of some files are GGUF models, and which of those a tag such as Q4_K_M means."""

import posixpath
import re
from collections.abc import Iterable

from rollserve_engine.metadata.gguf.names import is_gguf, part_names, stem

from ..errors import LoadFailed

DEFAULT_TAG = "Q4_K_M"  # as in llama.cpp and Ollama
NO_TAG = "latest"  # Ollama's word for the default
TAG = re.compile(
    r"(?<![a-z0-9])(UD-)?([IT]?Q\d(_[a-z0-9]{1,3})*|B?FP?(16|32)|[MN][XV]FP4(_MOE)?)(?![a-z0-9])", re.IGNORECASE
)
MOST_LISTED = 40


def first_part(name: str) -> str:
    return part_names(name)[0]


def tag_of(name: str) -> str | None:
    return next((found[0] for found in reversed([*TAG.finditer(stem(name))])), None)


def _is_model(name: str) -> bool:
    """Image projectors and importance matrices are GGUF files too."""
    base = posixpath.basename(name).lower()
    is_other = "mmproj" in name.lower() or ("imatrix" in base and not tag_of(base))
    return is_gguf(base) and not (base.startswith(".") or is_other)


def models_among(names: Iterable[str]) -> list[str]:
    """Each by its first part, whether or not that is there."""
    return sorted({first_part(name) for name in names if _is_model(name)})


def listed(names: list[str]) -> str:
    more = len(names) - MOST_LISTED
    return ", ".join(names[:MOST_LISTED]) + (f" and {more} more" if more > 0 else "")


def _matching(models: list[str], tag: str) -> list[str]:
    """By its whole name, or else by its type, or else by any whole word of its name."""
    wanted = stem(tag).lower()
    word = re.compile(rf"(?<![a-z0-9]){re.escape(wanted)}(?![a-z0-9_])")
    stems = {name: stem(name).lower() for name in models}
    return (
        [name for name in models if stems[name] == wanted]
        or [name for name in models if wanted in (posixpath.basename(stems[name]), (tag_of(name) or "").lower())]
        or [name for name in models if word.search(stems[name])]
    )


def _choices(models: list[str]) -> list[str]:
    """For each, the shortest tag that means it alone."""
    return [tag if (tag := tag_of(name)) and _matching(models, tag) == [name] else name for name in models]


def choose(repository: str, names: Iterable[str], tag: str | None) -> str:
    """The first part of the model that a tag means, among the files of a repository on the hub."""
    models = models_among(names)
    if not models:
        raise LoadFailed(f"{repository} has no GGUF model, so :{tag} means nothing", "leave the tag out")
    if tag and tag.lower() == NO_TAG:
        tag = None
    found = models if len(models) == 1 and not tag else _matching(models, tag or DEFAULT_TAG)
    if len(found) == 1:
        return found[0]
    problem = f"{repository} has {len(found) or 'no'} GGUF files for the {'' if tag else 'default '}tag"
    choices = [choice for name, choice in zip(models, _choices(models), strict=True) if name in found or not found]
    raise LoadFailed(f"{problem} {tag or DEFAULT_TAG}", f"write {repository}:TAG, with one of {listed(choices)}")
