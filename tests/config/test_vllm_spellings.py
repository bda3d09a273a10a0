"""vLLM's engine arguments, as people write them in a properties file."""

import json

import pytest

from rollserve.config.properties import ConfigError
from tests.planning.test_planner import planner
from tests.support.origins import CHECKPOINT, write_files


@pytest.mark.parametrize(
    ("text", "tokens"),
    [("32k", 32_000), ("32K", 32_768), ("1M", 1 << 20), ("1m", 10**6), ("8.2k", 8200), ("-1", None), ("auto", None)],
)
def test_counts_of_tokens(load, text, tokens):
    config = load(f"option.max_model_len={text}\noption.max_num_batched_tokens={text}")
    assert (config.settings.max_model_len, config.settings.prefill_tokens, config.warnings) == (tokens, tokens, [])


@pytest.mark.parametrize(
    ("text", "images"),
    [("image=4", 4), ("image=0,video=2", 0), ('{"image": 3}', 3), ('{"image": {"count": 5}}', 5), ("video=0", 16)],
)
def test_limits_of_images(load, text, images):
    assert load(f"option.limit_mm_per_prompt={text}").settings.max_images == images


@pytest.mark.parametrize("text", ["images=4", "image=-1", '{"image": 1.5}', "{image: 2}", "[4]"])
def test_what_is_no_limit_of_images(load, text):
    with pytest.raises(ConfigError, match="limit_mm_per_prompt must be a limit such as image=4"):
        load(f"option.limit_mm_per_prompt={text}")


@pytest.mark.parametrize("text", ["0", "-2", "0k", "32kb", "k", "1.5"])
def test_what_is_no_count(load, text):
    with pytest.raises(ConfigError, match="max_model_len must be a whole number"):
        load(f"option.max_model_len={text}")


@pytest.mark.parametrize(
    ("lines", "architecture", "task", "mode"),
    [
        ("option.task=generate", "LlamaForCausalLM", "text-generation", "rolling"),
        ("option.task=generate", "T5ForConditionalGeneration", "text2text-generation", "rolling"),
        ("option.task=auto\noption.convert=none", "LlamaForCausalLM", "text-generation", "rolling"),
        ("option.runner=generate", "LlamaForCausalLM", "text-generation", "rolling"),
        ("option.task=score", "BertForSequenceClassification", "text-classification", "plain"),
        ("option.task=score", "BertModel", "text-embedding", "plain"),
        ("option.task=classify", "BertForSequenceClassification", "text-classification", "plain"),
        ("option.task=reward", "LlamaForSequenceClassification", "text-classification", "plain"),
        ("option.runner=pooling", "LlamaForCausalLM", "text-embedding", "plain"),
        ("option.runner=pooling", "BertForSequenceClassification", "text-classification", "plain"),
        ("option.runner=pooling\noption.convert=embed", "BertForSequenceClassification", "text-embedding", "plain"),
    ],
)
def test_tasks(tmp_path, lines, architecture, task, mode):
    family = "t5" if architecture.startswith("T5") else "llama"
    config = {"model_type": family, "architectures": [architecture], "is_encoder_decoder": family == "t5"}
    write_files(tmp_path, CHECKPOINT | {"config.json": json.dumps(config), "serving.properties": lines})
    plan = planner(tmp_path).check()
    assert (plan.findings, plan.handling.task, plan.handling.mode) == ([], task, mode)
    assert (plan.config.settings.runner, "task" in plan.config.settings.given) == ("auto", True)
