"""Whatever the source imports is declared, so that no install depends on what another package happens to bring."""

import ast
import sys
import tomllib
from importlib import metadata

from packaging.requirements import Requirement
from packaging.utils import canonicalize_name

from tests.support.server import REPOSITORY

OWN = {"rollserve", "rollserve_engine", "djl_python"}
# Petals' environment is built from a list of its own. Triton comes with torch's CUDA build, which pins its version.
NOT_OURS_TO_DECLARE = {"petals", "hivemind", "triton"}


def declared():
    project = tomllib.loads((REPOSITORY / "pyproject.toml").read_text())["project"]
    extras = [line for name, lines in project["optional-dependencies"].items() if name != "dev" for line in lines]
    return [Requirement(line) for line in (*project["dependencies"], *extras)]


def imported():
    for file in (*REPOSITORY.glob("serving/**/*.py"), *REPOSITORY.glob("engines/**/*.py")):
        for node in ast.walk(ast.parse(file.read_bytes())):
            if isinstance(node, ast.Import):
                yield from ((alias.name.partition(".")[0], file) for alias in node.names)
            elif isinstance(node, ast.ImportFrom) and not node.level:
                yield node.module.partition(".")[0], file


def test_every_import_is_declared():
    names = {canonicalize_name(requirement.name) for requirement in declared()}
    providers = metadata.packages_distributions()
    undeclared = {
        module: str(file.relative_to(REPOSITORY))
        for module, file in imported()
        if module not in sys.stdlib_module_names | OWN | NOT_OURS_TO_DECLARE
        and not names & {canonicalize_name(name) for name in providers.get(module, [module])}
    }
    assert undeclared == {}


def test_every_dependency_has_a_lower_bound():
    assert [str(one) for one in declared() if not {">=", "=="} & {spec.operator for spec in one.specifier}] == []
