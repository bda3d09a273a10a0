"""`python -m ...export CHECKPOINT FOLDER TRUST DTYPE`, in the server's environment: what a client needs of it.

Petals' transformers 4.34 builds another tokenizer from the same files, or none, and knows few of today's models.
"""

import json
import sys
from pathlib import Path

from ...generation.backend import LoadError

TOKENIZER, SETTINGS = "tokenizer.json", "facts.json"


def export(checkpoint: str, folder: Path, trust_remote_code: bool, dtype: str = "auto") -> None:
    import transformers

    from ...runners.open_checkpoint import open_checkpoint
    from .model.forward import record_reference

    opened = open_checkpoint(checkpoint, trust_remote_code)
    tokenizer = opened.open_tokenizer()
    if not isinstance(tokenizer, transformers.PreTrainedTokenizerFast):
        raise LoadError(f"{type(tokenizer).__name__} has no tokenizer.json form, which Petals needs")
    tokenizer.backend_tokenizer.save(str(folder / TOKENIZER))
    try:
        generation = opened.generation_config()
    except LoadError:  # The planner has warned of it.
        generation = transformers.GenerationConfig.from_model_config(opened.config)
    settings = {
        "chat_template": tokenizer.chat_template,
        "encodes_special_tokens": tokenizer.backend_tokenizer.encode_special_tokens,
        "special_tokens": tokenizer.special_tokens_map,
        "special_ids": tokenizer.all_special_ids,
        "bos_token_id": tokenizer.bos_token_id,
        "eos_token_id": tokenizer.eos_token_id,
        "configured_eos": generation.eos_token_id,
    }
    (folder / SETTINGS).write_text(json.dumps(settings))
    if reference := record_reference(Path(checkpoint), dtype=dtype):
        reference.save(folder)


if __name__ == "__main__":
    try:
        export(sys.argv[1], Path(sys.argv[2]), sys.argv[3] == "True", sys.argv[4])
    except (OSError, ValueError, LoadError) as error:
        sys.exit(str(error))
