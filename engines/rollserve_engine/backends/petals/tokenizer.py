"""The tokenizer that `export` wrote, with chat templates rendered as today's transformers renders them."""

import json
from pathlib import Path
from typing import Any

from ...generation.tokenizer import Tokenizer
from ...metadata.architectures import eos_ids
from ...runners.packed_cache.stored_tokenizer import StoredTokenizer
from .export import SETTINGS, TOKENIZER


def _for_users_code(stored: StoredTokenizer, file: Path) -> Any:
    """That may call any method of a transformers tokenizer."""
    from transformers import PreTrainedTokenizerFast

    class ExportedTokenizer(PreTrainedTokenizerFast):
        def apply_chat_template(  # type: ignore[override]
            self, conversation: list[Any], chat_template: str | None = None, tokenize: bool = True, **variables: Any
        ) -> str | list[int]:
            """That of transformers 4.34 drops the variables, and makes a template up where there is none."""
            if not (template := chat_template or self.chat_template):
                raise ValueError("this model has no chat template")
            own = None if template is stored.chat_template else template
            text = stored.apply_chat_template(conversation, chat_template=own, **variables)
            return list(self.encode(text, add_special_tokens=False)) if tokenize else text

    tokenizer = ExportedTokenizer(tokenizer_file=str(file), **stored.special_tokens_map)  # type: ignore[no-untyped-call]
    tokenizer.chat_template = stored.chat_template
    return tokenizer


def open_tokenizer(folder: Path, vocabulary_size: int, for_users_code: bool = False) -> tuple[Tokenizer, list[int]]:
    """The tokenizer, and the ids that end a text."""
    settings = json.loads((folder / SETTINGS).read_bytes())
    special = settings["special_ids"], settings["bos_token_id"], settings["special_tokens"]
    definition = (folder / TOKENIZER).read_text("utf-8")
    stored = StoredTokenizer(definition, settings["encodes_special_tokens"], *special, settings["chat_template"])
    tokenizer = Tokenizer(stored)
    if for_users_code:
        tokenizer.original = _for_users_code(stored, folder / TOKENIZER)
    return tokenizer, eos_ids(settings["configured_eos"], settings["eos_token_id"], vocabulary_size)
