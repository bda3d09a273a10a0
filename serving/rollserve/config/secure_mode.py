"""SageMaker's secure mode, as its variables describe it. planning/secure_mode.py applies it to a model."""

import os
import re
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from enum import StrEnum
from pathlib import Path

from .findings import Finding, error, note, warning
from .resolve import Resolved
from .settings.server import ServerSettings
from .settings.value_types import TRUTH, closest

MODE_VARIABLE = "SAGEMAKER_SECURE_MODE"
CONTROLS_VARIABLE = "SAGEMAKER_SECURITY_CONTROLS"
CHANNELS_VARIABLE = "SAGEMAKER_UNTRUSTED_CHANNELS"
VARIABLES = (MODE_VARIABLE, CONTROLS_VARIABLE, CHANNELS_VARIABLE)


class Control(StrEnum):
    SCRIPTS = "DISALLOW_CUSTOM_INFERENCE_SCRIPTS"
    REQUIREMENTS = "DISALLOW_REQUIREMENTS_TXT"
    REMOTE_CODE = "DISALLOW_TRUST_REMOTE_CODE"
    PICKLES = "DISALLOW_PICKLE_FILES"
    CHAT_TEMPLATE = "DISALLOW_CHAT_TEMPLATE"

    def refusal(self, origin: object, what: str, fix: str = "remove it") -> Finding:
        return error(str(origin), f"secure mode refuses {what} ({self})", fix)


@dataclass(frozen=True)
class SecureMode:
    controls: frozenset[Control]
    channels: tuple[Path, ...] = ()  # the untrusted ones


def read_secure_mode(
    environ: Mapping[str, str], server: Resolved[ServerSettings], home: Path
) -> tuple[SecureMode | None, list[Finding]]:
    """Whatever cannot be understood is an error, since passing over it would leave a safeguard off."""
    switch, origin = environ.get(MODE_VARIABLE, "").strip(), f"${MODE_VARIABLE}"
    if switch and switch.lower() not in TRUTH:
        return None, [error(origin, f"it must be true or false, not {switch!r}", "correct it")]
    if not TRUTH.get(switch.lower()):
        say, problem = warning if switch else error, "this variable has no effect, since secure mode is off"
        idle = [name for name in (CONTROLS_VARIABLE, CHANNELS_VARIABLE) if environ.get(name)]
        return None, [say(f"${name}", problem, f"set {MODE_VARIABLE}=true, or remove it") for name in idle]
    names = re.findall(r"[^,\s]+", environ.get(CONTROLS_VARIABLE, "").upper())
    channels = filter(None, map(str.strip, environ.get(CHANNELS_VARIABLE, "").split(",")))
    mode = SecureMode(
        frozenset(control for control in Control if control in names), tuple(map(Path.absolute, map(Path, channels)))
    )
    return mode, [*_check_variables(mode, names), *_check_server(mode, environ, server, home)]


def _check_variables(mode: SecureMode, names: list[str]) -> Iterator[Finding]:
    known = f"name some of {', '.join(Control)}"
    if not names:
        yield error(f"${MODE_VARIABLE}", f"secure mode needs its list of controls, {CONTROLS_VARIABLE}", known)
    for name in sorted({*names} - mode.controls):
        fix = f"did you mean {guess}?" if (guess := closest(name, Control)) else known
        yield error(f"${CONTROLS_VARIABLE}", f"{name!r} is not a control that rollserve can enforce", fix)
    for channel in mode.channels:
        if not os.path.isdir(channel):
            yield error(f"${CHANNELS_VARIABLE}", f"{channel} is not a directory", "correct the path")
    if not mode.channels and (scans := sorted(mode.controls & {Control.PICKLES, Control.CHAT_TEMPLATE})):
        problem = f"no channel is untrusted, so local checkpoints are exempt from {' and '.join(scans)}"
        yield warning(f"${CONTROLS_VARIABLE}", problem, f"name their directories in {CHANNELS_VARIABLE}")
    if mode.controls:
        yield note(f"${MODE_VARIABLE}", f"secure mode is on, with {', '.join(sorted(mode.controls))}")


def _check_server(
    mode: SecureMode, environ: Mapping[str, str], server: Resolved[ServerSettings], home: Path
) -> Iterator[Finding]:
    # A built-in handler would take ARGS_TRUST_REMOTE_CODE for the setting, past all checks.
    for name in sorted(name for name in environ if name.startswith("ARGS_") and environ[name]):
        yield error(f"${name}", "secure mode allows no ARGS_ variable", "remove it")
    if Control.SCRIPTS not in mode.controls:
        return
    settings = server.settings
    if settings.allow_request_handler_override:
        yield Control.SCRIPTS.refusal(server.origin("allow_request_handler_override"), "the `handler` header")
    file = home / (settings.logging_config or "conf/logging.yaml")
    places = (*mode.channels, home / settings.model_store)
    if os.path.isfile(file) and any(file.resolve().is_relative_to(place.resolve()) for place in places):
        yield Control.SCRIPTS.refusal(file, "a logging configuration among the models' files, since it can call code")
