"""What would come of loading a model, found with no network and without running any of its code."""

import os
import re
import sys
from dataclasses import dataclass, field
from importlib.util import find_spec
from pathlib import Path
from typing import NamedTuple

from rollserve_engine.metadata.architectures import Config
from rollserve_engine.metadata.tasks import TASKS, task_unsupported_reason

from ..artifacts.checkpoint import CONFIG, weights_in
from ..artifacts.fetch import Peek, peek
from ..artifacts.locations import LocationKind, scheme_of
from ..config.findings import Finding, Level, error, in_order, warning
from ..config.model import PROPERTIES, ModelConfig, examine_model_config
from ..config.properties import ConfigError, Entry
from ..config.server import ServerConfig
from ..config.settings.model import ModelSettings
from ..config.settings.table import rows
from ..config.settings.value_types import closest
from ..errors import LoadFailed
from . import petals
from .chat_template import read_chat_template
from .diagnostics import review_plan
from .mode import HandlerPlan, Mode, UserCode, find_code, needs_checkpoint, plan_mode
from .parallelism import ParallelConfig, plan_parallelism
from .placement import WorkerGroup, placement_warnings, plan_groups
from .preparation import checkpoint_unsupported_reason

# Stands in for a config.json that is not on disk: a decoder that any number of ranks can share.
ASSUMED: Config = {"model_type": "llama", "num_attention_heads": sys.maxsize}
LOCATED = re.compile(r"(.+?:\d+): (.*)", re.DOTALL)
FETCHED = ("s3", "http", "https", "djl")  # the schemes that are not left to a handler
OTHER_MACHINE = "check for the machine that it is meant for, with --gpus"


class Machine(NamedTuple):
    cores: int
    gpus: int


@dataclass
class Forecast:
    config: ModelConfig
    findings: list[Finding]
    plan: HandlerPlan | None = None  # none: an error hides it
    checkpoint: Peek | None = None  # none: it needs none
    workers: list[tuple[WorkerGroup, ParallelConfig]] = field(default_factory=list)

    @property
    def backend(self) -> str | None:
        settings = self.config.settings
        if self.plan is None:
            return None
        if self.plan.has_own_handler and self.plan.mode is not Mode.ROLLING:
            return "handler"
        if settings.backend_class or settings.names_petals:
            return settings.backend_class or "petals"
        return "deepspeed" if any(layout.deepspeed for _, layout in self.workers) else "huggingface"


def forecast(
    directory: Path | None,
    overrides: tuple[Entry, ...],
    server: ServerConfig,
    machine: Machine,
    draft: Path | None = None,
) -> Forecast:
    """A `draft` is read in place of serving.properties. What it lacks on this machine is only a warning."""
    config = examine_model_config(directory, overrides, os.environ, server.model_defaults, draft)
    result = _Forecaster(config, directory, draft).run(machine)
    result.findings = in_order(result.findings)
    return result


class _Forecaster:
    def __init__(self, config: ModelConfig, directory: Path | None, draft: Path | None) -> None:
        self._config, self._settings, self._directory, self._draft = config, config.settings, directory, draft
        self._findings = list(config.findings)

    def run(self, machine: Machine) -> Forecast:
        result = Forecast(self._config, self._findings)
        if self._config.unreadable or self._config.refused.keys() & {"engine", "entry_point", "backend_class"}:
            return result
        try:
            code = self._code()
        except ConfigError as failure:
            place = LOCATED.fullmatch(str(failure))
            origin, problem = place.groups() if place else (self._origin("entry_point"), str(failure))
            self._findings.append(error(origin, problem, "correct the handler" if place else "correct its name"))
            return result
        self._look_for_python()
        self._read_chat_template()
        result.checkpoint = self._checkpoint(code)
        try:
            self._plan(result, code, machine)
        except (TypeError, ValueError, AttributeError, LookupError) as failure:
            if not (result.checkpoint and result.checkpoint.config):
                raise
            problem = f"a field of {CONFIG} has the wrong type: {failure}"
            self._findings.append(
                error(result.checkpoint.where, problem, "save the checkpoint again with transformers")
            )
            result.plan = None
        return result

    def _plan(self, result: Forecast, code: UserCode | None, machine: Machine) -> None:
        known = result.checkpoint.config if result.checkpoint else None
        result.plan = plan_mode(self._settings, code, known or {}, result.checkpoint and result.checkpoint.path)
        if self._objects(code, result.plan, known):
            result.plan = None
            return
        self._findings += review_plan(self._config, result.plan, self._directory)
        result.workers = self._workers(result.plan, known or ASSUMED, machine)

    def _origin(self, *names: str) -> str:
        """Of the first of these settings that was given, or else the model's own."""
        if entry := next(filter(None, map(self._config.sources.get, names)), None):
            return entry.origin
        file = self._draft or (self._directory or Path()) / PROPERTIES
        return str(file.absolute() if file.exists() else file.absolute().parent)

    def _origin_of_key_in(self, message: str, *otherwise: str) -> str:
        places = {name: message.find(row.key) for name, row in rows(ModelSettings).items()}
        named = sorted((name for name in places if places[name] >= 0), key=places.__getitem__)
        return self._origin(*named, *otherwise)

    def _missing(self, origin: str, problem: str, fix: str) -> None:
        self._findings.append(Finding(Level.WARNING if self._draft else Level.ERROR, origin, problem, fix))

    def _code(self) -> UserCode | None:
        entry, base = self._settings.entry_point or "", self._directory or Path.cwd()
        unseen = UserCode(entry, True, uses_service=True)
        if scheme := scheme_of(entry):
            if scheme not in ("http", "https"):
                problem = f"option.entryPoint cannot be {scheme}://"
                self._findings.append(error(self._origin("entry_point"), problem, "give a file or an http(s) URL"))
            return unseen
        if entry.endswith(".py") and not os.path.exists(base / entry):
            self._missing(self._origin("entry_point"), f"there is no {entry} in {base}", self._entry_fix(entry, base))
            return unseen
        code = find_code(self._settings, self._directory)
        if code and self._config.handler.unseen and not self._is_installed(entry, base):
            problem = f"there is no module {entry} in {base}, and none is installed"
            self._missing(self._origin("entry_point"), problem, self._entry_fix(f"{entry}.py", base))
        return code

    def _look_for_python(self) -> None:
        if self._settings.python_executable:
            from ..artifacts.environments.python import find_executable

            try:
                find_executable(self._settings.python_executable, self._directory)
            except LoadFailed as failure:
                self._missing(self._origin("python_executable"), str(failure), "correct it, or remove it")

    def _read_chat_template(self) -> None:
        try:
            read_chat_template(self._settings, self._directory)
        except LoadFailed as failure:
            self._missing(self._origin("chat_template"), str(failure), "correct it, or remove it")

    def _entry_fix(self, name: str, base: Path) -> str:
        guess = closest(name, (file.name for file in base.glob("*.py")), cutoff=0.7)
        return f"did you mean {guess}?" if guess else f"put it beside {PROPERTIES}"

    def _is_installed(self, module: str, base: Path) -> bool:
        """Or may be, in an environment that is not ours."""
        elsewhere = self._settings.python_executable or self._settings.env or (base / "requirements.txt").exists()
        package = module.partition(".")[0]  # To find a module within it, Python would import it.
        return bool(elsewhere or (package.isidentifier() and find_spec(package)))

    def _checkpoint(self, code: UserCode | None) -> Peek | None:
        needed, model_id = needs_checkpoint(self._settings, code), self._settings.model_id
        if "model_id" in self._config.refused:
            return Peek(None) if needed else None
        seen, origin = peek(self._settings, self._directory), self._origin("model_id")
        if seen.problem and scheme_of(model_id or "") and (needed or scheme_of(model_id or "") in FETCHED):
            self._findings.append(error(origin, *_split(seen.problem, "correct option.model_id")))
        elif not needed:
            return None
        elif seen.problem:
            self._missing(origin, *_split(seen.problem, "correct it, or put the checkpoint there"))
        elif seen.kind is LocationKind.DIRECTORY and seen.path and not seen.adapter:
            self._look_into(seen, seen.path, origin)
        return seen

    def _look_into(self, seen: Peek, path: Path, origin: str) -> None:
        if seen.config is None and self._settings.model_id:
            self._missing(origin, f"{path} has no {CONFIG}", "name the directory of a transformers checkpoint")
        elif seen.config is None:
            problem = f"no model is named, and there is no {CONFIG} and no model.py with a handler in {path}"
            self._missing(origin, problem, f"set option.model_id, or put a checkpoint or a handler beside {PROPERTIES}")
        elif not self._settings.names_petals:  # A swarm's client needs only some of the shards.
            try:
                weights_in(path)
            except (LoadFailed, OSError) as failure:
                self._missing(origin, str(failure), "copy all of the checkpoint's files")

    def _objects(self, code: UserCode | None, plan: HandlerPlan, known: Config | None) -> bool:
        task = self._settings.task
        if self._settings.names_petals and not self._settings.initial_peers:
            return False  # That is among the findings already.
        if self._settings.names_petals and (reason := petals.invalid_settings_reason(self._settings, plan)):
            self._findings.append(error(self._origin_of_key_in(reason, "engine"), *_split(reason, "correct it")))
        elif task and plan.task and not self._settings.backend_class and (reason := task_unsupported_reason(task, {})):
            guess = closest(task, TASKS)
            fix = f"did you mean {guess}?" if guess else "name one of them, or write a model.py that does the task"
            if self._draft and not guess:
                self._missing(self._origin("task"), reason, fix)
            else:
                self._findings.append(error(self._origin("task"), reason, fix))
        elif known is not None and (reason := checkpoint_unsupported_reason(self._settings, code, known)):
            origin = self._origin_of_key_in(reason, "model_id")
            self._findings.append(error(origin, *_split(reason, "name another checkpoint, or load it in a model.py")))
        else:
            return False
        return True

    def _workers(self, plan: HandlerPlan, config: Config, machine: Machine) -> list[tuple[WorkerGroup, ParallelConfig]]:
        try:
            groups = plan_groups(self._settings, machine.gpus)
        except ConfigError as failure:
            origin = self._origin_of_key_in(str(failure))
            self._findings.append(error(origin, str(failure), f"change it, or {OTHER_MACHINE}"))
            return []
        workers = [
            (group, plan_parallelism(self._settings, group.device, config, machine.cores, plan)) for group in groups
        ]
        for problem in placement_warnings(self._settings, groups):
            fix = "raise maxWorkers" if "maxWorkers," in problem else f"remove it, or {OTHER_MACHINE}"
            self._findings.append(
                warning(self._origin_of_key_in(problem, "gpu_min_workers", "cpu_min_workers"), problem, fix)
            )
        for group, layout in workers:
            if layout.warning:
                origin = self._origin("tensor_parallel_degree", "pipeline_parallel_degree", "engine", "entry_point")
                self._findings.append(
                    warning(
                        origin, layout.warning, "remove it" + ("" if group.device.gpus else f", or {OTHER_MACHINE}")
                    )
                )
        return workers


def _split(message: str, fix: str) -> tuple[str, str]:
    """Most refusals end with their own fix."""
    problem, _, own = message.rpartition("; ")
    return (problem, own) if problem else (message, fix)
