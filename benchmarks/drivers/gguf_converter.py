"""Run llama.cpp's converter, mended for the two things that stop it on GPT-2 and pythia.

Arguments: llama.cpp's source folder, then the converter's own.
"""

import importlib
import json
import sys
from pathlib import Path
from typing import Any

CAUSAL_MASKS = (".attn.bias", ".attn.masked_bias")


def main() -> None:
    sys.path.insert(0, sys.argv.pop(1))
    converter = importlib.import_module("convert_hf_to_gguf")
    model = converter.ModelBase
    load_config, get_tensors = model.load_hparams, model.get_tensors

    def with_the_files_own_keys(folder: Path, *rest: Any, **options: Any) -> Any:
        """transformers renames `rotary_pct`, which the converter still looks for."""
        return json.loads((folder / "config.json").read_text()) | load_config(folder, *rest, **options)

    model.load_hparams = staticmethod(with_the_files_own_keys)
    model.get_tensors = lambda self: (pair for pair in get_tensors(self) if not pair[0].endswith(CAUSAL_MASKS))
    converter.main()


if __name__ == "__main__":
    main()
