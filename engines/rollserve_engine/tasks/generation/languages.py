"""The source and target of a translation, for a model of many languages such as NLLB, M2M-100 or mBART-50."""

from collections.abc import Mapping
from dataclasses import replace
from typing import Any

from ...generation.backend import LoadError
from ...metadata.tasks import LANGUAGE_PAIR
from ...schemas.fields import Fields, show
from ...schemas.request import InvalidRequest
from .options import GenerationOptions


class Languages:
    @staticmethod
    def known_to(tokenizer: Any) -> bool:
        return bool(getattr(tokenizer, "src_lang", None))

    def __init__(self, task: str, tokenizer: Any, defaults: Mapping[str, Any]) -> None:
        self._tokenizer = tokenizer
        self._ids: dict[str, int] = getattr(tokenizer, "lang_code_to_id", None) or tokenizer.get_added_vocab()
        self._codes: dict[str, str] = {code.lower(): code for code in self._ids}  # option.task is read in lower case
        self._has_default_target = defaults.get("forced_bos_token_id") is not None
        pair = LANGUAGE_PAIR.fullmatch(task)
        self._source: str = pair[1] if pair else tokenizer.src_lang
        self._target = pair[2] if pair else None
        if pair and (unknown := [code for code in pair.groups() if code.lower() not in self._codes]):
            raise LoadError(f"option.task names the language {unknown[0]!r}, which the tokenizer does not know")

    def choose(self, fields: Fields, options: GenerationOptions) -> GenerationOptions:
        """Also sets the tokenizer to the source language, until the next request."""
        self._tokenizer.src_lang = self._code("src_lang", fields.text("src_lang") or self._source)
        if target := fields.text("tgt_lang") or self._target:
            first_token = self._ids[self._code("tgt_lang", target)]
            return replace(options, passed=options.passed | {"forced_bos_token_id": first_token})
        if not (self._has_default_target or "forced_bos_token_id" in options.passed):
            raise InvalidRequest("this model knows many languages: name one as `tgt_lang`", "tgt_lang")
        return options

    def _code(self, name: str, value: str) -> str:
        if value.lower() not in self._codes:
            example = self._codes.get(self._source.lower(), self._source)
            raise InvalidRequest(f"`{name}` must be a language's code, such as {example}, not {show(value)}", name)
        return self._codes[value.lower()]
