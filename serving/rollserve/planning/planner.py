"""Decides how a model would be served, and what is wrong with it.

`rollserve check` prints the plan. `serve` and `prepare` take the same steps, and also fetch the files along the way.
"""

import os
import sys
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field, replace
from pathlib import Path

from rollserve_engine.metadata.architectures import Config, unsupported_reason
from rollserve_engine.metadata.petals import petals_unsupported_reason
from rollserve_engine.metadata.tasks import TASKS, task_unsupported_reason
from rollserve_engine.schemas.chat.parser_settings import ParserSettings
from rollserve_engine.storage.cache import Report

from ..artifacts.adapters import startup_adapters
from ..artifacts.checkpoint import CONFIG, COPY_ALL
from ..artifacts.downloads import offline_error
from ..artifacts.fetch import Files, Preview, entry_point_is_url, preview, with_local_entry_point
from ..artifacts.locations import LocationKind, Source, scheme_of
from ..config.findings import Finding, Level, error, has_error, in_order, warning
from ..config.handler_source import read_handler
from ..config.model import ModelConfig, examine_model_config
from ..config.server import ServerConfig
from ..config.settings.value_types import MB, closest
from ..errors import LoadFailed, OutOfMemory, Problem
from . import petals, preparation, secure_mode
from .caches import packed_cache, prefix_cache, sessions_of
from .chat_template import check_chat_template, has_chat_template, plan_parsers, read_chat_template
from .checkpoint import check_config, check_files, file_warnings, guess_from_name
from .diagnostics import diagnose
from .handler_code import UserCode, check_entry_point, find_code
from .memory import MemoryEstimate, estimate_memory, require_memory
from .mode import HandlerPlan, Mode, needs_checkpoint, plan_mode
from .placement import (
    OTHER_MACHINE,
    Machine,
    ParallelConfig,
    WorkerGroup,
    placement_warnings,
    plan_groups,
    plan_parallelism,
    raise_maxima,
)
from .precision import diagnose_precision
from .spec import ModelSpec, named_directory
from .weights import describe_weights

# Stands in for a config.json that is not on disk: a decoder that any number of ranks can share.
ASSUMED_CONFIG: Config = {"model_type": "llama", "num_attention_heads": sys.maxsize}


@dataclass
class ModelPlan:
    config: ModelConfig
    findings: list[Finding]
    groups: list[WorkerGroup] = field(default_factory=list)
    checkpoint: Preview | None = None  # None if it needs none
    handling: HandlerPlan | None = None  # None if an error hides it
    parallelism: list[ParallelConfig] = field(default_factory=list)  # for each group
    memory: MemoryEstimate | None = None  # None unless the checkpoint's weights are on disk
    parsers: ParserSettings = field(default_factory=ParserSettings)

    @property
    def backend(self) -> str | None:
        settings = self.config.settings
        if self.handling is None:
            return None
        if self.handling.has_own_handler and self.handling.mode is not Mode.ROLLING:
            return "handler"
        if settings.backend_class or settings.names_petals:
            return settings.backend_class or "petals"
        return "deepspeed" if any(parallel.deepspeed for parallel in self.parallelism) else "huggingface"


def read_settings(
    source: Source, directory: Path | None, server: ServerConfig, file: Path | None = None
) -> ModelConfig:
    environ = dict(os.environ)
    if directory and source.packed and source.variable:  # HF_TASK and the like go with that model.
        environ[source.variable] = str(directory)
    return examine_model_config(directory, source.overrides, environ, server.model_defaults, file)


class Planner:
    def __init__(
        self, source: Source, directory: Path | None, server: ServerConfig, machine: Machine, file: Path | None = None
    ) -> None:
        """Reads the settings and places the workers, which is quick. `directory` holds the source's files.

        A `file` is read in place of serving.properties. It may be meant for another place, so what is missing
        beside it is only a warning.
        """
        self._name, self._directory, self._server, self._machine = source.title, directory, server, machine
        self._name_without_version = source.name
        self._missing = Level.WARNING if file else Level.ERROR
        self._missing_for_now = self._missing  # of what no fetch needs: a chat template's file, or a handler's module
        self._config = config = read_settings(source, directory, server, file)
        self.plan = ModelPlan(config, [*config.findings, *raise_maxima(config, source.overrides)])
        self._settings, self._unpacked = config.settings, source.packed is not None
        if mode := server.secure_mode:
            self.plan.findings += [*secure_mode.check_settings(mode, config), *secure_mode.check_code(mode, directory)]
        self._chat_template: str | None = None
        for name in ("entry_point", "model_id", "speculative_draft_model") if server.settings.offline else ():
            if scheme_of(getattr(config.settings, name) or "") in ("http", "https"):
                with self._recording("remove it", name):
                    raise offline_error("a URL")
        with self._recording(f"change it, or {OTHER_MACHINE}"):
            self.plan.groups = plan_groups(config.settings, machine.gpus)
            self.plan.findings += placement_warnings(config, self.plan.groups)

    def check(self) -> ModelPlan:
        """Uses no network, writes nothing, and runs none of the model's code."""
        self._check_untrusted_files()
        if not (self._config.unreadable or self._config.refused.keys() & {"engine", "entry_point", "backend_class"}):
            with self._recording("correct the handler"):
                self._decide(self._inspect())
            self._check_memory()
        self.plan.findings = in_order(self.plan.findings)
        return self.plan

    def prepare(self, report: Report, *, ahead_of_time: bool = False) -> ModelSpec:
        """Blocks while it downloads and builds. Raises LoadFailed with the errors that `check` finds, or a fetch's.

        `ahead_of_time`, as when an image is built, a file may still be mounted or a module installed before the load.
        """
        if ahead_of_time:
            self._missing_for_now = Level.WARNING
        self._check_untrusted_files()
        self._raise_errors()
        self._settings = with_local_entry_point(self._settings, report)
        if self._settings.entry_point != self._config.settings.entry_point:  # It was a URL, and can only now be read.
            self._config.handler = read_handler(self._settings.entry_point, self._directory)
        with self._recording("correct the handler"):
            code = self._inspect(will_fetch=True)
            if has_error(self.plan.findings):
                self._decide(code)  # for the rest of the errors
        self._raise_errors()

        def before_weights(config: Config) -> None:
            self._check_architecture(code, config)
            self._raise_errors()

        files = preparation.fetch_checkpoint(self._settings, self._directory, code, report, before_weights)
        self._decide(code, files)
        self._raise_errors()
        assert self.plan.handling
        spec = ModelSpec(
            self._name,
            self._settings,
            self._directory,
            files.path,
            self.plan.memory or MemoryEstimate(),
            files.config,
            files.adapter,
            chat_template=self._chat_template,
            plan=self.plan.handling,
            secure_mode=self._server.secure_mode,
            offline=self._server.settings.offline,
            parsers=self.plan.parsers,
            packed_cache=packed_cache(self._server),
            prefix_cache=prefix_cache(self._server),
            sessions=sessions_of(self._name_without_version, self._settings, self._server),
            has_chat_template=self.plan.handling.mode is Mode.ROLLING and has_chat_template(self._chat_template, files),
        )
        return preparation.complete(spec, self._server, report)

    def _check_untrusted_files(self) -> None:
        """Those that are on disk. `preparation.with_local_parts` checks those that are fetched."""
        if not (mode := self._server.secure_mode):
            return
        settings, directory, findings = self._settings, self._directory, self.plan.findings
        findings += secure_mode.check_channels(mode)
        if directory and self._unpacked:
            findings += secure_mode.scan(mode.controls, directory)
        seen = preview(settings, directory)
        with suppress(OSError):  # The load reports that.
            for folder in startup_adapters(directory, seen.path) if settings.enable_lora else ():
                findings += secure_mode.check_adapter(mode, folder)
        findings += secure_mode.check_checkpoint(mode, seen.path)
        findings += secure_mode.check_gguf(mode, seen.files and seen.files.path, directory if self._unpacked else None)
        if seen.path and seen.adapter:
            findings += secure_mode.check_adapter(mode, seen.path)
        if settings.speculative_draft_model:
            draft = replace(settings, model_id=settings.speculative_draft_model, revision=None)
            seen = preview(draft, directory)
            findings += secure_mode.check_checkpoint(mode, seen.files.path if seen.files else seen.path)

    def _raise_errors(self) -> None:
        if has_error(self.plan.findings):
            raise LoadFailed("\n".join(str(one) for one in in_order(self.plan.findings) if one.level is Level.ERROR))

    @contextmanager
    def _recording(self, fix: str, setting: str = "", level: Level = Level.ERROR) -> Iterator[None]:
        """Turns a `Problem` into a finding. The arguments stand in for what it does not say itself."""
        try:
            yield
        except Problem as problem:
            origin = problem.origin or self._config.origin(problem.setting or setting)
            self.plan.findings.append(Finding(level, origin, problem.problem, problem.fix or fix))

    def _inspect(self, *, will_fetch: bool = False) -> UserCode | None:
        """Looks at all that the settings name on this machine. Raises ConfigError if the handler is not Python."""
        settings, directory = self._settings, self._directory
        # Code that cannot be read here is taken for a handler.
        code, is_here = UserCode(settings.entry_point or "", handles=True, uses_service=True), False
        with self._recording("correct it", "entry_point", self._entry_point_level()):
            if not entry_point_is_url(settings):
                check_entry_point(settings, directory)
                is_here = True
        found = find_code(settings, directory) if is_here else code
        if settings.python_executable:
            from ..artifacts.environments.python import find_executable

            with self._recording("correct it, or remove it", "python_executable", self._missing):
                find_executable(settings.python_executable, directory)
        with self._recording("correct it, or remove it", "chat_template", self._missing_for_now):
            self._chat_template = read_chat_template(settings, directory)
        with self._recording("correct it, or remove it", "chat_template"):
            check_chat_template(self._chat_template)
        if settings.names_petals and settings.initial_peers:  # Without peers, there is a finding already.
            with self._recording("correct it", "engine"):
                petals.check_settings(settings, plan_mode(settings, found, {}))
        self._inspect_checkpoint(settings.names_petals or needs_checkpoint(settings, found), will_fetch)
        return found

    def _entry_point_level(self) -> Level:
        entry = self._settings.entry_point or ""
        if scheme_of(entry) or entry.endswith(".py"):
            return self._level_for(entry)
        # On Ray, a module may be installed on the workers' nodes alone.
        return Level.WARNING if self._server.settings.ray_address else self._missing_for_now

    def _level_for(self, value: str | None) -> Level:
        """A URL is wrong wherever the settings lie."""
        return Level.ERROR if scheme_of(value or "") else self._missing

    def _inspect_checkpoint(self, needed: bool, will_fetch: bool) -> None:
        seen, settings = Preview(None), self._settings
        if "model_id" not in self._config.refused:
            needs = petals.weights_of(range(0)) if settings.names_petals else None
            seen = preview(settings, self._directory, needs, for_handler=not needed)
        if seen.kind is LocationKind.HUB:
            if self._server.settings.offline and not seen.path:
                seen = seen._replace(problem=offline_error(seen.where))
            elif will_fetch:  # The cached copy may be old or partial, so the fetch has the last word.
                seen = seen._replace(problem=None)
        self.plan.checkpoint = seen if needed or seen.problem else None
        if seen.problem:
            level = self._level_for(settings.model_id)
            with self._recording("correct option.model_id, or put the checkpoint there", "model_id", level):
                raise seen.problem

    def _decide(self, code: UserCode | None, files: Files | None = None) -> None:
        """The mode and the ranks, which depend on the checkpoint: the fetched one, or what is on disk of it."""
        plan, settings = self.plan, self._settings
        checkpoint = plan.checkpoint and (files or plan.checkpoint)
        config = checkpoint.config if checkpoint else None
        try:
            if not self._check_architecture(code, config, checkpoint.path if checkpoint else None):
                return
            handling = plan_mode(settings, code, config or {}, checkpoint.path if checkpoint else None)
            plan.parallelism = [
                plan_parallelism(settings, group.device, config or ASSUMED_CONFIG, self._machine.cores, handling)
                for group in plan.groups
            ]
        except (TypeError, ValueError, AttributeError, LookupError) as failure:
            if not (config and plan.checkpoint):
                raise
            problem = f"a field of {CONFIG} has the wrong type: {failure}"
            plan.findings.append(error(plan.checkpoint.where, problem, "save the checkpoint again with transformers"))
            return
        plan.handling = handling
        if plan.checkpoint and not plan.checkpoint.problem:
            self._check_files(files or plan.checkpoint.files, config, handling)
        if handling.mode is Mode.ROLLING and not has_error(plan.findings):
            on_disk = files or (plan.checkpoint and (plan.checkpoint.files or plan.checkpoint.cached))
            plan.parsers = plan_parsers(settings, self._chat_template, on_disk)
        named = (files.adapter or files.path) if files else plan.checkpoint and plan.checkpoint.path
        named = named and named_directory(named, settings)
        plan.findings += diagnose(self._config, handling, self._directory, named if plan.checkpoint else None)
        for group, parallel in zip(plan.groups, plan.parallelism, strict=True):
            plan.findings += diagnose_precision(self._config, handling, plan.memory, group.device, parallel)
            if parallel.warning:
                origin = self._config.origin(
                    "tensor_parallel_degree", "pipeline_parallel_degree", "engine", "entry_point"
                )
                fix = "remove it" if group.device.gpus else f"remove it, or {OTHER_MACHINE}"
                plan.findings.append(warning(origin, parallel.warning, fix))
        if preparation.uses_draft_model(settings, handling):
            with self._recording("name another, or remove it", "speculative_draft_model", self._missing):
                draft = preparation.check_draft_model(settings, self._directory)
                plan.memory = plan.memory and replace(plan.memory, draft=draft)

    def _check_memory(self) -> None:
        """A warning, since the model may be meant for another machine, or for a time when more is free."""
        plan, free = self.plan, self._machine.free_bytes
        if plan.memory is None or free is None or self._server.settings.ray_address:
            return
        if limit := self._server.settings.memory_budget_mb:
            free = min(free, limit * MB)
        for group, parallel in zip(plan.groups, plan.parallelism, strict=True):
            try:
                if not group.device.gpus:
                    require_memory(plan.memory, self._settings, group.device, parallel, free, max(1, group.min_workers))
            except OutOfMemory as refusal:
                problem = f"on this machine now, its load would be refused: {refusal.problem}"
                plan.findings.append(Finding(Level.WARNING, self._config.origin("model_id"), problem, refusal.fix))

    def _check_files(self, files: Files | None, config: Config | None, handling: HandlerPlan) -> None:
        """And estimates their memory."""
        plan, weights = self.plan, None
        if config is None:
            plan.findings += guess_from_name(self._settings, handling, self._directory, self._config.origin("model_id"))
            return
        if has_error(plan.findings):  # Secure mode may have refused them.
            return
        if files:
            with self._recording(COPY_ALL, "model_id", self._missing):
                weights = check_files(files, self._settings, handling)
            plan.findings += file_warnings(files)
        elif plan.checkpoint and plan.checkpoint.cached:
            with suppress(ValueError, OSError):  # A fetch may mend it.
                weights = describe_weights(plan.checkpoint.cached)
        if self._settings.names_petals:
            plan.memory = petals.client_memory(config)
        elif weights:
            plan.memory = estimate_memory(weights, config, plain=handling.mode is Mode.PLAIN)

    def _check_architecture(self, code: UserCode | None, config: Config | None, path: Path | None = None) -> bool:
        """Whether the back end or the task takes a checkpoint with this config.json."""
        settings = self._settings
        handling = plan_mode(settings, code, config or {}, path)
        builtin_task = settings.task and handling.task and not (settings.backend_class or settings.names_petals)
        if builtin_task and (reason := task_unsupported_reason(handling.task, {})):
            guess = closest(settings.task or "", TASKS)
            fix = f"did you mean {guess}?" if guess else "name one of them, or write a model.py that does the task"
            finding = error(self._config.origin("task"), reason, fix)
            self.plan.findings.append(finding if guess else replace(finding, level=self._missing))
            return False
        if config is None:
            return True
        if settings.names_petals:
            reason = petals_unsupported_reason(config, settings.trust_remote_code)
        elif handling.mode is Mode.ROLLING:
            reason = unsupported_reason(config)
        else:
            reason = task_unsupported_reason(handling.task, config)
        if reason:
            fix = "name another checkpoint, or load it in a model.py"
            self.plan.findings.append(error(self._config.origin("model_id"), reason, fix))
            return False
        errors = len(self.plan.findings)
        if not (self.plan.checkpoint and self.plan.checkpoint.problem):  # That says what is wrong already.
            with self._recording("name another checkpoint", "model_id"):
                check_config(config, settings, handling, self._directory)
        return len(self.plan.findings) == errors
