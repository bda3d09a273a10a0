"""Round a checkpoint to the nearest 4-bit codes with auto-round, which needs no calibration data for that.

Arguments: its folder, the folder to write, and AWQ or GPTQ.
"""

import sys
import tempfile
from pathlib import Path

from auto_round import AutoRound  # type: ignore[import-not-found, unused-ignore]

# As published checkpoints are: groups of 128, with zero points in AWQ and symmetric in GPTQ.
FORMATS = {"AWQ": ("auto_awq", False), "GPTQ": ("auto_gptq", True)}


def write(source: str, target: str, kind: str) -> None:
    name, symmetric = FORMATS[kind]
    plain_rounding = {"iters": 0, "disable_opt_rtn": True, "disable_model_free": True}
    tool = AutoRound(source, scheme="W4A16", group_size=128, sym=symmetric, device_map="cpu", **plain_rounding)
    with tempfile.TemporaryDirectory(dir=target) as scratch:
        _, written = tool.quantize_and_save(scratch, format=name)  # It chooses a sub-folder.
        for file in Path(written).iterdir():
            file.rename(Path(target, file.name))


if __name__ == "__main__":
    write(*sys.argv[1:])
