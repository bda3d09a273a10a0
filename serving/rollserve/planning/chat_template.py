"""`option.chat_template`: a template or its file, checked before any request needs it."""

import re
from pathlib import Path

from ..config.settings.model import ModelSettings
from ..errors import LoadFailed
from ..text import decode_file


def read_chat_template(settings: ModelSettings, directory: Path | None) -> str | None:
    template = settings.chat_template
    if template is None:
        return None
    if "{{" not in template and "{%" not in template:
        file = (directory or Path.cwd()) / template
        try:
            template = decode_file(file.read_bytes()).replace("\r\n", "\n")
        except (OSError, ValueError) as error:
            raise LoadFailed(
                f"option.chat_template is no Jinja template, and no file that can be read: {error}"
            ) from None
    import jinja2

    try:
        # `generation` is a tag that transformers adds.
        plain = re.sub(r"\{%-?\s*(end)?generation\s*-?%\}", "", template)
        jinja2.Environment(extensions=["jinja2.ext.loopcontrols"]).parse(plain)
    except jinja2.TemplateSyntaxError as error:
        raise LoadFailed(f"option.chat_template, line {error.lineno}: {error.message}") from None
    return template
