"""The tokenizer that `export` wrote, with chat templates rendered as today's transformers renders them."""

import functools
import json
import re
from datetime import datetime
from pathlib import Path
from typing import Any, NoReturn

import jinja2
import jinja2.sandbox
from transformers import PreTrainedTokenizerFast

from ...generation.tokenizer import Tokenizer
from .export import SETTINGS, TOKENIZER

GENERATION_TAG = re.compile(r"(\{%-?\s*)(end)?generation(\s*-?%\})")  # marks text for training


def _refuse(message: str) -> NoReturn:
    raise jinja2.TemplateError(message)


@functools.cache
def _compile(template: str) -> jinja2.Template:
    jinja = jinja2.sandbox.ImmutableSandboxedEnvironment(
        trim_blocks=True, lstrip_blocks=True, extensions=["jinja2.ext.loopcontrols"]
    )
    jinja.filters["tojson"] = functools.partial(json.dumps, ensure_ascii=False)
    jinja.globals.update(raise_exception=_refuse, strftime_now=lambda form: datetime.now().strftime(form))
    return jinja.from_string(GENERATION_TAG.sub(r"\1\2with\3", template))


class ExportedTokenizer(PreTrainedTokenizerFast):
    def apply_chat_template(  # type: ignore[override]
        self,
        conversation: list[Any],
        chat_template: str | None = None,
        tokenize: bool = True,
        continue_final_message: bool = False,
        **variables: Any,
    ) -> str | list[int]:
        """That of transformers 4.34 drops the variables, and makes a template up where there is none."""
        if not (template := chat_template or self.chat_template):
            raise ValueError("this model has no chat template")
        given = {"add_generation_prompt": False, "tools": None, "documents": None, **self.special_tokens_map}
        text = _compile(template).render(given | variables, messages=conversation)
        if continue_final_message:
            last = conversation[-1]["content"]
            last = last if last in text else last.strip()  # The template may have trimmed it.
            text = text[: text.rindex(last) + len(last)]
        return list(self.encode(text, add_special_tokens=False)) if tokenize else text


def open_tokenizer(folder: Path) -> tuple[Tokenizer, int | None]:
    """The tokenizer, and its own end-of-text id."""
    settings = json.loads((folder / SETTINGS).read_bytes())
    tokenizer = ExportedTokenizer(tokenizer_file=str(folder / TOKENIZER), **settings["special_tokens"])  # type: ignore[no-untyped-call]
    tokenizer.chat_template = settings["chat_template"]
    wrapped = Tokenizer(tokenizer)
    wrapped.special_ids |= frozenset(settings["special_ids"])
    return wrapped, settings["eos_token_id"]
