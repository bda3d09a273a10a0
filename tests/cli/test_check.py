"""`rollserve check`, in process but for the tests of the real command."""

import json
import os
import re
import shutil
import subprocess
import sys

import pytest
from click.testing import CliRunner

from rollserve.cli import rollserve
from tests.support.origins import CHECKPOINT, gguf_parts, write_files, write_sparse_weights
from tests.support.server import OUTSIDE_SETTINGS, REPOSITORY, TIMEOUT, scripted_model

SIZES = {"num_attention_heads": 8, "hidden_size": 64, "num_hidden_layers": 2}
LLAMA = {"model_type": "llama", "architectures": ["LlamaForCausalLM"], **SIZES}
BERT = {"model_type": "bert", "architectures": ["BertForSequenceClassification"]}
HANDLER = "def handle(inputs):\n    return inputs.get_property('flavour')\n"


def model(directory, text=None, config=None, **files):
    directory.mkdir(parents=True, exist_ok=True)
    if text is not None:
        (directory / "serving.properties").write_text(text)
    if config:
        write_files(directory, CHECKPOINT | {"config.json": json.dumps(config)})
    for name, code in files.items():
        (directory / f"{name}.py").write_text(code)
    return directory


@pytest.fixture
def run(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    for name in [name for name in os.environ if name.startswith(OUTSIDE_SETTINGS)]:
        monkeypatch.delenv(name)

    def run(*arguments, gpus=0, **environ):
        command = ["check", f"--gpus={gpus}", *map(str, arguments)]
        return CliRunner().invoke(rollserve, command, env=environ, catch_exceptions=False, standalone_mode=False)

    return run


@pytest.fixture
def check(run):
    def check(*arguments, **options):
        result = run("--json", *arguments, **options)
        document = json.loads(result.stdout)
        assert result.return_value == (0 if document["ok"] else 1)
        assert all(finding["fix"] for finding in findings(document) if finding["level"] != "note")
        return document

    return check


def findings(document):
    return [finding for part in (document, *document["models"]) for finding in part["findings"]]


def said(document):
    return [f"{f['line']}: {f['level']}: {f['problem']}; {f['fix']}" for f in findings(document)]


def test_the_text(run, tmp_path):
    text = "engine=Python\nopiton.dtype=fp16\nmaxWorkers=2\noption.tensor_parallel_degree=2\n"
    model(tmp_path / "store/my llm", text, LLAMA)
    result = run("store", gpus=4, OPTION_MAX_NUM_SEQS="4")
    assert result.stdout.replace(str(tmp_path), "") == (
        "my_llm  file:/store/my llm/\n"
        "  back end:   deepspeed\n"
        "  mode:       rolling, text-generation\n"
        "  checkpoint: store/my llm (llama; float32)\n"
        "  workers:    1 to 2 (of 2 ranks) on each of gpu0+gpu1, gpu2+gpu3\n"
        "  memory:     1002 MB a worker on a GPU: 0 of weights, 2 of cache for 2048 tokens, 1000 to run\n"
        "  settings:\n"
        "    engine=Python                    store/my llm/serving.properties:1\n"
        "    option.max_rolling_batch_size=4  $OPTION_MAX_NUM_SEQS\n"
        "    maxWorkers=2                     store/my llm/serving.properties:3\n"
        "    option.tensor_parallel_degree=2  store/my llm/serving.properties:4\n"
        "  store/my llm/serving.properties:2: warning: 'opiton.dtype' is not a setting and has no effect\n"
        "    fix: did you mean option.dtype?\n"
        "\n"
        "1 model, 0 errors, 1 warning\n"
    )


def test_every_finding_is_shown_with_its_file_and_line(check, tmp_path):
    text = "option.rolling_batch=lmi - dist\nx=C:\\users\noption.model_id={{id}}\noption.pooled=mean\nload_on_devices=3"
    document = check(model(tmp_path / "m", text), gpus=1)
    assert not document["ok"]
    assert [(f["line"], f["level"]) for f in findings(document)] == [
        *[(line, "error") for line in (1, 2, 3, 5)],
        (4, "warning"),
    ]
    assert {finding["file"] for finding in findings(document)} == {str(tmp_path / "m/serving.properties")}


@pytest.mark.parametrize(
    ("text", "config", "code", "expected"),
    [
        ("", LLAMA, None, ("huggingface", "rolling", "text-generation")),
        ("batch_size=4", LLAMA, None, ("huggingface", "plain", "text-generation")),
        ("", BERT, None, ("huggingface", "plain", "text-classification")),
        ("engine=DeepSpeed", LLAMA, None, ("deepspeed", "rolling", "text-generation")),
        ("engine=DeepSpeed\noption.model_id=s3://bucket/key", None, None, ("deepspeed", "rolling", "text-generation")),
        (
            "engine=Petals\noption.initial_peers=public\noption.model_id=no/such",
            None,
            None,
            ("petals", "rolling", "text-generation"),
        ),
        ("option.flavour=mild", None, HANDLER, ("handler", "plain", None)),
        ("option.max_rolling_batch_size=4", None, f"async {HANDLER}", ("handler", "async", None)),
    ],
)
def test_the_back_end_and_the_mode(check, tmp_path, text, config, code, expected):
    document = check(model(tmp_path / "m", text, config, **({"model": code} if code else {})))
    (only,) = document["models"]
    assert (only["backend"], only["mode"], only["task"]) == expected
    assert only["workers"] == [{"device": "cpu", "min": 1, "max": 1, "ranks": 1}]
    assert {finding["level"] for finding in findings(document)} <= {"note"}


@pytest.mark.parametrize(
    ("text", "config", "code", "expected"),
    [
        ("batch_size=4\noption.rolling_batch=auto", LLAMA, None, "1: warning: batch_size has no effect.* rolling mode"),
        ("option.stop_sequence=a", LLAMA, None, "1: warning: .* it is for plain mode"),
        ("option.rolling_batch=disable\noption.tgi_compat=true", LLAMA, None, "2: warning: .*since option.rolling_b"),
        ("option.max_rolling_batch_size=4", BERT, None, "1: warning: .* since the task is text-classification"),
        ("max_batch_delay=4", BERT, None, "1: warning: .* while batch_size is 1"),
        ("option.pooling=cls", BERT, None, "1: warning: .* the task is text-classification"),
        ("option.enable_streaming=true", BERT, None, "1: warning: .* the task is text-classification"),
        ("option.enable_streaming=true", None, HANDLER, "1: warning: .* model.py answers"),
        ("option.enable_streaming=deepspeed\noption.rolling_batch=auto", LLAMA, None, "1: warning: .*formatter=json$"),
        ("option.enable_streaming=true\noption.output_formatter=sse", LLAMA, None, "1: warning: .*=sse decides"),
        ("option.enable_streaming=true\nbatch_size=2\noption.rolling_batch=disable", LLAMA, None, "1: error: .*batch"),
        ("option.rolling_batch=auto", None, HANDLER, "1: warning: .*auto has no effect: model.py answers"),
        ("option.entryPoint=djl_python.huggingface", LLAMA, HANDLER, r"1: warning: handle\(\) .* is never called"),
        ("", LLAMA, "def handel(inputs): ...", "None: warning: there is no function 'handle'"),
        ("option.handler=run", LLAMA, None, "1: warning: .* there is no model.py"),
        ("", None, "x = 1\ndef handle(:", "2: error: invalid syntax"),
        ("option.entryPoint=modle.py", None, HANDLER, r"1: error: there is no modle.py.* did you mean model.py\?"),
        ("option.entryPoint=not_installed", None, None, "1: error: there is no module not_installed"),
        ("option.task=text - generation", LLAMA, None, r"1: error: .* did you mean text-generation\?"),
        ("engine=Python", None, None, "None: error: no model is named"),
        ("option.model_id=/no/such", None, None, "1: error: .* no directory '/no/such'"),
        ("option.model_id=djl://ai.djl/a", None, HANDLER, "1: error: .* Java model zoo"),
        ("", LLAMA | {"quantization_config": {"quant_method": "hqq"}}, None, r"None: error: .*quantized \(hqq\)"),
        ("", LLAMA | {"architectures": [7]}, None, "None: error: a field of config.json has the wrong type"),
        ("engine=Petals\noption.initial_peers=host:1", LLAMA, None, "2: error: option.initial_peers"),
        ("option.chat_template={% for %}", LLAMA, None, "1: error: option.chat_template, line 1"),
        ("option.chat_template=none.jinja", LLAMA, None, "1: error: .* no file that can be read"),
        ("option.pythonExecutable=./none", LLAMA, None, "1: error: .* there is no program"),
        ("", LLAMA, "def output_fn(result, accept): ...", "None: warning: its output_fn IS NEVER CALLED"),
        ("", None, "def handle(inputs):\n import djl_python.utils", "2: warning: .* fails if it is reached"),
        ("", None, "import djl_python.utils\ndef handle(inputs): ...", "1: error: .* does not have djl_python.utils"),
        (
            "option.rolling_batch=disable",
            None,
            "import djl_python.huggingface\n@output_formatter\ndef f(output): ...\ndef handle(inputs): ...",
            "None: warning: .* in rolling mode only",
        ),
        ("", BERT, "@output_formatter\ndef f(output): ...", "None: warning: its output formatter is for rolling mode"),
        ("\ngpu.minWorkers=2", LLAMA, None, "2: warning: gpu.minWorkers has no effect"),
        ("\noption.tensor_parallel_degree=2", LLAMA, None, "2: warning: .* has no effect: on a CPU.* --gpus"),
    ],
)
def test_findings_that_depend_on_the_model(check, tmp_path, text, config, code, expected):
    (only,) = said(check(model(tmp_path / "m", text, config, **({"model": code} if code else {}))))
    assert re.match(expected, only)


def test_an_embedding_models_files_say_more_than_its_architecture(check, tmp_path):
    (model(tmp_path / "m", config=LLAMA) / "modules.json").write_text(
        '[{"type": "sentence_transformers.models.Pooling"}]'
    )
    (only,) = check("m")["models"]
    assert (only["mode"], only["task"]) == ("plain", "text-embedding")


def test_missing_weights_are_an_error(check, tmp_path):
    (model(tmp_path / "m", config=LLAMA) / "model.safetensors").unlink()
    assert "error: " + str(tmp_path / "m has no weights") in said(check("m/config.json"))[0]


def test_what_a_draft_lacks_beside_it_is_only_a_warning(check, tmp_path):
    file = model(tmp_path / "m", "option.entryPoint=run.py\noption.flavour=mild") / "serving.properties"
    assert not check(file)["ok"]
    document = check(file.rename(tmp_path / "draft.properties"))
    assert (document["ok"], document["models"][0]["backend"]) == (True, "handler")
    assert [(finding["line"], finding["level"]) for finding in findings(document)] == [(1, "warning"), (2, "note")]


def test_a_store(check, tmp_path):
    model(tmp_path / "store/a-b", config=LLAMA)
    model(tmp_path / "store/a_b", config=LLAMA)
    model(tmp_path / "store/empty")
    shutil.make_archive(tmp_path / "store/packed", "gztar", model(tmp_path / "loose", "\nmaxWorkers=x", model=HANDLER))
    document = check("store")
    assert [entry["name"] for entry in document["models"]] == ["a_b", "a_b", "packed"]
    clash, skipped, packed = findings(document)
    assert "both named a_b" in clash["problem"]
    assert "empty is skipped" in skipped["problem"]
    assert (packed["file"], packed["line"]) == (str(tmp_path / "store/packed.tar.gz/serving.properties"), 2)


def test_a_path_that_holds_no_model(check, tmp_path):
    assert "no such file" in said(check("nowhere"))[0]
    assert "not a usable file: URL" in said(check(SERVING_LOAD_MODELS="file://["))[0]
    (model(tmp_path / "m") / "serving.properties.txt").touch()
    assert [finding["fix"] for finding in findings(check("m"))][1:] == ["rename it to serving.properties"]


def test_a_hub_id_or_a_url_in_place_of_a_path(check, tmp_path):
    document = check("no/such")
    assert (document["ok"], document["models"][0]["name"]) == (True, "no_such")
    assert document["models"][0]["checkpoint"] == {
        "kind": "hub id",
        "where": "no/such",
        "modelType": None,
        "seen": False,
        "format": None,
    }
    assert "not on this machine" in said(check("s3://bucket/key"))[0]
    (tmp_path / "no").mkdir()
    assert "no such file" in said(check("no/such"))[0]


def test_a_name_that_says_the_weights_are_quantized(check, tmp_path):
    (only,) = said(check("no/such-7B-exl2"))
    assert re.match(r"None: warning: by its name, .*\(exl2\), .* not served", only)
    assert said(check(model(tmp_path / "m", "option.model_id=no/such-7B-GPTQ\noption.quantize=gptq"))) == []
    assert said(check("no/such-GGUF:Q4_K_M")) == []


@pytest.mark.parametrize("path", ["m/w.gguf", "m", "named"])
def test_a_gguf_model_is_given_its_format_and_its_memory(check, run, tmp_path, path):
    write_files(tmp_path / "m", gguf_parts("w.gguf"))
    model(tmp_path / "named", "option.model_id=../m/w.gguf")
    (found,) = check(path)["models"]
    (memory,) = found["memory"]
    matrices, norms = 256 * (7 * 256 + 4), 3 * 256
    assert (found["checkpoint"]["format"], found["findings"], memory["widened"]) == ("GGUF, Q4_0", [], False)
    assert (memory["weightBytes"], memory["cacheBytes"]) == (matrices * 18 // 32 + 2 * norms, 2048 * 2 * 256 * 2)
    assert "502 MB a worker on the CPU: 0 of weights, 2 of cache for 2048 tokens, 500 to run" in run(path).stdout

    on_gpu = check(path, gpus=2)
    (same,) = on_gpu["models"][0]["memory"]
    assert (same["weightBytes"], same["widened"], findings(on_gpu)) == (memory["weightBytes"], False, [])


def test_a_model_that_is_too_large_for_this_machine_is_a_warning(check, tmp_path):
    write_sparse_weights(model(tmp_path / "m", config=LLAMA) / "model.safetensors", 4 * 10**12)
    (only,) = said(check("m"))
    assert re.match(r"None: warning: .* would be refused: .* no setting would make it fit, not even .*=int4", only)


def test_a_file_of_weights_stands_for_its_directory(check, tmp_path):
    model(tmp_path / "m", config=LLAMA)
    assert check("m/model.safetensors")["models"][0]["checkpoint"]["modelType"] == "llama"


def test_without_a_path_the_models_are_those_of_serve(check, tmp_path):
    directory = model(tmp_path / "models/m", config=LLAMA)
    (tmp_path / "config.properties").write_text("max_workers=3\nlogging_config=none.yaml")
    document = check(HF_MODEL_ID="no/such", HF_TASK="fill-mask")
    assert [(m["name"], m["task"], m["workers"][0]["max"]) for m in document["models"]] == [
        ("m", "text-generation", 3),
        ("no_such", "fill-mask", 3),
    ]
    assert [(f["origin"], f["level"]) for f in findings(document)] == [
        (f"{tmp_path}/config.properties:2", "error"),
        ("$HF_MODEL_ID", "warning"),
    ]
    assert check("config.properties")["models"] == document["models"][:1]
    (only,) = check("models", gpus=2, SERVING_LOAD_MODELS=f"test::MPI={directory}")["models"]
    assert (only["name"], only["workers"][0]["ranks"]) == ("test", 2)


def test_all_lists_the_defaults(check, tmp_path):
    settings = check(model(tmp_path / "m", config=LLAMA), "--all")["models"][0]["settings"]
    assert {"key": "option.max_rolling_batch_size", "value": "32", "origin": "default"} in settings


@pytest.mark.parametrize("form", [(), ("--json",)])
def test_no_secret_and_no_control_character_is_printed(run, tmp_path, form):
    text = "option.env=A=hunter2\nflavour=hunter2\nother=hunter2\noption.model_id=https://a:hunter2@h/m?k=hunter2\n"
    directory = model(tmp_path / "m\x1b[2J", text + "option.served_model_name=a\\nb\\u001b\n\\u001b=1", model=HANDLER)
    output = run(directory, *form, SERVING_API_KEY="hunter2").stdout
    assert "flavour" in output
    assert not re.search("hunter2|\x1b|^b", output, re.MULTILINE)


@pytest.mark.parametrize("directory", ["model_store", "examples"])
def test_the_repositorys_own_models_have_no_error(check, directory):
    document = check(REPOSITORY / directory, "-f", REPOSITORY / "conf/config.properties")
    assert document["models"]
    assert document["ok"], said(document)


def test_the_real_command_runs_no_code_imports_no_torch_and_opens_no_socket(tmp_path):
    store = tmp_path / "моя папка"
    model(store / "own", "engine=Python", model=f"open({str(tmp_path / 'ran')!r}, 'w')\n{HANDLER}")
    model(store / "hub", "option.model_id=no/such\noption.dtype=naïve")
    model(store / "s3", "option.model_id=s3://bucket/key")
    guarded = (
        "import sys; from rollserve.cli import main\n"
        "def guard(event, arguments):\n"
        "    heavy = event == 'import' and arguments[0] in ('torch', 'transformers', 'boto3', 'numpy')\n"
        "    assert not heavy and not event.startswith('socket.'), (event, arguments[0])\n"
        "sys.addaudithook(guard); main()"
    )
    ascii_only = {"LC_ALL": "C", "PYTHONUTF8": "0", "PYTHONCOERCECLOCALE": "0"}
    command = [sys.executable, "-c", guarded, "check", store]
    result = subprocess.run(command, capture_output=True, cwd=tmp_path, env=os.environ | ascii_only, timeout=TIMEOUT)
    assert (result.returncode, result.stderr) == (1, b"")
    assert result.stdout.endswith(b"3 models, 1 error, 0 warnings\n")
    assert not (tmp_path / "ran").exists()


def test_serving_logs_the_same_findings(check, start, tmp_path):
    properties = {"option.dht_prefix": "a", "batch_size": 2, "option.rolling_batch": "vllm", "gpu.maxWorkers": 2}
    scripted_model(tmp_path / "models/m", properties | {"option.dtype": "'fp32'", "minWorkers": 0})
    variables = {"SERVING_IO_RATIO": "1", "CUDA_VISIBLE_DEVICES": ""}
    log = start(variables=variables).ready().log
    found = findings(check(**variables))
    assert len(found) == 6
    for finding in found:
        level = {"note": "INFO", "warning": "WARNING"}[finding["level"]]
        assert re.search(f"{level} .*{re.escape(finding['problem'])}", log)


@pytest.mark.parametrize(
    ("kind", "text", "said"),
    [
        ("gemma3", "option.limit_mm_per_prompt=image=3", "up to 3 in a chat"),
        ("gemma3", "option.runner=flat", "none: only the fused runner"),
        ("llava", "", "none: only the text of 'llava'"),
    ],
)
def test_it_says_whether_a_vision_language_model_takes_images(run, tmp_path, kind, text, said):
    config = {"model_type": kind, "text_config": LLAMA, "vision_config": SIZES}
    assert re.search(f"images: +{said}", run(model(tmp_path / "m", text, config)).output)
