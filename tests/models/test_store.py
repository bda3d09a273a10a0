import pytest

from rollserve.config.properties import ConfigError
from rollserve.config.server import load_server_config
from rollserve.models.store import parse_entry, scan_store, startup_sources


@pytest.fixture
def at_startup(tmp_path, monkeypatch):
    def names(store, entry, hub_model):
        monkeypatch.setenv("HF_MODEL_ID", hub_model)
        variables = {"MODEL_SERVER_HOME": str(tmp_path), "SERVING_MODEL_STORE": str(store)}
        return [source.name for source in startup_sources(load_server_config(None, [], variables), [entry])[0]]

    return names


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
        "my-llm.tar.gz",
        "Old one.ZIP",
        "wrapped/any.zip",
        "wrapped/README.md",
        "lost+found/x",
        "__MACOSX/x/config.json",
        "._old.zip",
        "half.zip.part",
        "lora/adapter_config.json",
    )
    sources, warnings = scan_store(tmp_path)
    assert [source.name for source in sources] == ["Old_one", "lora", "my_llm", "in_ner", "wrapped"]
    assert [source.path for source in sources if source.packed] == [
        tmp_path / "Old one.ZIP",
        tmp_path / "wrapped/any.zip",
    ]
    assert [warning.problem.removeprefix(f"{tmp_path}/") for warning in warnings] == [
        "notes is skipped: it has no serving.properties and no config.json",
        f"my-llm.tar.gz is skipped: {tmp_path}/my-llm has the same name",
    ]


def test_a_store_may_be_the_model_itself(tmp_path):
    touch(tmp_path, "model/serving.properties", "model/onnx/config.json")
    assert [source.name for source in scan_store(tmp_path / "model")[0]] == ["model"]


def test_entries(tmp_path, at_startup):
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
    assert at_startup(tmp_path, "ALL", "org/x") == ["a_b", "org_x"]
    assert at_startup(tmp_path, "NONE", "org/x") == []


@pytest.mark.parametrize(
    ("entry", "name", "shown"),
    [
        ("s3://bucket/llama-2/7B/", "7B", "s3://bucket/llama-2/7B/"),
        ("S3://bucket/out/my-llm.tar.gz", "my_llm", "s3://bucket/out/my-llm.tar.gz"),
        ("https://me:secret@host/a%20b.tgz?sig=secret", "a_b", "https://***@host/a%20b.tgz?***"),
        ("m:v1=http://host/get?file=secret", "m", "http://host/get?***"),
    ],
)
def test_a_remote_entry_is_named_without_being_fetched(tmp_path, entry, name, shown):
    source = parse_entry(entry, tmp_path)
    assert (source.name, source.url, source.directory) == (name, shown, None)
    assert "secret" not in repr(source)


def test_hf_model_id_may_be_any_source_and_is_not_served_twice(tmp_path, at_startup):
    touch(tmp_path, "model/config.json")
    store = tmp_path / "model"
    assert at_startup(store, "ALL", str(store)) == ["model"]
    assert at_startup(store, "ALL", "s3://bucket/x/") == ["model", "x"]


@pytest.mark.parametrize(
    ("entry", "error"),
    [
        ("./missing", "no directory"),
        ("m.tar.gz", "there is no archive"),
        ("weights.bin", "is a file, and no archive"),
        ("djl://ai.djl.huggingface.pytorch/bert", "DJL's Java model zoo"),
        ("gs://bucket/key", "gs:// URLs are not supported"),
        ("s3://", "does not name a bucket"),
        ("s3://key:secret@bucket/x", "does not name a bucket"),
        ("https://me:secret/x@host/m.zip", "no usable host"),
        ("https://me:secret?x@host/m.zip", "no usable host"),
        ("https://[host/m.zip?secret", "no usable host"),
    ],
)
def test_what_cannot_be_loaded_is_said(tmp_path, entry, error):
    touch(tmp_path, "weights.bin")
    with pytest.raises(ConfigError, match=error) as raised:
        parse_entry(entry, tmp_path)
    assert "secret" not in str(raised.value)
