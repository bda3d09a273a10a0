"""What `generation.tokenizer` needs of a transformers tokenizer, in a form that loads without transformers."""

import copy
import json
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass
from datetime import datetime
from functools import cached_property, lru_cache
from typing import Any, NoReturn

import jinja2
import tokenizers
from jinja2.ext import Extension
from jinja2.sandbox import ImmutableSandboxedEnvironment
from jinja2.utils import Namespace

END_MARK = "END_OF_THE_FINAL_MESSAGE "  # Its space shows whether the template trims the text.
REASONING_FIELDS = ("reasoning_content", "thinking", "reasoning")
SAMPLE_CHAT = [{"role": "user", "content": " naïve 你好\n"}, {"role": "assistant", "content": "Yes, "}]


class _GenerationTag(Extension):
    """It marks the assistant's text for training, and changes nothing."""

    tags = {"generation"}  # noqa: RUF012 - Jinja's own declaration

    def parse(self, parser: Any) -> Any:
        next(parser.stream)
        return jinja2.nodes.Scope(parser.parse_statements(("name:endgeneration",), drop_needle=True))


class _PublicNamespace(Namespace):
    """A template that could set Python's special attributes could leave its sandbox."""

    def __setitem__(self, name: str, value: Any) -> None:
        if name.startswith("_"):
            raise jinja2.exceptions.SecurityError(f"a template may not set {name!r}")
        super().__setitem__(name, value)


def _namespace(*initial: Any, **named: Any) -> Namespace:
    namespace = _PublicNamespace()
    for name, value in dict(*initial, **named).items():
        namespace[name] = value
    return namespace


def _dict(*initial: Any, **named: Any) -> dict[Any, Any]:
    """The class itself would give a template the methods that change a dict."""
    return dict(*initial, **named)


def _raise(message: str) -> NoReturn:
    raise jinja2.TemplateError(message)


def _to_json(value: Any, ensure_ascii: bool = False, indent: int | None = None, **options: Any) -> str:
    return json.dumps(value, ensure_ascii=ensure_ascii, indent=indent, **options)


@lru_cache
def _compiled(template: str) -> Callable[..., str]:
    """With the options and the functions that chat templates are written for."""
    extensions = (_GenerationTag, "jinja2.ext.loopcontrols")
    environment = ImmutableSandboxedEnvironment(trim_blocks=True, lstrip_blocks=True, extensions=extensions)
    environment.filters["tojson"] = _to_json
    environment.globals.update(namespace=_namespace, dict=_dict, raise_exception=_raise)
    environment.globals["strftime_now"] = lambda form: datetime.now().strftime(form)
    return environment.from_string(template).render


def _with_both_names(message: dict[str, Any]) -> dict[str, Any]:
    """Templates differ in what they call the reasoning."""
    message = {name: value for name, value in message.items() if value is not None}
    thought = next((message[name] for name in REASONING_FIELDS if name in message), None)
    return message if thought is None else {"thinking": thought} | message | {"reasoning_content": thought}


def _up_to_final_text(render: Callable[..., str], messages: list[Any], **variables: Any) -> str:
    last = copy.deepcopy(messages[-1])
    holder, field = last, "content"
    if isinstance(last["content"], list):
        holder, field = [part for part in last["content"] if "text" in part][-1], "text"
    text, holder[field] = holder[field], holder[field] + END_MARK
    before, mark, after = render(messages=[*messages[:-1], last], **variables).rpartition(END_MARK.strip())
    if not mark or text.strip() not in before:
        raise ValueError("continue_final_message is set, but the template does not show the final message as it is")
    return before if after.startswith(" ") else before.rstrip()


@dataclass
class StoredTokenizer:
    definition: str
    encodes_special_tokens: bool
    all_special_ids: list[int]
    bos_token_id: int | None
    special_tokens_map: dict[str, Any]
    chat_template: str | dict[str, str] | None

    @cached_property
    def backend_tokenizer(self) -> Any:
        tokenizer = tokenizers.Tokenizer.from_str(self.definition)
        tokenizer.encode_special_tokens, self.definition = self.encodes_special_tokens, ""
        return tokenizer

    @property
    def added_tokens_decoder(self) -> Any:
        return self.backend_tokenizer.get_added_tokens_decoder()

    def get_vocab(self) -> Any:
        return self.backend_tokenizer.get_vocab()

    def apply_chat_template(
        self,
        messages: list[Any],
        *,
        chat_template: str | None = None,
        tokenize: bool = False,
        continue_final_message: bool = False,
        **variables: Any,
    ) -> str:
        template = chat_template or self.chat_template
        if isinstance(template, dict):
            template = template["tool_use" if variables.get("tools") and "tool_use" in template else "default"]
        defaults = {"tools": None, "documents": None, "add_generation_prompt": False}
        render, variables = _compiled(template), self.special_tokens_map | defaults | variables
        messages = list(map(_with_both_names, messages))
        if continue_final_message:
            return _up_to_final_text(render, messages, **variables)
        return render(messages=messages, **variables)


def _sample(tokenizer: Any) -> object:
    rendered = None
    with suppress(Exception):  # There may be no template, and one may raise anything.
        rendered = tokenizer.apply_chat_template(SAMPLE_CHAT, tokenize=False)
    ids = tokenizer.backend_tokenizer.encode(rendered or SAMPLE_CHAT[0]["content"]).ids
    return rendered, ids, {id: (str(token), token.special) for id, token in tokenizer.added_tokens_decoder.items()}


def stored_form(tokenizer: Any) -> StoredTokenizer | None:
    """None for a tokenizer that needs code of its own."""
    if tokenizer.apply_chat_template.__module__ != "transformers.tokenization_utils_base":
        return None
    try:
        backend = tokenizer.backend_tokenizer
        special = list(tokenizer.all_special_ids), tokenizer.bos_token_id, dict(tokenizer.special_tokens_map)
        stored = StoredTokenizer(backend.to_str(), backend.encode_special_tokens, *special, tokenizer.chat_template)
    except Exception:  # It has no such form, or a part in Python. The tokenizers library has no narrower class.
        return None
    return stored if _sample(copy.copy(stored)) == _sample(tokenizer) else None
