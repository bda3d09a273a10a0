"""Which task a checkpoint gets, and why a load fails."""

import json
import shutil
import subprocess
import sys

import peft
import pytest
import torch
import transformers

from rollserve_engine.generation.backend import LoadError
from rollserve_engine.metadata.tasks import TASKS, infer_task, task_unsupported_reason
from rollserve_engine.tasks import load_task
from rollserve_engine.tasks.catalog import BUILT_IN
from tests.support.task_checkpoints import TEXTS, ask, close_to, load, save_head, scramble, word_pieces


@pytest.fixture(scope="module")
def masked(tmp_path_factory):
    return save_head(tmp_path_factory.mktemp("masked"), "ForMaskedLM")


@pytest.fixture(scope="module")
def classifier(tmp_path_factory):
    return save_head(tmp_path_factory.mktemp("classifier"), "ForSequenceClassification", labels=["bad", "good"])


def test_the_light_modules_import_no_torch():
    modules = "rollserve_engine.tasks, rollserve_engine.schemas.openai.embeddings, djl_python.streaming_utils"
    subprocess.run([sys.executable, "-c", f"import sys, {modules}; assert 'torch' not in sys.modules"], check=True)


def test_the_front_end_accepts_exactly_the_tasks_that_load():
    assert set(TASKS) == set(BUILT_IN)
    assert task_unsupported_reason("translation_en_to_de", {}) is None


@pytest.mark.parametrize(
    ("config", "task"),
    [
        ({"architectures": ["GPT2LMHeadModel"]}, "text-generation"),
        ({"architectures": ["T5WithLMHeadModel"], "is_encoder_decoder": True}, "text2text-generation"),
        ({"architectures": ["MarianMTModel"], "is_encoder_decoder": True}, "text2text-generation"),
        ({"architectures": ["ChatGLMModel"], "auto_map": {"AutoModelForCausalLM": "m.C"}}, "text-generation"),
        ({"architectures": ["EncoderDecoderModel"], "is_encoder_decoder": True}, "text2text-generation"),
        ({"architectures": ["BertModel"]}, "text-embedding"),
        ({"architectures": ["DetrForObjectDetection"]}, None),
    ],
)
def test_the_architecture_names_the_task(config, task):
    assert infer_task(config) == task


def test_the_properties_choose_the_model_and_its_precision(classifier):
    task = load_task({"model_dir": str(classifier), "task": "Sentiment-Analysis"})
    assert task.description == "text-classification with BertForSequenceClassification, float32 on cpu"
    half = load(classifier, dtype="torch.bfloat16")
    assert load(classifier, dtype="int8").model.dtype is torch.float32
    assert half.model.dtype is torch.bfloat16
    assert ask(half, TEXTS) == close_to(ask(task, TEXTS), 0.05)


@pytest.mark.parametrize(
    ("properties", "message"),
    [
        ({"task": "text-classification"}, "lacks 4 weight.* looks like a checkpoint for fill-mask"),
        ({"task": "question-answering"}, "such as qa_outputs.bias"),
        ({"task": "zero-shot-classification"}, "`entailment` in its config.json"),
        ({"task": "image-classification"}, "preprocessor_config.json"),
        ({"task": "summarization"}, "needs an encoder-decoder"),
        ({"task": "object-detection"}, "'object-detection' is not built in"),
        ({"dtype": "fp17"}, "must be auto, fp32, fp16 or bf16"),
        ({"stop_sequence": '["a", "(b"]'}, "'\\(b' is not a regular expression"),
        ({"stop_sequence": "a*"}, "matches the empty text"),
        ({"model_id": "/no/such/model"}, "is not a directory"),
        ({"model_id": ""}, "no model is named"),
    ],
)
def test_a_load_that_cannot_work_says_why(properties, message, masked):
    with pytest.raises(LoadError, match=message):
        load(masked, **properties)


def test_a_head_that_only_looks_right_is_refused(classifier):
    with pytest.raises(LoadError, match=r"cannot do token-classification; it looks like .* text-classification"):
        load(classifier, task="ner")


def test_missing_and_damaged_files_are_named(classifier, tmp_path):
    shutil.copytree(classifier, tmp_path, dirs_exist_ok=True)
    config = json.loads((classifier / "config.json").read_text())
    for damage, message in [
        (lambda: (tmp_path / "config.json").write_text(json.dumps(config | {"vocab_size": 9})), "word_embeddings"),
        (lambda: (tmp_path / "model.safetensors").write_bytes(b"cut off"), "cannot read the weights"),
        ((tmp_path / "tokenizer.json").unlink, "has no tokenizer"),
        ((tmp_path / "config.json").unlink, "has no config.json"),
    ]:
        damage()
        with pytest.raises(LoadError, match=message):
            load(tmp_path)


OWN_CODE = """
import pathlib, transformers
pathlib.Path({mark!r}).touch()
class Config(transformers.BertConfig):
    model_type = "own"
class Model(transformers.BertForSequenceClassification):
    config_class = Config
"""


def test_a_models_own_code_runs_only_if_trusted(classifier, tmp_path, monkeypatch):
    path, mark = shutil.copytree(classifier, tmp_path / "m"), tmp_path / "ran"
    monkeypatch.setattr(transformers.dynamic_module_utils, "HF_MODULES_CACHE", str(tmp_path / "modules"))
    (path / "own.py").write_text(OWN_CODE.format(mark=str(mark)))
    own = {
        "model_type": "own",
        "auto_map": {"AutoConfig": "own.Config", "AutoModelForSequenceClassification": "own.Model"},
    }
    (path / "config.json").write_text(json.dumps(json.loads((path / "config.json").read_text()) | own))

    with pytest.raises(LoadError, match=r"option\.trust_remote_code=true"):
        load(path, trust_remote_code="false")
    assert not mark.exists()
    assert ask(load(path, trust_remote_code="True"), TEXTS) == close_to(ask(load(classifier), TEXTS))


def test_an_adapter_brings_its_head(tmp_path):
    base = save_head(tmp_path / "base", "")
    model = transformers.AutoModelForSequenceClassification.from_pretrained(base, num_labels=3)
    adapted = peft.get_peft_model(model, peft.LoraConfig(task_type="SEQ_CLS", r=2))
    scramble(torch.nn.ParameterList(weight for weight in adapted.parameters() if weight.requires_grad))
    adapted.eval().save_pretrained(tmp_path / "adapter")
    expected = adapted(**word_pieces()(TEXTS[0], return_tensors="pt")).logits[0].tolist()

    for task in (load(base, adapter_path=str(tmp_path / "adapter")), load(tmp_path / "adapter")):
        (scores,) = ask(task, TEXTS[0], return_all_scores=True, function_to_apply="none")
        assert [score["score"] for score in scores] == close_to(expected)


@pytest.mark.filterwarnings("ignore::UserWarning:peft")
def test_an_adapter_on_a_tied_head_leaves_the_embedding_alone(masked, tmp_path):
    model = transformers.AutoModelForMaskedLM.from_pretrained(masked)
    config = peft.LoraConfig(r=2, target_modules=["decoder"], init_lora_weights=False)
    adapted = peft.get_peft_model(model, config).eval()
    adapted.save_pretrained(tmp_path)
    inputs = word_pieces()(TEXTS[0], return_tensors="pt")
    merged = load(masked, adapter_path=str(tmp_path)).model
    torch.testing.assert_close(merged(**inputs).logits, adapted(**inputs).logits, atol=1e-3, rtol=0)


def test_an_adapter_of_a_model_without_tokens_is_merged(tmp_path):
    config = transformers.ResNetConfig(embedding_size=4, hidden_sizes=[4], depths=[1])
    model = transformers.ResNetForImageClassification(config)
    model.save_pretrained(tmp_path / "base")
    transformers.ViTImageProcessor().save_pretrained(tmp_path / "base")
    lora = peft.LoraConfig(r=2, target_modules=["classifier.1"], init_lora_weights=False)
    adapted, pixels = peft.get_peft_model(model, lora).eval(), torch.ones(1, 3, 32, 32)
    adapted.save_pretrained(tmp_path / "adapter")
    merged = load(tmp_path / "base", adapter_path=str(tmp_path / "adapter")).model
    torch.testing.assert_close(merged(pixels).logits, adapted(pixels).logits)
