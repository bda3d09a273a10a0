"""`python -m ...export CHECKPOINT FOLDER TRUST`, in the server's environment: writes the tokenizer out in full.

Petals' transformers 4.34 builds another tokenizer from the same files, or none. From this export it builds the same.
"""

import json
import sys
from pathlib import Path

TOKENIZER, SETTINGS = "tokenizer.json", "facts.json"


def export(checkpoint: str, folder: Path, trust_remote_code: bool) -> None:
    import transformers

    tokenizer = transformers.AutoTokenizer.from_pretrained(checkpoint, trust_remote_code=trust_remote_code)
    if len(tokenizer) <= len(tokenizer.added_tokens_decoder) + 1:
        raise ValueError(f"{checkpoint} has no tokenizer: add tokenizer.json or the vocabulary files")
    if not isinstance(tokenizer, transformers.PreTrainedTokenizerFast):
        raise ValueError(f"{type(tokenizer).__name__} has no tokenizer.json form, which Petals needs")
    tokenizer.backend_tokenizer.save(str(folder / TOKENIZER))
    template = tokenizer.chat_template
    settings = {
        "chat_template": template.get("default") if isinstance(template, dict) else template,
        "special_tokens": tokenizer.special_tokens_map,
        "special_ids": tokenizer.all_special_ids,
        "eos_token_id": tokenizer.eos_token_id,
    }
    (folder / SETTINGS).write_text(json.dumps(settings))


if __name__ == "__main__":
    try:
        export(sys.argv[1], Path(sys.argv[2]), sys.argv[3] == "True")
    except (OSError, ValueError) as error:
        sys.exit(str(error))
