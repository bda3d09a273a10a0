"""Chats with images on tiny checkpoints of each family, against transformers' processors and `generate()`."""

import json
import threading
from dataclasses import replace
from unittest import mock

import pytest
import safetensors.torch
import torch
import transformers

from rollserve_engine.generation.backend import LoadError
from rollserve_engine.generation.engine import Engine
from rollserve_engine.generation.input_processor import InvalidPrompt, tokenize_request
from rollserve_engine.metadata.vision import IMAGE_TYPES
from rollserve_engine.protocol.generate import (
    ChatPrompt,
    Failed,
    Generate,
    GeneratedToken,
    Preempted,
    PromptImage,
    Tokenize,
)
from rollserve_engine.protocol.sampling_params import SamplingParams
from rollserve_engine.runners.vision import families, tower
from rollserve_engine.schemas.chat.images import MARK
from tests.support.in_process import load, run_steps, tokens_of
from tests.support.vision import WITH_IMAGES, as_file, picture, save_vision_language

QUICK = ("idefics3", "gemma3", "gemma4", "mistral3", "qwen3_vl", "qwen3_5")
KINDS = [pytest.param(kind, marks=() if kind in QUICK else pytest.mark.slow) for kind in IMAGE_TYPES]
WIDE, TALL, OTHER = picture(1), picture(2, (24, 60)), picture(3)
QUESTION = f"The quick brown fox {MARK} jumps over{MARK}\nthe lazy dog, and the dog sleeps on."
GREEDY = SamplingParams(10, ignore_eos=True)


def job(backend, id, text, pictures, parameters=GREEDY):
    images = [PromptImage(f"image {index}", as_file(one)) for index, one in enumerate(pictures)]
    chat = ChatPrompt(json.dumps({"messages": [{"role": "user", "content": text}]}), images=images)
    answer = tokenize_request(Tokenize(id, [chat], parameters), backend)
    images = [replace(placed, data=given.data) for placed, given in zip(answer.images, images, strict=True)]
    return Generate(id, answer.prompt_ids[0], parameters, images=images)


def scores(events, id):
    return [(one.token_id, one.logprob) for one in events if isinstance(one, GeneratedToken) and one.id == id]


def alone(backend, request):
    engine = Engine(backend, 1, prefix_caching=False)
    engine.add(request)
    return scores(run_steps(engine), request.id)


def processor_of(directory, kind):
    """transformers' own, without its parts for video, which need torchvision. Pixtral's needs that throughout."""
    _, tokens, _ = WITH_IMAGES[kind]
    named = {f"{name}_token": token for name, token in tokens.items()}
    named |= dict.fromkeys(("audio_token", "boa_token", "eoa_token", "pad_token"), "<|endoftext|>")
    parts = {
        "tokenizer": transformers.AutoTokenizer.from_pretrained(directory, extra_special_tokens=named),
        "image_processor": transformers.AutoImageProcessor.from_pretrained(directory),
    }
    with (
        mock.patch.object(transformers.ProcessorMixin, "check_argument_for_proper_class"),
        mock.patch("transformers.models.smolvlm.processing_smolvlm.num2words", str),
        mock.patch.dict("sys.modules", {"transformers.models.pixtral.image_processing_pixtral": mock.Mock()}),
    ):
        from transformers.models.pixtral.processing_pixtral import PixtralProcessor

        own = {
            "idefics3": (transformers.Idefics3Processor, {"image_seq_len": 16}),
            "smolvlm": (transformers.SmolVLMProcessor, {"image_seq_len": 16, "video_processor": None}),
            "gemma3": (transformers.Gemma3Processor, {"image_seq_length": 16}),
            "gemma4": (transformers.Gemma4Processor, {"video_processor": None, "feature_extractor": None}),
            "mistral3": (PixtralProcessor, {"patch_size": 4, "spatial_merge_size": 2}),
        }
        processor, options = own.get(kind, (transformers.Qwen3VLProcessor, {}))
        return processor(**parts, **options)


def test_every_type_that_takes_images_has_a_family():
    assert set(IMAGE_TYPES) == families.FAMILIES.keys() == WITH_IMAGES.keys()


@pytest.mark.parametrize("kind", KINDS)
def test_two_images_give_transformers_prompt_and_answer(tmp_path, kind, monkeypatch):
    monkeypatch.setitem(tower.PIECE, "cpu", 1)
    model = save_vision_language(tmp_path, kind)
    backend = load(tmp_path, prefill_tokens=7)
    request = job(backend, 0, QUESTION, [WIDE, TALL])

    text = f"user: {QUESTION.replace(MARK, WITH_IMAGES[kind][2])}assistant:"
    inputs = processor_of(tmp_path, kind)(text=[text], images=[[WIDE, TALL]], return_tensors="pt")
    assert request.prompt_ids == inputs["input_ids"][0].tolist()
    options = {"output_logits": True, "return_dict_in_generate": True, "eos_token_id": None}
    expected = torch.cat(model.generate(**inputs, max_new_tokens=10, do_sample=False, **options).logits).log_softmax(1)
    tokens, logprobs = zip(*alone(backend, request), strict=True)
    assert list(tokens) == expected.argmax(1).tolist()
    torch.testing.assert_close(torch.tensor(logprobs), expected.amax(1), atol=5e-4, rtol=0)


@pytest.mark.parametrize(
    ("kind", "options"),
    [("gemma3", {"cache_tokens": 128}), ("gemma4", {"int8": True}), ("qwen3_vl", {}), ("qwen3_5", {"int4": True})],
)
def test_the_same_bits_under_load_and_another_image_never_matches(tmp_path, kind, options):
    save_vision_language(tmp_path, kind, torch.bfloat16)
    backend = load(tmp_path, **{"prefill_tokens": 11, "cache_tokens": 208} | options)
    sampling = SamplingParams(50, temperature=1.0, seed=1, ignore_eos=True)
    asked = [(f"{MARK} What is it?", [WIDE]), ("No image.", []), (f"{MARK} What is it?", [OTHER])]
    asked += [(f"{MARK} Why?", [WIDE]), (f"And {MARK}", [TALL])]
    requests = [job(backend, id, *one, sampling) for id, one in enumerate(asked)]
    assert requests[0].prompt_ids == requests[2].prompt_ids
    engine = Engine(backend, 5)
    for request in requests:
        engine.add(request)
    events = run_steps(engine)
    assert any(isinstance(event, Preempted) for event in events)
    expected = [alone(backend, request) for request in requests]
    assert [scores(events, request.id) for request in requests] == expected
    assert expected[0] != expected[2]
    assert alone(backend, replace(requests[0], replay=[token for token, _ in expected[0][:9]])) == expected[0][9:]


@pytest.fixture(scope="module")
def directory(tmp_path_factory):
    save_vision_language(directory := tmp_path_factory.mktemp("idefics3"), "idefics3")
    return directory


@pytest.fixture(scope="module")
def backend(directory):
    return load(directory)


def test_an_image_is_encoded_once_for_each_salt(backend):
    engine = Engine(backend, 4)

    def ask(text, **options):
        engine.add(job(backend, 0, text, [WIDE], replace(GREEDY, **options)))
        run_steps(engine)
        return encode.call_count, engine.take_status().prefix_hit_tokens

    with mock.patch.object(backend.images, "encode", wraps=backend.images.encode) as encode:
        assert ask(f"{MARK}What is it?") == (1, 0)
        assert ask(f"{MARK}Why?") == (1, 96)
        assert ask(f"Again: {MARK}") == (1, 0)
        assert ask(f"{MARK}Why?", cache_salt="mine") == (2, 0)


def test_streams_go_on_while_an_image_is_encoded_and_a_cancelled_one_stops(backend, monkeypatch):
    engine, ended = Engine(backend, 4), threading.Event()

    def endless(image, pause):
        try:
            while True:
                pause()
        finally:
            ended.set()

    monkeypatch.setattr(backend.images, "encode", endless)
    engine.add(job(backend, 0, MARK, [WIDE]))
    engine.add(job(backend, 2, MARK, [WIDE]))  # It waits for the first one's blocks.
    engine.add(job(backend, 1, "No image.", []))
    assert len(tokens_of(run_steps(engine, 12), 1)) == 10
    engine.cancel(0)
    assert not ended.is_set()
    engine.cancel(2)
    assert ended.wait(30)


def test_a_tower_that_fails_on_one_image_fails_no_other_request(backend):
    engine, good, bad = Engine(backend, 4), job(backend, 0, MARK, [WIDE]), job(backend, 1, MARK, [TALL])
    bad.images[0].data = b"changed on the way"
    engine.add(bad)
    engine.add(good)
    events = run_steps(engine)
    assert [(one.id, one.message[:23]) for one in events if isinstance(one, Failed)] == [(1, "the vision tower failed")]
    assert scores(events, 0) == alone(backend, good)


@pytest.mark.parametrize(
    ("text", "options", "cause"),
    [
        (f"<image> {MARK}", {}, "a text must not hold <image>"),
        (MARK, {"truncate": 40}, "`truncate` would cut an image"),
        ("The mark is lost.", {}, "shows 0 of the 1 image"),
        (MARK + "dog " * 450, {}, "context holds 512"),
    ],
)
def test_a_prompt_that_does_not_fit_its_images_is_refused(backend, text, options, cause):
    with pytest.raises(InvalidPrompt, match=cause):
        job(backend, 0, text, [WIDE], replace(GREEDY, **options))


def test_the_processor_takes_the_operators_options(directory, backend):
    whole = load(directory, mm_processor_kwargs={"do_image_splitting": False})
    assert [len(job(one, 0, MARK, [WIDE]).images[0].positions) for one in (backend, whole)] == [80, 16]
    with pytest.raises(LoadError, match="does not know 'do_spliting'"):
        load(directory, mm_processor_kwargs={"do_spliting": False})


def strip_tower(directory):
    tensors = safetensors.torch.load((file := directory / "model.safetensors").read_bytes())
    safetensors.torch.save_file({name: one for name, one in tensors.items() if "visual" not in name}, file)


@pytest.mark.parametrize(
    ("kind", "change", "options", "cause"),
    [
        ("llava", None, {}, "only the text of 'llava' is served"),
        ("gemma3", None, {"runner": "flat"}, "only the fused runner takes them"),
        ("gemma3", lambda directory: (directory / "preprocessor_config.json").unlink(), {}, "the image processor"),
        ("qwen3_5", strip_tower, {}, r"lacks \d+ weight.*visual"),
    ],
)
def test_a_model_that_cannot_take_images_serves_text_and_says_why(tmp_path, caplog, kind, change, options, cause):
    save_vision_language(tmp_path, kind)
    if change:
        change(tmp_path)
    backend = load(tmp_path, **options)
    backend.tokenizer.use_chat_template("{{ messages }}")
    assert len(alone(backend, job(backend, 0, "Hello", []))) == 10
    assert "This model takes no images" in caplog.text
    with pytest.raises(InvalidPrompt, match=f"takes no images: .*{cause}"):
        job(backend, 0, MARK, [WIDE])
