"""Shows another interpreter some of our packages, and none of the others, through a folder of links."""

from collections.abc import Collection, Iterable
from importlib import metadata
from importlib.util import find_spec
from pathlib import Path

from packaging.requirements import Requirement
from packaging.utils import canonicalize_name

ENGINE_PACKAGES = ("rollserve_engine", "djl_python")


def engine_folders() -> list[Path]:
    specs = filter(None, map(find_spec, ENGINE_PACKAGES))
    return [Path(spec.origin).parent.absolute() for spec in specs if spec.origin]


def with_dependencies(names: Iterable[str], without: Collection[str]) -> dict[str, metadata.Distribution]:
    """These installed packages and all that they need. The search ends at those in `without`."""
    found, seen, wanted = {}, set(), [(name, "") for name in names]
    while wanted:
        name, extra = wanted.pop()
        if name in without or (name, extra) in seen:
            continue
        seen.add((name, extra))
        try:
            found[name] = metadata.distribution(name)
        except metadata.PackageNotFoundError:  # The server does without it too.
            continue
        for need in map(Requirement, found[name].requires or ()):
            if need.marker is None or need.marker.evaluate({"extra": extra}):
                wanted += [(canonicalize_name(need.name), part) for part in ("", *need.extras)]
    return found


def top_level_entries(package: metadata.Distribution) -> list[Path]:
    # Not `package.files`, which makes an object of each of torch's many thousand files.
    listing = package.read_text("RECORD") or package.read_text("top_level.txt") or ""
    names = {line.lstrip('"').partition("/")[0].partition(",")[0] for line in listing.splitlines()}
    paths = [Path(str(package.locate_file(name))).absolute() for name in sorted(names - {"", "..", "__pycache__"})]
    return [path for path in paths if path.exists()]


def link(entries: Iterable[Path], folder: Path) -> None:
    folder.mkdir(exist_ok=True)
    for name, entry in {entry.name: entry for entry in entries}.items():  # NVIDIA's packages share one folder.
        (folder / name).symlink_to(entry)
