"""Dense tensors, mapped from their files."""

import json
import sys

import psutil
import pytest
import safetensors.torch
import torch

from rollserve_engine.metadata.files import DamagedFile
from rollserve_engine.weights.dense import all_lazy, read_tensors

SAVERS = {
    "model.safetensors": safetensors.torch.save_file,
    "pytorch_model.bin": torch.save,
    "old.bin": lambda tensors, file: torch.save(tensors, file, _use_new_zipfile_serialization=False),
}


@pytest.mark.parametrize("name", SAVERS)
def test_tensors_can_be_read_again_and_again(tmp_path, name):
    """Only pages that a file backs may be dropped: any others would come back as zeros."""
    tensors = {"matrix": torch.randn(64, 300).bfloat16(), "stack": torch.randn(3, 16, 300), "ids": torch.arange(3)}
    tensors |= {"scalar": torch.tensor(2.0), "empty": torch.ones(0, 4)}
    SAVERS[name](tensors, tmp_path / name)
    lazy = all_lazy(read_tensors([tmp_path / name]) | {"computed": tensors["stack"].clone()})
    for key, expected in [*tensors.items(), ("computed", tensors["stack"])] * 2:
        assert torch.equal(lazy[key].double(), expected.double())


@pytest.mark.skipif(sys.platform != "linux", reason="only Linux drops the pages")
def test_reading_a_mapped_matrix_leaves_little_of_it_resident(tmp_path):
    file = tmp_path / "model.safetensors"
    safetensors.torch.save_file({"matrix": torch.ones(8192, 1024)}, file)
    matrix = all_lazy(read_tensors([file]))["matrix"]
    assert matrix.sum() == matrix.numel()
    (mapping,) = (entry for entry in psutil.Process().memory_maps() if entry.path == str(file))
    assert mapping.rss < file.stat().st_size / 2


@pytest.mark.parametrize(("entry", "cause"), [({"shape": [3, 3]}, "shape of w"), ({"dtype": "F6"}, "w as F6")])
def test_a_wrong_header_is_refused(tmp_path, entry, cause):
    header = json.dumps({"w": {"dtype": "F32", "shape": [2, 2], "data_offsets": [0, 16]} | entry}).encode()
    (file := tmp_path / "model.safetensors").write_bytes(len(header).to_bytes(8, "little") + header + bytes(16))
    with pytest.raises(DamagedFile, match=cause):
        read_tensors([file])
