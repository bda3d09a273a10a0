"""A model's chat template, read without running it: whether it is Jinja, and which parsers it calls for."""

import re
from contextlib import suppress
from pathlib import Path
from typing import TYPE_CHECKING

from rollserve_engine.schemas.chat.parser_settings import ParserSettings, choose_parsers

from ..artifacts.checkpoint import read_config
from ..artifacts.fetch import Files
from ..config.settings.model import ModelSettings
from ..errors import LoadFailed
from ..text import decode_file
from ..urls import hide_credentials
from .checkpoint import TOKENIZER_CONFIG, tokenizer_directory

if TYPE_CHECKING:
    import jinja2.nodes


def read_chat_template(settings: ModelSettings, directory: Path | None) -> str | None:
    template = settings.chat_template
    if template is None or "{{" in template or "{%" in template:
        return template
    try:
        return decode_file(((directory or Path.cwd()) / template).read_bytes()).replace("\r\n", "\n")
    except (OSError, ValueError) as error:
        why = f"{hide_credentials(template)!r}: {getattr(error, 'strerror', error)}"
        raise LoadFailed(f"option.chat_template is no Jinja template, and no file that can be read: {why}") from None


def _parse(template: str) -> "jinja2.nodes.Template":
    import jinja2

    try:
        # `generation` is a tag that transformers adds.
        plain = re.sub(r"\{%-?\s*(end)?generation\s*-?%\}", "", template)
        return jinja2.Environment(extensions=["jinja2.ext.loopcontrols"]).parse(plain)
    except jinja2.TemplateSyntaxError as error:
        raise LoadFailed(f"option.chat_template, line {error.lineno}: {error.message}") from None


def check_chat_template(template: str | None) -> None:
    if template is not None:
        _parse(template)


def _saved_templates(files: Files) -> dict[str, str]:
    """By name, from the first place in which the worker's tokenizer would find any."""
    if files.gguf:
        return files.gguf.vocabulary.chat_templates
    directory = tokenizer_directory(files)
    paths = {"default": "chat_template.jinja", "tool_use": "additional_chat_templates/tool_use.jinja"}
    if found := {name: directory / path for name, path in paths.items() if (directory / path).is_file()}:
        return {name: decode_file(file.read_bytes()) for name, file in found.items()}
    for file in filter(Path.is_file, (directory / TOKENIZER_CONFIG, files.path / "chat_template.json")):
        if saved := read_config(file).get("chat_template"):
            named = {one["name"]: one["template"] for one in saved} if isinstance(saved, list) else saved
            return named if isinstance(named, dict) else {"default": saved}
    return {}


def has_chat_template(own_template: str | None, files: Files) -> bool:
    with suppress(LoadFailed, OSError, LookupError, TypeError, RecursionError):
        return bool(own_template or _saved_templates(files))
    return False


def plan_parsers(settings: ModelSettings, own_template: str | None, files: Files | None) -> ParserSettings:
    template, variables = "", set[str]()
    # A template that cannot be read fails each chat with its cause, and the model still serves plain text.
    with suppress(LoadFailed, OSError, LookupError, TypeError, RecursionError):
        saved = _saved_templates(files) if files and not own_template else {}
        if source := own_template or saved.get("tool_use") or saved.get("default"):
            from jinja2.nodes import Name

            template, variables = source, {node.name for node in _parse(source).find_all(Name)}
    given = ParserSettings(settings.tool_call_parser, settings.enable_auto_tool_choice, settings.reasoning_parser)
    return choose_parsers(given, settings.enable_reasoning, template, variables)
