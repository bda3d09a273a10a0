"""A GGUF model from each place that one can be in, but the hub. Only the last test starts a worker."""

import contextvars

import pytest
from click.testing import CliRunner

from rollserve.artifacts.gguf_choice import choose
from rollserve.cli import rollserve
from rollserve.config.properties import ConfigError
from rollserve.config.server import load_server_config
from rollserve.errors import LoadFailed
from rollserve.models.store import locate, scan_store, startup_sources
from rollserve.planning.placement import Machine, ParallelConfig
from rollserve.planning.planner import Planner
from rollserve.planning.preparation import fetch_directory
from rollserve.replicas.ray.assignment import Assignment
from tests.support import gguf_files
from tests.support.checkpoints import byte_level_tokenizer
from tests.support.origins import CHECKPOINT, gguf_parts, tar_of, write_files
from tests.support.server import wait_until

ONE, SPLIT = gguf_parts("m-Q4_0.gguf"), gguf_parts("big.gguf", parts=3)
FIRST, SECOND, THIRD = SPLIT
REPOSITORY = """
    m-Q4_K_M.gguf m-Q4_K_S.gguf m.q4_0.GGUF m-Q4_0_4_4.gguf m-Q2_K.gguf m-Q2_K_L.gguf m-UD-Q4_K_XL.gguf m_f16.gguf
    BF16/m-00001-of-00002.gguf BF16/m-00002-of-00002.gguf m-IQ4_XS-imat.gguf small-Q8_0.gguf large-Q8_0.gguf
    mmproj-f16.gguf m-mmproj-Q4_K_M.gguf ._m-Q4_K_M.gguf imatrix.gguf README.md
"""


def quiet(progress):
    pass


def prepare(url, base, **environ):
    source, server = locate(str(url), base), load_server_config(None, [], environ)
    context = contextvars.copy_context()  # It keeps where the downloads go.
    planner = Planner(source, context.run(fetch_directory, source, server, quiet), server, Machine(2, 0))
    return context.run(planner.prepare, quiet)


def naming(directory, model_id, more=""):
    return write_files(directory, {"serving.properties": f"option.model_id={model_id}\n{more}"})


@pytest.mark.parametrize(
    ("tag", "name"),
    [
        *((tag, "m-Q4_K_M.gguf") for tag in (None, "latest", "q4_k_m", "m-Q4_K_M.gguf")),
        *((tag, "m-UD-Q4_K_XL.gguf") for tag in ("Q4_K_XL", "UD-Q4_K_XL")),
        *((tag, "BF16/m-00001-of-00002.gguf") for tag in ("bf16", "BF16/m-00002-of-00002.gguf")),
        *{"Q4_0": "m.q4_0.GGUF", "Q2_K": "m-Q2_K.gguf", "F16": "m_f16.gguf", "IQ4_XS": "m-IQ4_XS-imat.gguf"}.items(),
        ("small", "small-Q8_0.gguf"),
    ],
)
def test_a_tag_means_one_file(tag, name):
    assert choose("o/r", REPOSITORY.split(), tag) == name


@pytest.mark.parametrize(
    ("tag", "said"),
    [
        ("Q8_0", "has 2 GGUF files for the tag Q8_0; .* one of large-Q8_0.gguf, small-Q8_0.gguf$"),
        *((tag, "has no GGUF files .* one of BF16, large-Q8_0.gguf, IQ4_XS, Q2_K, ") for tag in ("Q4_K", "mmproj")),
    ],
)
def test_a_tag_that_does_not_is_given_the_choices(tag, said):
    with pytest.raises(LoadFailed, match=said):
        choose("o/r", REPOSITORY.split(), tag)


@pytest.mark.parametrize(
    ("text", "said"),
    [
        ("m.gguf", "there is no file 'm.gguf'"),
        ("models/m.gguf", "there is no file 'models/m.gguf'"),
        ("hf.co/org/repo:Q4_K_M", "write org/repo:Q4_K_M$"),
        ("org/repo/m-Q4_0.gguf", "write org/repo:m-Q4_0.gguf$"),
        ("llama3:8b", "it is not a hub id$"),
    ],
)
def test_what_names_no_file(tmp_path, text, said):
    with pytest.raises(ConfigError, match=said):
        locate(text, tmp_path)


def test_a_file_is_served_without_what_lies_beside_it(tmp_path):
    write_files(tmp_path / "é 1", ONE | SPLIT | {"serving.properties": "engine=Rust", "model.py": "def handle(): 0"})
    write_files(tmp_path / "é 1", {"sha256-4d": ONE["m-Q4_0.gguf"]})
    for given, name in {"m-Q4_0.gguf": "m_Q4_0", SECOND: "big", "sha256-4d": "sha256_4d"}.items():
        file = given.replace(SECOND, FIRST)
        spec = prepare(f"é 1/{given}", tmp_path)
        assert (spec.name, spec.path, spec.plan.code) == (name, tmp_path / "é 1" / file, None)
        assert spec.named_directory is None
    (tmp_path / "é 1" / FIRST).unlink()
    with pytest.raises(LoadFailed, match=f"{FIRST} is missing"):
        prepare(f"é 1/{THIRD}", tmp_path)


def test_a_directory_stands_for_its_checkpoint_or_else_its_one_gguf_model(tmp_path):
    write_files(tmp_path, SPLIT | {"mmproj-f16.gguf": "", "config.json": CHECKPOINT["config.json"]})
    assert prepare(tmp_path, tmp_path).path == tmp_path / FIRST
    with pytest.raises(LoadFailed, match=f"has 2 GGUF models: {FIRST}, m-Q4_0.gguf; name one"):
        prepare(write_files(tmp_path, ONE), tmp_path)
    assert prepare(write_files(tmp_path, CHECKPOINT), tmp_path).path == tmp_path
    spec = prepare(naming(tmp_path, THIRD, "option.speculative_draft_model=m-Q4_0.gguf"), tmp_path)
    assert (spec.path, spec.draft) == (tmp_path / FIRST, tmp_path / "m-Q4_0.gguf")
    assert spec.memory.draft == spec.memory.weights


def test_a_handler_still_finds_its_own_gguf_file(tmp_path):
    write_files(naming(tmp_path, "m.gguf"), {"m.gguf": "any", "model.py": "def handle(inputs): pass"})
    spec = prepare(tmp_path, tmp_path)
    assert (spec.path, spec.settings.given["model_id"]) == (tmp_path, "m.gguf")


def test_the_models_of_a_store(tmp_path):
    def inside(folder, files):
        return {f"{folder}/{name}": content for name, content in files.items()}

    files = ONE | SPLIT | inside("one", SPLIT) | inside("two", ONE | SPLIT) | {"one.gguf": "", "mmproj-f16.gguf": ""}
    sources, warnings = scan_store(write_files(tmp_path, files))
    assert {source.name: source.path.name for source in sources} == {"one": "one", "big": FIRST, "m_Q4_0": min(ONE)}
    assert [warning.problem.partition(" is skipped: ")[2] for warning in warnings] == [
        f"no option.model_id chooses among {FIRST}, m-Q4_0.gguf",
        f"{tmp_path / 'one'} has the same name",
    ]


def test_sagemakers_model_directory_is_one_model_however_it_is_named(tmp_path, monkeypatch):
    monkeypatch.setenv("HF_MODEL_ID", str(write_files(tmp_path, ONE)))
    sources, findings = startup_sources(load_server_config(None, [], {"SERVING_MODEL_STORE": str(tmp_path)}))
    assert ([source.name for source in sources], findings) == (["m_Q4_0"], [])


@pytest.mark.parametrize("files", [ONE, SPLIT], ids=["whole", "split"])
@pytest.mark.parametrize("origin", ["web", "s3", "archive"])
def test_a_file_is_fetched_once_and_again_by_each_ray_node(request, site, tmp_path, origin, files):
    if origin == "s3":
        url = request.getfixturevalue("bucket").put("x/", files | {"other.gguf": ""}) + max(files)
    elif origin == "web":
        url = [site.put(f"/a b/{name}", content) for name, content in files.items()][-1] + "?download=true"
    else:
        url = site.put("/model.tar.gz", tar_of(files))
    spec = prepare(naming(tmp_path / "m", url), tmp_path)
    assert {file.name: file.read_bytes() for file in spec.folder.iterdir()} == files
    assert spec.path.name == min(files)
    assert prepare(url, tmp_path).path == spec.path
    assert Assignment(spec, 0, ParallelConfig(), 0, "127.0.0.1", 1, 1, 0).localize(quiet).path == spec.path


def test_a_missing_remote_part_is_named(site, bucket, tmp_path):
    for url in (site.put(f"/{FIRST}", SPLIT[FIRST]), bucket.put("", {FIRST: SPLIT[FIRST]}) + FIRST):
        with pytest.raises(LoadFailed, match=SECOND):
            prepare(url, tmp_path)


@pytest.mark.parametrize("place", ["trusted", "channel", "web", "draft"])
def test_secure_mode_sees_the_template_inside_an_untrusted_file(site, tmp_path, place):
    environ = {"SAGEMAKER_SECURE_MODE": "true", "SAGEMAKER_SECURITY_CONTROLS": "DISALLOW_CHAT_TEMPLATE"}
    environ["SAGEMAKER_UNTRUSTED_CHANNELS"] = str(write_files(tmp_path / "channel", ONE))
    for folder in ("trusted", "channel"):
        write_files(tmp_path / folder, files := gguf_parts("t.gguf", template="{{ 7 }}"))
    model_id = site.put("/t.gguf", files["t.gguf"]) if place == "web" else f"../{place}/t.gguf"
    naming(tmp_path / "m", model_id)
    if place == "draft":
        naming(tmp_path / "m", "../trusted/t.gguf", "option.speculative_draft_model=../channel/t.gguf")
    if place == "trusted":
        assert prepare("m", tmp_path, **environ).path.name == "t.gguf"
        assert prepare("channel/m-Q4_0.gguf", tmp_path, **environ).name == "m_Q4_0"
    else:
        with pytest.raises(LoadFailed, match=r"t\.gguf: secure mode refuses the chat template inside this file"):
            prepare("m", tmp_path, **environ)


def test_a_server_watches_files_and_registers_only_allowed_ones(start, tmp_path):
    def names():
        return [model["modelName"] for model in server.client.get("/models").json()["models"]]

    store = write_files(tmp_path / "models", {FIRST: SPLIT[FIRST]})
    write_files(tmp_path / "outside", ONE)
    (store / ".link.gguf").symlink_to(tmp_path / "outside/m-Q4_0.gguf")
    server = start("--watch", settings={"load_models": "NONE"}, variables={"SERVING_MIN_WORKERS": "0"}).ready()
    for url in ("outside/m-Q4_0.gguf", "models/.link.gguf"):
        assert server.client.post("/models", params={"url": url}).status_code == 403
    write_files(store, {SECOND: SPLIT[SECOND], THIRD: SPLIT[THIRD]})
    wait_until(lambda: names() == ["big"])
    assert server.client.post("/models", params={"url": f"models/{THIRD}", "model_name": "x"}).status_code == 200
    assert names() == ["big", "x"]


SERVICE = """
from djl_python.huggingface import HuggingFaceService

service = HuggingFaceService()

def handle(inputs):
    if not service.initialized:
        service.initialize(inputs.get_properties())
    return None if inputs.is_empty() else service.inference(inputs)
"""


@pytest.mark.parametrize("given", ["m/tiny.gguf", pytest.param("m", marks=pytest.mark.slow)])
def test_serve_and_then_chat(start, tmp_path, given):
    """As a directory, it is served through its handler."""
    model, tokenizer = gguf_files.tiny_model("llama"), byte_level_tokenizer()
    write_files(tmp_path / "m", {"model.py": SERVICE, "serving.properties": "option.rolling_batch=auto"})
    gguf_files.write(tmp_path / "m/tiny.gguf", *gguf_files.convert(model))
    chat = [{"role": "user", "content": "the dog"}]
    prompt = tokenizer.apply_chat_template(
        chat, chat_template=gguf_files.CHAT_TEMPLATE, add_generation_prompt=True, return_tensors="pt"
    )
    expected = tokenizer.decode(model.generate(**prompt, max_new_tokens=4)[0, -4:])
    command = ["chat", start("-m", given).ready().url, "--temperature=0", "--max-tokens=4"]
    assert CliRunner().invoke(rollserve, command, "the dog").stdout == f"{expected}\n"
