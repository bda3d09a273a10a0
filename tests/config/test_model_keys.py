"""A model's keys and variables: what they mean, which wins, and what is said about them."""

import re

import pytest

from rollserve.config.findings import Level
from rollserve.config.model import load_model_config
from rollserve.config.properties import ConfigError, Entry
from rollserve.config.server import load_server_config
from rollserve.config.settings.model import ModelSettings
from rollserve.models.store import from_hub

HANDLER = "def handle(inputs):\n    options = inputs.get_properties()\n    return "


def test_precedence(load, tmp_path):
    sources = {
        "registration": [Entry("option.predict_timeout", "1", "api")],
        "SAGEMAKER_MODEL_SERVER_TIMEOUT_SECONDS": "2",
        "text": "option.predict_timeout=3",
        "OPTION_PREDICT_TIMEOUT": "4",
        "PREDICT_TIMEOUT": "5",
    }
    for expected, strongest in enumerate(list(sources), 1):
        assert load(**sources).settings.predict_timeout == expected
        del sources[strongest]
    assert load().settings.predict_timeout == 120


def test_precedence_of_the_servers_defaults(load, tmp_path):
    (tmp_path / "config.properties").write_text("job_queue_size=4")
    environ = {"OPTION_JOB_QUEUE_SIZE": "1", "SERVING_JOB_QUEUE_SIZE": "2", "MAX_CONCURRENT_REQUESTS": "3", "": ""}
    for expected, strongest in enumerate(list(environ), 1):
        defaults = load_server_config(tmp_path / "config.properties", [], environ).model_defaults
        assert load(defaults=defaults, **environ).settings.job_queue_size == expected
        del environ[strongest]


@pytest.mark.parametrize(
    ("text", "environ", "expected"),
    [
        ("option.s3url=s3://b/k\noption.data_type=half", {}, {"model_id": "s3://b/k", "dtype": "fp16"}),
        ("option.max_num_seqs=3\noption.n_positions=9", {}, {"max_rolling_batch_size": 3, "max_model_len": 9}),
        ("batch_size=2\nmax_dynamic_batch_size=8", {}, {"batch_size": 2}),
        ("option.batch_size=4", {}, {"batch_size": 1, "extra": {"batch_size": "4"}}),
        ("option.mpi_mode=true", {}, {"engine": "MPI", "degree": "max"}),
        ("option.tensor_parallel_size=2", {"PIPELINE_PARALLEL_DEGREE": "3"}, {"degree": 6}),
        ("option.max_input_len=100\noption.max_output_len=28", {}, {"max_model_len": 128}),
        ("option.max_input_len=100", {}, {"max_model_len": None}),
        ("option.max_output_len=4", {}, {"max_model_len": None, "max_output_len": 4}),
        ("option.dtype=int8", {}, {"dtype": "auto"}),
        ("option.output_formatter=NONE", {}, {"output_formatter": "none"}),
        ("option.output_formatter=jsonline", {}, {"output_formatter": None}),
        ("option.entryPoint=djl_python.transformers-neuronx", {}, {"entry_point": "djl_python.transformers_neuronx"}),
        ("option.predict_timeout=600", {}, {"effective_queue_timeout": 600, "effective_read_timeout": 610}),
        ("chunked_read_timeout=0.5", {}, {"effective_read_timeout": 0.5}),
        ("", {"OPTION_ENGINE": "MPI", "OPTION_ENTRYPOINT": "a.py"}, {"engine": "MPI", "entry_point": "a.py"}),
        ("", {"DJL_ENTRY_POINT": "b.py"}, {"entry_point": "b.py"}),
        ("", {"SM_NUM_GPUS": "4"}, {"degree": 4}),
        ("", {"SM_NUM_GPUS": "0"}, {"degree": 1}),
        ("", {"SM_NUM_GPUS": "4", "TENSOR_PARALLEL_DEGREE": "2"}, {"degree": 2}),
        (
            "",
            {"HF_TRUST_REMOTE_CODE": "True", "MAX_BATCH_SIZE": "5"},
            {"trust_remote_code": True, "max_rolling_batch_size": 5},
        ),
        ("option.model_loading_timeout=5", {"SAGEMAKER_STARTUP_TIMEOUT": "7"}, {"model_loading_timeout": 7}),
        (
            "maxWorkers=9\ngpu.minWorkers=1",
            {"SAGEMAKER_MODEL_SERVER_WORKERS": "3"},
            {"min_workers": 3, "max_workers": 3, "gpu_min_workers": None},
        ),
        ("minWorkers=2\ngpu.minWorkers=1", {}, {"min_workers": 2, "gpu_min_workers": 1}),
    ],
)
def test_what_a_key_means(load, text, environ, expected):
    settings = load(text, **environ).settings
    assert {name: getattr(settings, name) for name in expected} == expected


def test_hf_task_and_revision_are_only_for_the_model_of_hf_model_id(load, tmp_path):
    environ = {"HF_MODEL_ID": "org/m", "HF_TASK": "fill-mask", "HF_REVISION": "new", "HF_MODEL_REVISION": "old"}
    settings = load_model_config(None, [Entry("option.model_id", "org/m", "url")], environ).settings
    assert (settings.task, settings.revision) == ("fill-mask", "new")
    assert load("option.model_id=org/m", **environ).settings.task is None
    assert load(HF_MODEL_ID=str(tmp_path), HF_TASK="fill-mask").settings.task == "fill-mask"


def test_what_a_handler_is_given(load):
    text = (
        'option.s3url="s3://b/k"\nOPTION.Trust_Remote_Code = True # yes\noption.env=A=1\nmyKey=1\nmyKey=2 \n'
        "option.max_model_len=64\noption.max_tokens=8\noption.empty=\noption.dtype=int8"
    )
    environ = {"ARGS_COLOUR": "red", "ARGS_MYKEY": "3", "OPTION_ENTRYPOINT": "model.py", "OPTION_camelCase": "x"}
    environ |= {"HF_MODEL_QUANTIZE": "awq", "ENABLE_CUDA_GRAPHS": "true"}
    assert load(text, defaults=[[Entry("batch_size", "4", "config:1")]], code="", **environ).settings.given == {
        "s3url": "s3://b/k",
        "model_id": "s3://b/k",
        "trust_remote_code": "True",
        "myKey": "2",
        "empty": "",
        "max_model_len": "64",
        "max_tokens": "8",
        "dtype": "int8",
        "colour": "red",
        "entryPoint": "model.py",
        "camelCase": "x",
        "quantize": "awq",
        "enforce_eager": "false",
    }


@pytest.mark.parametrize(
    ("text", "environ", "said"),
    [
        ("\nopiton.s3url=s3://b/k", {}, r"properties:2: 'opiton.s3url' .* did you mean option.s3url\?"),
        ("option.max_rolling_batch_prefill_tokes=9", {}, "did you mean option.max_rolling_batch_prefill_tokens"),
        ("export OPTION_MODEL_ID=a", {}, "did you mean option.model_id"),
        ("option.model id=a", {}, "did you mean option.model_id"),
        ("option.max-model-len=9", {}, "did you mean option.max_model_len"),
        ("option.paged_attention=false", {}, "option.paged_attention has no effect"),
        ("option.max_loras=4", {}, "max_loras has no effect: any number"),
        ("option.tool_call_parser=jamba", {}, "IS NOT APPLIED: .* no such parser.* hermes"),
        ("option.reasoning_parser=granite", {}, "IS NOT APPLIED.* deepseek_r1"),
        ("option.guided_decoding_backend=outlines", {}, "has no effect.* llguidance"),
        ("option.speculative_length=0\noption.speculative_draft_model=a/b", {}, ":2: .* has no effect while"),
        ("option.decoding_strategy=sample", {}, "IS NOT APPLIED.* do_sample"),
        ("option.batch_size=4", {}, "reaches only a handler"),
        ("option.output_formatter=jsonline", {}, "nor a function .* did you mean jsonlines"),
        ("option.dht_prefix=a", {}, "it is for the Petals back end"),
        ("option.revision=a", {}, "without a hub id"),
        ("option.revision=a\noption.model_id=s3://b/k", {}, "without a hub id"),
        ("option.revision=a\noption.model_id=.", {}, "without a hub id"),
        ("option.entryPoint=djl_python.tensorrt_llm", {}, "without TensorRT-LLM"),
        ("inference_address=http://a", {}, "server key.* SERVING_INFERENCE_ADDRESS"),
        ("minWorkers=1\nminWorkers=2", {}, r"properties:2: minWorkers is set again, and replaces .*:1"),
        ("option.model_id=a\noption.s3url=b", {}, ":2: option.s3url has no effect: it is another name"),
        ("option.dtype=fp16 # half", {}, "is read as 'fp16'"),
        ("option.dtype= # none yet", {}, "has no value"),
        ("option.dtype=fp16", {"OPTION_DTYPE": "bf16"}, r"\$OPTION_DTYPE: .* has no effect: .*properties:1 sets"),
        ("", {"OPTION_DTPYE": "bf16"}, "did you mean OPTION_DTYPE"),
        ("", {"PREDICT_TIMEOUT": "5"}, "OPTION_PREDICT_TIMEOUT"),
        ("", {"MAX_MODEL_LEN": "5"}, "has no effect.* OPTION_MAX_MODEL_LEN"),
        ("", {"BATCH_SIZE": "5"}, "has no effect.* SERVING_BATCH_SIZE"),
        ("", {"ARGS_DTYPE": "fp16"}, "reaches only a handler.* OPTION_DTYPE"),
    ],
)
def test_nothing_is_ignored_in_silence(load, text, environ, said):
    (only,) = load(text, **environ).warnings
    assert only.level is Level.WARNING
    assert only.fix
    assert re.search(said, str(only))


@pytest.mark.parametrize("line", ["option.rolling_batch=lmi-dist", "engine=MPI", "option.paged_attention=True"])
def test_what_is_served_as_meant_is_only_noted(load, line):
    (only,) = load(line).warnings
    assert only.level is Level.NOTE
    assert line.partition("=")[0] in only.problem


@pytest.mark.parametrize(
    ("text", "said"),
    [
        ("\noption.max_rolling_batch_size=lots", r":2: option.max_rolling_batch_size must be a whole number.*'lots'"),
        ("minWorkers=" + "9" * 400, "minWorkers must be a whole number"),
        ("chunked_read_timeout=0\nengine=onnxruntime", r"(?s):1: .*above 0.*:2: .*Java engines.*set engine=Python"),
        ("option.rolling_batch=lmi - dist", r"did you mean lmi-dist\?"),
        ("option.rolling_batch=false", r"did you mean disable\?"),
        ("engine=Ｐｙｔｈｏｎ.", r"did you mean Python\?"),
        ("option.output_formatter=json-lines", r"did you mean jsonlines\?"),
        ("option.entryPoint=djl_python.hugginface", r"did you mean djl_python.huggingface\?"),
        ("option.entryPoint=djl_python.stable-diffusion", "diffusion models.* write a model.py"),
        ("load_on_devices=0,1", "write `;`"),
        ("load_on_devices=nc0", "Neuron"),
        ("engine=Petals", "needs option.initial_peers"),
        *[(f"option.model_id={text}", "unfilled placeholder") for text in ("{{s3url}}", "<yours>", "${ID}", "s3url")],
        ("\n\noption.model_id=C:\\users", r"properties:3: .*backslash"),
        ("option.model_id=C:\\models\\new", "backslash starts an escape"),
        ("engine=x\nopiton.dtype=fp16", r"(?s)engine must be.*\nwarning: .*did you mean option.dtype"),
    ],
)
def test_errors_give_the_place_and_the_fix(load, text, said):
    with pytest.raises(ConfigError, match=said):
        load(text)


def test_keys_that_the_handler_or_its_own_modules_mention_are_its_business(load, tmp_path):
    (tmp_path / "lib").mkdir()
    (tmp_path / "lib/loading.py").write_text("KEYS = ['device_map', 'Flavour', 'request_timeout', 'colour']")
    (tmp_path / "unused.py").write_text("size = 1")
    text = "option.flavour=a\noption.device_map=auto\noption.request_timeout=9\noption.dtype=int8\noption.size=2"
    config = load(text, code=f"from lib import loading\n{HANDLER}options['dtype']", ARGS_COLOUR="red")
    assert [finding.problem for finding in config.warnings] == [
        "'option.size' is not a setting and has no effect (model.py does not mention it)"
    ]


def test_a_handler_may_give_its_own_meaning_to_a_back_ends_key(load):
    config = load(
        "option.max_tokens=-2\noption.output_formatter=Mine", code=f"Mine = 1\n{HANDLER}options['max_tokens']"
    )
    assert (config.settings.max_model_len, config.settings.given["max_tokens"]) == (None, "-2")
    assert config.settings.output_formatter == "Mine"
    assert "only model.py gets this value" in str(config.warnings[0])
    with pytest.raises(ConfigError, match="maxWorkers must be"):
        load("maxWorkers=-1", code=f"{HANDLER}options['maxWorkers']")


@pytest.mark.parametrize("name", ["serving.properties.txt", "Serving.Properties", "model.properties"])
def test_files_that_would_be_passed_over_are_named(tmp_path, name):
    (tmp_path / name).write_text("engine=Python")
    config = load_model_config(tmp_path, [], {})
    assert config.sources or f"{name}: this file is not read" in str(config.warnings[0])  # macOS reads either case


def test_the_settings_in_force_show_their_origin_and_no_secret(load):
    text = "option.env=TOKEN=hunter2\nmy_password=hunter2\noption.model_id='https://me:hunter2@host/m.zip?key=hunter2'"
    config = load(text, OPTION_MAX_NUM_SEQS="4")
    shown = "\n".join([*config.in_force(), *map(str, config.warnings)])
    assert "option.max_rolling_batch_size=4  ($OPTION_MAX_NUM_SEQS)" in shown
    assert "hunter2" not in shown


def test_every_variable_of_the_sagemaker_sdks_djlmodel():
    environ = {
        "HF_MODEL_ID": "org/m",
        "HF_TASK": "text-generation",
        "HF_TOKEN": "hunter2",
        "OPTION_ENGINE": "MPI",
        "OPTION_DTYPE": "bf16",
        "OPTION_PARALLEL_LOADING": "True",
        "OPTION_MODEL_LOADING_TIMEOUT": "900",
        "OPTION_PREDICT_TIMEOUT": "30",
        "OPTION_PREDICTION_TIMEOUT": "30",
        "SERVING_MIN_WORKERS": "2",
        "SERVING_MAX_WORKERS": "3",
        "SERVING_JOB_QUEUE_SIZE": "7",
        "TENSOR_PARALLEL_DEGREE": "4",
        "SAGEMAKER_MULTI_MODEL": "True",
    }
    for spelling in ("OPTION_PREDICT_TIMEOUT", "OPTION_PREDICTION_TIMEOUT"):
        sent = {name: value for name, value in environ.items() if name != spelling}
        server = load_server_config(None, [], sent)
        config = load_model_config(None, from_hub("org/m").overrides, sent, server.model_defaults)
        assert server.settings.sagemaker_multi_model
        assert config.settings == ModelSettings(
            engine="MPI",
            model_id="org/m",
            task="text-generation",
            dtype="bf16",
            model_loading_timeout=900,
            predict_timeout=30,
            min_workers=2,
            max_workers=3,
            job_queue_size=7,
            tensor_parallel_degree=4,
            extra={"parallel_loading": "True"},
        )
        assert {finding.level for finding in (*server.resolved.findings, *config.findings)} == {Level.NOTE}


@pytest.mark.parametrize(
    ("text", "scheme"),
    [
        *((text, "int8") for text in ("quantize=smoothquant", "quantization=INT8", "load_in_8bit=true", "dtype=int8")),
        *((text, "int8") for text in ("quantize=fp8", "dtype=fp8", "quantize=bitsandbytes")),
        *((f"quantize={name}", "int4") for name in ("int4", "AWQ", "gptq", "bitsandbytes4", "gptq_marlin")),
        *((text, "int4") for text in ("load_in_4bit=TRUE", "dtype=int4")),
        *((text, None) for text in ("quantize=none", "quantization=gguf", "load_in_8bit=false", "dtype=fp16")),
    ],
)
def test_every_way_to_ask_for_quantization(load, text, scheme):
    config = load(f"option.{text}")
    assert (config.settings.rounds_to, config.warnings) == (scheme, [])


@pytest.mark.parametrize(
    ("name", "dtype", "notes"), [("auto", "auto", 0), ("INT8", "int8", 0), ("fp8_e5m2", "int8", 1), ("Q8_0", "int8", 1)]
)
def test_every_way_to_name_the_caches_precision(load, name, dtype, notes):
    config = load(f"option.kv_cache_dtype={name}")
    assert (config.settings.kv_cache_dtype, [one.level for one in config.findings]) == (dtype, [Level.NOTE] * notes)


@pytest.mark.parametrize(
    ("name", "value", "default"),
    [("kv_cache_dtype", "float32", "auto"), ("speculative_model_quantization", "awq", None)],
)
def test_another_programs_precision_is_a_warning_and_no_error(load, name, value, default):
    config = load(f"option.{name}={value}")
    assert getattr(config.settings, name) == default
    assert [(one.level, one.problem) for one in config.findings] == [
        (Level.WARNING, f"option.{name}={value} has no effect")
    ]
