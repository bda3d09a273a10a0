"""`rollserve check` and a worker's real load agree, over checkpoint directories as they really arrive."""

import codecs
import json
import shutil

import pytest
import safetensors.torch
import torch
import transformers
from transformers.models.auto import configuration_auto, modeling_auto

from rollserve.config.findings import Level
from rollserve.config.server import load_server_config
from rollserve.errors import LoadFailed
from rollserve.models.store import locate
from rollserve.planning.placement import Machine
from rollserve.planning.planner import Planner
from rollserve_engine.generation.backend import LoadError
from rollserve_engine.metadata import auto_classes
from rollserve_engine.metadata.architectures import VISION_LANGUAGE_TYPES
from rollserve_engine.metadata.families import TEXT_MODELS
from rollserve_engine.runners.checkpoint import Checkpoint
from rollserve_engine.runners.open_checkpoint import open_checkpoint
from rollserve_engine.tasks import catalog
from tests.support import gguf_files
from tests.support.checkpoints import (
    SERVED,
    byte_level_tokenizer,
    save_tiny,
)
from tests.support.in_process import load, logits_of
from tests.support.origins import write_files
from tests.support.vision import save_vision_language

WEIGHTS, INDEX, CONFIG = "model.safetensors", "model.safetensors.index.json", "config.json"
POINTER = "version https://git-lfs.github.com/spec/v1\noid sha256:4d7a\nsize 269060552\n"
APPLE_DOUBLE = b"\0\5\26\7\0\2\0\0Mac OS X        \xff\xfe"
IDS = [5, 17, 3, 99, 42, 7]
PLAIN = {"serving.properties": "option.rolling_batch=disable"}


@pytest.fixture(scope="module")
def original(tmp_path_factory):
    return save_tiny(tmp_path_factory.mktemp("original"), *SERVED["llama"])


@pytest.fixture
def directory(original, tmp_path):
    return shutil.copytree(original, tmp_path / "m")


def add(files):
    return lambda directory: write_files(directory, files)


def remove(pattern):
    return lambda directory: [file.unlink() for file in directory.glob(pattern)]


def rename(name, new_name):
    return lambda directory: (directory / name).rename(directory / new_name)


def rewrite(name, change):
    return lambda directory: (directory / name).write_bytes(change((directory / name).read_bytes()))


def configure(file=CONFIG, **fields):
    """None removes a field."""
    return rewrite(
        file, lambda old: json.dumps({k: v for k, v in (json.loads(old) | fields).items() if v is not None}).encode()
    )


def dangle(name):
    def change(directory):
        (directory / name).unlink(missing_ok=True)
        (directory / name).symlink_to("../../blobs/4d7a")

    return change


def shard(*names, index=INDEX, save=safetensors.torch.save_file):
    def change(directory):
        tensors = safetensors.torch.load((directory / WEIGHTS).read_bytes())
        (directory / WEIGHTS).unlink()
        places = {key: names[number % len(names)] for number, key in enumerate(tensors)}
        for name in names:
            save({key: tensor for key, tensor in tensors.items() if places[key] == name}, directory / name)
        if index:
            (directory / index).write_text(json.dumps({"metadata": {}, "weight_map": places}))

    return change


def pack_as_gptq(data):
    tensors = safetensors.torch.load(data)
    return safetensors.torch.save({k.replace("proj.weight", "proj.qweight"): v for k, v in tensors.items()})


def into_hub_cache(directory):
    files = list(directory.iterdir())
    write_files(directory, {"refs/main": "abc123", "snapshots/old456/config.json": "{}", "snapshots/abc123/.keep": ""})
    (directory / "blobs").mkdir()
    for number, file in enumerate(files):
        file.rename(directory / f"blobs/{number}")
        (directory / "snapshots/abc123" / file.name).symlink_to(f"../../blobs/{number}")


def add_gguf(name="m.gguf", keys=None, without=None, **options):
    def change(directory):
        model = transformers.AutoModelForCausalLM.from_pretrained(directory)
        own_keys, tensors = gguf_files.convert(model.requires_grad_(False))
        tensors.pop(without, None)
        gguf_files.write(directory / name, own_keys | (keys or {}), tensors, **options)

    return change


def with_mark(data):
    return codecs.BOM_UTF8 + data


AS_PICKLE = shard("pytorch_model.bin", index=None, save=torch.save)
TWO_SHARDS = shard("model-00001-of-00002.safetensors", "model-00002-of-00002.safetensors")
OWN_CODE = configure(model_type="mine", auto_map={"AutoConfig": "code.Config", "AutoModelForCausalLM": "code.Model"})
ONLY_GGUF = remove("*[!fF]")
SAYS_GPTQ = configure(quantization_config={"quant_method": "gptq", "bits": 4})
SPLIT = add_gguf(split_max_tensors=8)
GOOD = {
    "a GGUF file in capitals": [add_gguf("M.GGUF"), ONLY_GGUF, add({"._M.GGUF": APPLE_DOUBLE, "mmproj.gguf": ""})],
    "a split GGUF file beside another model's config": [SPLIT, remove(WEIGHTS), configure(model_type="bert")],
    "a GGUF file in the hub's cache": [add_gguf(), ONLY_GGUF, into_hub_cache],
    "a GGUF file that is named": [add_gguf(), add({WEIGHTS: POINTER, "serving.properties": "option.model_id=m.gguf"})],
    "a leftover of AutoGPTQ": [add({"quantize_config.json": '{"bits": 4}'})],
    "files from macOS": [add({f"._{name}": APPLE_DOUBLE for name in (WEIGHTS, CONFIG, "tokenizer.json")})],
    "dangling links": [dangle("old.safetensors"), dangle("model-1.safetensors"), dangle("pytorch_model.bin")],
    "leftovers": [add(dict.fromkeys(("consolidated.safetensors", "pytorch_model.bin", "m.gguf", INDEX), POINTER))],
    "a merged adapter's config": [add({"adapter_config.json": '{"peft_type": "LORA"}'})],
    "shards of any name": [shard("part a.safetensors", "b.safetensors"), add({"model-9.safetensors": POINTER})],
    "a pickle beside a stray file": [AS_PICKLE, add({"model.fp16.safetensors": POINTER})],
    "transformers_weights": [rename(WEIGHTS, "w.safetensors"), configure(transformers_weights="w.safetensors")],
    "no architectures, no generation config": [configure(architectures=None), remove("generation_config.json")],
    "no head": [configure(architectures=["LlamaModel"]), add({"serving.properties": "option.task=text-generation"})],
    "code that transformers does not need": [configure(auto_map={"AutoModelForCausalLM": "gone.Model"})],
    "a folder of the hub's cache": [into_hub_cache],
}
BROKEN = {
    "weights in LFS": ([add({WEIGHTS: POINTER})], "model.safetensors is a Git LFS pointer"),
    "a pickle in LFS": ([AS_PICKLE, add({"pytorch_model.bin": POINTER})], "is a Git LFS pointer"),
    "a tokenizer in LFS": ([add({"tokenizer.json": POINTER})], "tokenizer.json is a Git LFS pointer"),
    "cut weights": ([rewrite(WEIGHTS, lambda data: data[:-1])], "bytes, and its header says"),
    "empty weights": ([add({WEIGHTS: ""})], "it is empty"),
    "a web page for weights": ([add({WEIGHTS: "<!doctype html><title>Sign in</title>"})], "no safetensors header"),
    "a cut pickle": ([AS_PICKLE, rewrite("pytorch_model.bin", lambda data: data[:-500])], "its end is missing"),
    "a cut tokenizer": ([rewrite("tokenizer.json", lambda data: data[:-30])], "its end is missing"),
    "dangling weights": ([dangle(WEIGHTS)], "is a link to ../../blobs/4d7a, which does not exist"),
    "a dangling config": ([dangle(CONFIG)], "is a link to ../../blobs/4d7a, which does not exist"),
    "a lost shard": ([TWO_SHARDS, remove("model-00002*")], "lacks 1 of 2 weight files"),
    "a lost index": ([TWO_SHARDS, remove(INDEX)], f"its shards have no {INDEX}"),
    "an index without metadata": ([TWO_SHARDS, configure(INDEX, metadata=None)], "has no metadata"),
    "a shard outside": ([shard("../w.safetensors")], "names weights outside itself"),
    "a variant alone": ([rename(WEIGHTS, "model.fp16.safetensors")], "transformers reads no file of that name"),
    "Mistral's format": ([rename(WEIGHTS, "consolidated.safetensors")], "Mistral's or Meta's own format"),
    "a false GGUF file": ([rename(WEIGHTS, "m.gguf")], "m.gguf is not a GGUF file"),
    "a GGUF file in LFS": ([ONLY_GGUF, add({"m.gguf": POINTER})], "m.gguf is a Git LFS pointer"),
    "a dangling GGUF file": ([ONLY_GGUF, dangle("m.gguf")], "is a link to ../../blobs/4d7a, which does not exist"),
    "a cut GGUF file": ([add_gguf(), ONLY_GGUF, rewrite("m.gguf", lambda data: data[:-64])], "and its header says"),
    "a lost part": ([SPLIT, ONLY_GGUF, remove("m-00002*")], "m-00002-of-00003.gguf is missing"),
    "a lost tensor": ([add_gguf(without="blk.1.ffn_up.weight"), ONLY_GGUF], "lacks the tensor blk.1.ffn_up.weight"),
    "a GGUF file of next year": ([add_gguf(keys={"general.architecture": "next"}), ONLY_GGUF], "architecture 'next'"),
    "lost transformers_weights": ([configure(transformers_weights="w.safetensors")], "lacks w.safetensors"),
    "no tokenizer": ([remove("tokenizer*")], "has no tokenizer"),
    "only a tokenizer's options": ([remove("tokenizer.json")], "has no tokenizer"),
    "a marked config": ([rewrite(CONFIG, with_mark)], "config.json begins with a byte order mark"),
    "marked options": ([rewrite("tokenizer_config.json", with_mark)], "begins with a byte order mark"),
    "an unknown type": ([configure(model_type="next_year")], "does not know the model_type 'next_year'"),
    "no type": ([configure(model_type=None)], "has no model_type"),
    "an encoder that does not say so": ([configure(model_type="bert", architectures=None)], "is an encoder"),
    "a head that there is not": ([add({"serving.properties": "option.task=fill-mask"})], "cannot do fill-mask"),
    "untrusted code": ([OWN_CODE], "option.trust_remote_code=true"),
    "lost code": ([OWN_CODE, add({"serving.properties": "option.trust_remote_code=true"})], "lacks code.py"),
    "AQLM": ([configure(quantization_config={"quant_method": "aqlm"})], "quantized (aqlm), in a form that is not"),
    "EXL2 in plain mode": ([configure(quantization_config={"quant_method": "exl2"}), add(PLAIN)], "quantized (exl2)"),
    "AWQ for another kernel": ([configure(quantization_config={"quant_method": "awq", "version": "gemv"})], "for gemv"),
    "MLX": ([configure(quantization={"group_size": 64, "bits": 4})], "quantized (mlx)"),
    "GPTQ without its scales": ([rewrite(WEIGHTS, pack_as_gptq), SAYS_GPTQ], "down_proj.scales"),
    "damaged settings of AutoGPTQ": ([add({"quantize_config.json": "{"})], "its quantization config is malformed"),
    "GPTQ that does not say so": ([rewrite(WEIGHTS, pack_as_gptq)], "quantized (GPTQ or AWQ)"),
    "AutoGPTQ's files": (
        [rename(WEIGHTS, "gptq_model-4bit.safetensors"), add({"quantize_config.json": "{}"})],
        "rename it to model.safetensors",
    ),
    "images only": ([configure(model_type="blip-2", architectures=None)], "whose text model is not served yet"),
}


def planner(directory):
    source = locate(str(directory), directory)
    return Planner(source, source.directory, load_server_config(None, [], {}), Machine(2, 0))


def errors(directory):
    return [str(finding) for finding in planner(directory).check().findings if finding.level is Level.ERROR]


@pytest.fixture(scope="module")
def expected(original):
    return transformers.AutoModelForCausalLM.from_pretrained(original)(torch.tensor([IDS])).logits[0].detach()


@pytest.mark.parametrize("case", GOOD)
def test_what_check_passes_is_loaded_with_the_right_weights(directory, expected, case):
    for change in GOOD[case]:
        change(directory)
    assert errors(directory) == []
    spec = planner(directory).prepare(lambda progress: None)
    checkpoint = open_checkpoint(str(spec.path), trust_remote_code=False)  # as the back end opens it
    checkpoint.check_runners_can_serve()
    assert checkpoint.open_tokenizer().encode("the dog") == byte_level_tokenizer().encode("the dog")
    torch.testing.assert_close(checkpoint.open_for_runner()(torch.tensor([IDS])).logits[0], expected, atol=1e-3, rtol=0)


@pytest.mark.parametrize("case", BROKEN)
def test_what_check_refuses_a_worker_could_not_load(directory, case):
    changes, cause = BROKEN[case]
    for change in changes:
        change(directory)
    (error,) = errors(directory)
    assert cause in error
    with pytest.raises(LoadFailed) as refusal:
        planner(directory).prepare(lambda progress: None)
    assert str(refusal.value) == error

    settings, directory = planner(directory).plan.config.settings, min(directory.glob("*.gguf"), default=directory)
    with pytest.raises((LoadError, KeyError, RuntimeError)):  # noqa: PT012 - whichever the settings lead to
        if settings.task or settings.rolling_batch == "disable":
            catalog.load({"model_id": directory, "task": settings.task})
        else:
            load(directory, trust_remote_code=settings.trust_remote_code)


def test_a_generation_config_that_transformers_passes_over_is_a_warning(directory):
    rewrite("generation_config.json", with_mark)(directory)
    (finding,) = planner(directory).check().findings
    assert (finding.level, "its settings and end tokens are not used" in finding.problem) == (Level.WARNING, True)


def test_in_plain_mode_a_models_own_environment_may_read_more_formats(directory):
    configure(quantization_config={"quant_method": "aqlm"})(directory)
    assert "quantized (aqlm)" in errors(write_files(directory, PLAIN))[0]
    assert errors(write_files(directory, {"requirements.txt": "aqlm"})) == []
    with pytest.raises(LoadError, match="pip install aqlm"):  # So it is transformers that reads it.
        catalog.load({"model_id": directory})


def test_a_models_own_environment_may_know_more_types(directory):
    configure(model_type="next_year")(directory)
    assert errors(write_files(directory, {"requirements.txt": "transformers>=9"})) == []


@pytest.mark.parametrize(
    "files",
    [{"chat_template.jinja": with_mark(b"{{ 7 }}")}, {"chat_template.json": '{"chat_template": "{{ 7 }}"}'}],
)
def test_a_chat_template_as_it_was_saved(directory, files):
    tokenizer = Checkpoint(str(write_files(directory, files)), trust_remote_code=False).open_tokenizer()
    assert tokenizer.apply_chat_template([{"role": "user", "content": ""}], tokenize=False) == "7"


def test_the_tables_are_read_as_transformers_has_them():

    assert auto_classes.known_types() == set(configuration_auto.CONFIG_MAPPING_NAMES)
    for table in {"IMAGE_TEXT_TO_TEXT", *(table for tables in auto_classes.TASK_TABLES.values() for table in tables)}:
        assert auto_classes.types_for(table) == set(getattr(modeling_auto, f"MODEL_FOR_{table}_MAPPING_NAMES")), table


QUICK = ("smolvlm", "gemma3", "mistral3", "qwen2_5_vl")


@pytest.mark.parametrize(
    "kind",
    [
        pytest.param(kind, marks=() if kind in QUICK else pytest.mark.slow)
        for kind in sorted({*VISION_LANGUAGE_TYPES, *TEXT_MODELS})
    ],
)
def test_a_vision_language_checkpoint_is_served_as_its_text_model(tmp_path, kind):
    model = save_vision_language(tmp_path, kind)
    assert errors(tmp_path) == []
    backend = load(tmp_path)
    assert (planner(tmp_path).prepare(lambda progress: None).why_no_images or "") == backend.why_no_images
    assert backend.runner.name == ("fused" if kind in TEXT_MODELS else "flat")
    torch.testing.assert_close(logits_of(backend, IDS), model(torch.tensor([IDS])).logits[0], atol=2e-3, rtol=0)
    if kind in VISION_LANGUAGE_TYPES:
        assert "text2text-generation with" in catalog.load({"model_id": tmp_path}).description
