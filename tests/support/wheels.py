"""Tiny wheels, written by hand so that no test needs a build back end or an index."""

import zipfile

# A project that is its own build back end. Like setuptools, it litters the folder in which it is built.
PROJECT = '[build-system]\nrequires = []\nbuild-backend = "backend"\nbackend-path = ["."]\n'
BACKEND = """
import os, pathlib, shutil, time

def build_wheel(folder, *_, **__):
    pathlib.Path("litter").touch()
    if gate := os.environ.get("BUILD_GATE"):
        with open(gate + ".builders", "a") as builders:
            print(os.getpid(), file=builders)
        while not os.path.exists(gate):
            time.sleep(0.02)
    return os.path.basename(shutil.copy(next(pathlib.Path().glob("*.whl")), folder))
"""


def write_wheel(folder, name, version="1.0", source="", needs=()):
    folder.mkdir(parents=True, exist_ok=True)
    info, file = f"{name}-{version}.dist-info", folder / f"{name}-{version}-py3-none-any.whl"
    about = ["Metadata-Version: 2.1", f"Name: {name}", f"Version: {version}", *(f"Requires-Dist: {n}" for n in needs)]
    members = {
        f"{name}.py": source,
        f"{info}/METADATA": "\n".join(about) + "\n",
        f"{info}/WHEEL": "Wheel-Version: 1.0\nRoot-Is-Purelib: true\nTag: py3-none-any\n",
    }
    members[f"{info}/RECORD"] = "".join(f"{member},,\n" for member in [*members, f"{info}/RECORD"])
    with zipfile.ZipFile(file, "w") as wheel:
        for member, text in members.items():
            wheel.writestr(zipfile.ZipInfo(member), text)
    return file


def write_project(folder, name, source=""):
    """With BUILD_GATE set, its build notes its pid in GATE.builders, and waits for that file."""
    write_wheel(folder, name, source=source)
    (folder / "pyproject.toml").write_text(PROJECT)
    (folder / "backend.py").write_text(BACKEND)
