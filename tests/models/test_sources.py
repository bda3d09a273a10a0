import pytest

from rollserve.config.entries import ConfigError
from rollserve.models.sources import parse_entry, scan_store, startup_sources


def touch(root, *names):
    for name in names:
        (root / name).parent.mkdir(parents=True, exist_ok=True)
        (root / name).touch()


def test_a_store_is_not_fooled_by_stray_files(tmp_path):
    touch(
        tmp_path,
        "README.md",
        ".DS_Store",
        ".git/config.json",
        "my-llm/serving.properties",
        "outer/in ner/config.json",
        "notes/a.txt",
        "old.zip",
    )
    sources, warnings = scan_store(tmp_path)
    assert [source.name for source in sources] == ["my_llm", "in_ner"]
    assert ["notes is skipped" in warnings[0], "archives" in warnings[1]] == [True, True]


def test_a_store_may_be_the_model_itself(tmp_path):
    touch(tmp_path, "model/serving.properties", "model/onnx/config.json")
    assert [source.name for source in scan_store(tmp_path / "model")[0]] == ["model"]


def test_entries(tmp_path):
    touch(tmp_path, "a b/config.json")
    assert parse_entry("org/a-1.5", tmp_path).name == "org_a_1_5"
    assert parse_entry(f"file://{tmp_path}/a%20b", tmp_path).directory == tmp_path / "a b"
    source = parse_entry("[my-name:v2:MPI:0;1]=a b", tmp_path)
    assert (source.name, source.version, [entry.value for entry in source.overrides]) == (
        "my-name",
        "v2",
        ["MPI", "0;1"],
    )
    assert parse_entry("test::Python=a b", tmp_path).version is None
    assert [source.name for source in startup_sources(tmp_path, ["ALL"], tmp_path, "org/x")] == ["a_b", "org_x"]
    assert startup_sources(tmp_path, ["NONE"], tmp_path, "org/x") == []


@pytest.mark.parametrize(
    ("entry", "error"), [("./missing", "no directory"), ("s3://b/k", "s3: URLs"), ("m.tar.gz", "archives")]
)
def test_what_cannot_be_loaded_is_said(tmp_path, entry, error):
    with pytest.raises(ConfigError, match=error):
        parse_entry(entry, tmp_path)
