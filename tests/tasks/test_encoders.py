"""The tasks that need one forward, against transformers' own pipelines."""

import base64
import io
import json

import pytest
import torch
import transformers
from PIL import Image

from djl_python import Input
from djl_python.huggingface import HuggingFaceService
from rollserve_engine.runners.vision import image_files
from tests.support.checkpoints import GPT, byte_level_tokenizer
from tests.support.task_checkpoints import (
    BERT,
    LENGTH,
    LONG,
    TEXTS,
    Forwards,
    ask,
    assert_fails_alone,
    body,
    close_to,
    load,
    run,
    save_head,
    scramble,
)

NLI = ["contradiction", "neutral", "entailment"]
HEADS = {
    "text-classification": ("ForSequenceClassification", NLI),
    "zero-shot-classification": ("ForSequenceClassification", NLI),
    "token-classification": ("ForTokenClassification", ["O", "B-PER", "I-PER", "B-LOC"]),
    "question-answering": ("ForQuestionAnswering", None),
    "fill-mask": ("ForMaskedLM", None),
    "feature-extraction": ("", None),
}
MASKED = ["The [MASK] sleeps.", "She sells [MASK] shells by the [MASK] shore", "[MASK]"]
QUESTION = {"question": "who sleeps", "context": TEXTS[1]}
GOOD = {
    "text-classification": body(TEXTS),
    "zero-shot-classification": body(TEXTS[:2], candidate_labels=["dog", "sea shore"]),
    "token-classification": body(TEXTS),
    "question-answering": body(QUESTION),
    "fill-mask": body(MASKED),
    "feature-extraction": body(TEXTS[:2]),
}


@pytest.fixture(scope="module")
def paths(tmp_path_factory):
    return {
        name: save_head(tmp_path_factory.mktemp("m"), head, labels=labels) for name, (head, labels) in HEADS.items()
    }


@pytest.fixture(scope="module")
def tasks(paths):
    return {name: load(path, task=name) for name, path in paths.items()}


PIPELINE_CASES = {
    "text-classification": [
        (TEXTS, {}),
        (TEXTS, {"top_k": 2}),
        (TEXTS, {"top_k": None, "function_to_apply": "sigmoid"}),
        ([{"text": TEXTS[0], "text_pair": TEXTS[2]}, {"text": TEXTS[1]}, ""], {"function_to_apply": "none"}),
        ([LONG, TEXTS[0]], {"truncation": True}),
        ([LONG, TEXTS[0]], {"truncation": True, "max_length": 9}),
    ],
    "zero-shot-classification": [
        (TEXTS, {"candidate_labels": ["dog", "sea shore", "server"]}),
        ([LONG, TEXTS[0]], {"candidate_labels": "dog, fox", "multi_label": True, "hypothesis_template": "A {}."}),
        (TEXTS, {"candidate_labels": ["dog"]}),
    ],
    "token-classification": [
        ([*TEXTS, ""], {}),
        (TEXTS, {"ignore_labels": []}),
        ([LONG, TEXTS[0]], {"aggregation_strategy": "simple"}),
        (TEXTS, {"aggregation_strategy": "average", "ignore_labels": ["LOC"]}),
        ([LONG, TEXTS[0]], {"aggregation_strategy": "first", "stride": 10}),
    ],
    "fill-mask": [
        (MASKED, {}),
        (MASKED, {"top_k": 2, "targets": ["dog", "fox", "unheard"]}),
        ([f"[MASK] {LONG}", MASKED[0]], {"tokenizer_kwargs": {"truncation": True}}),
    ],
    "feature-extraction": [(TEXTS, {}), ([LONG, TEXTS[0]], {"truncation": True})],
}


@pytest.mark.parametrize("name", PIPELINE_CASES)
def test_requests_with_different_parameters_share_forwards_and_get_the_pipelines_results(name, paths, tasks):
    pipeline, cases = transformers.pipeline(name, str(paths[name]), device="cpu"), PIPELINE_CASES[name]
    with Forwards(tasks[name].model) as forwards:
        results = run(tasks[name], *(body(inputs, **parameters) for inputs, parameters in cases))

    assert results == [close_to(pipeline(inputs, **parameters)) for inputs, parameters in cases]
    assert len(forwards) == 1


@pytest.mark.parametrize("name", ["text-classification", "token-classification", "fill-mask"])
def test_one_text_is_a_list_of_one(name, tasks):
    assert ask(tasks[name], MASKED[0]) == close_to(ask(tasks[name], MASKED)[:1])


def test_the_older_spellings_still_work(tasks):
    classifier, tagger = tasks["text-classification"], tasks["token-classification"]
    (scores,) = ask(classifier, TEXTS[0], return_all_scores=True)
    assert [score["label"] for score in scores] == NLI
    assert sum(score["score"] for score in scores) == pytest.approx(1)
    assert ask(classifier, [TEXTS[:2]]) == ask(classifier, {"text": TEXTS[0], "text_pair": TEXTS[1]})
    assert ask(tagger, TEXTS, grouped_entities=True) == ask(tagger, TEXTS, aggregation_strategy="simple")


ANY_TASK = [
    (["a"], "must be a JSON object"),
    (None, "must be a JSON object"),
    ({"input_text": "a"}, "no `inputs`"),
    (body([]), "empty list"),
    (body(["a"] * 2049), "2049 entries; the limit is 2048"),
    ({"inputs": "a", "parameters": [1]}, "`parameters` must be a JSON object"),
]


@pytest.mark.parametrize("name", GOOD)
def test_a_misshapen_request_fails_alone(name, tasks):
    good = GOOD[name]
    for bad, message in [
        *ANY_TASK,
        (good | {"inputs": 7}, "`inputs` must be .*, not 7"),
        (good | {"inputs": b"bytes"}, "not a value of type bytes"),
        (good | {"parameters": good["parameters"] | {"topkk": 1}}, f'"topkk" is not a parameter of {name}'),
    ]:
        assert_fails_alone(tasks[name], good, bad, message)


@pytest.mark.parametrize(
    ("name", "bad", "message"),
    [
        ("text-classification", body(["a", LONG]), rf"`inputs\[1\]` has 182 tokens, .* at most {LENGTH}"),
        ("text-classification", body("a" * 1_000_001, truncation=True), "1000001 characters"),
        ("text-classification", body(["a" * 1_000_000] * 7), "7000000 characters"),
        ("text-classification", body("\ud83d"), "surrogate"),
        ("text-classification", body("a", top_k=0), "`top_k` must be a whole number of at least 1"),
        ("text-classification", body("a", function_to_apply="relu"), "one of softmax, sigmoid"),
        ("text-classification", body({"text": "a", "return_tensors": "np"}), "must be a string or"),
        ("zero-shot-classification", body("a"), "no `candidate_labels`"),
        ("zero-shot-classification", body("a", candidate_labels=["a"] * 257), "limit is 256"),
        ("zero-shot-classification", body(["a"] * 17, candidate_labels=["a"] * 256), "4096 passes"),
        ("zero-shot-classification", body("a", candidate_labels=[LONG]), "leaves no room"),
        ("zero-shot-classification", body(LONG, candidate_labels="a", truncation=False), "at most 64"),
        ("zero-shot-classification", body("a", candidate_labels="a", hypothesis_template="{:>9999999999}"), "one {}"),
        ("token-classification", body(LONG, truncation=False), "182 tokens, .* set `stride`"),
        ("token-classification", body(LONG, stride=8), "needs an `aggregation_strategy`"),
        ("token-classification", body(LONG, stride=63, aggregation_strategy="max"), "from 0 to 32"),
        ("fill-mask", body("The dog"), r"no mask token, \[MASK\]$"),
        ("fill-mask", body(f"{LONG} [MASK]", truncation=True), "in its first 64 tokens"),
        ("fill-mask", body(["[MASK]" * 50] * 5, top_k=100), "more than 20000 texts"),
        ("fill-mask", body("[MASK]", targets=[" "]), "has no tokens"),
        ("question-answering", body({"question": "who"}), r"`inputs.context` must be a string, not null"),
        ("question-answering", body({"question": "who", "context": " "}), "context .* has no tokens"),
        ("question-answering", body({"question": LONG, "context": "a"}), "leaves nothing of `max_seq_len`"),
        ("question-answering", body({"question": ["a", "b"], "context": ["c"]}), "2 questions but 1 contexts"),
        ("question-answering", body({"question": "a", "context": LONG * 40}, doc_stride=59), "4096 passes"),
    ],
)
def test_a_bad_request_fails_alone(name, bad, message, tasks):
    assert_fails_alone(tasks[name], GOOD[name], bad, message)


def test_a_request_that_breaks_the_forward_fails_alone(paths):
    task = load(paths["text-classification"])
    alone = ask(task, TEXTS[0])
    task.model.get_input_embeddings().weight[task.tokenizer.convert_tokens_to_ids("fox")] = torch.nan

    good, broken = run(task, body(TEXTS[0]), body("fox"))

    assert good == close_to(alone)
    assert "NaN" in str(broken)


@pytest.mark.parametrize(
    ("model_type", "shape", "options", "expected"),
    [
        ("roberta", BERT, {"pad_token_id": 0}, [3]),
        ("convbert", BERT, {"embedding_size": 32, "conv_kernel_size": 9}, [1, 2]),  # It convolves over padding.
        ("gpt2", GPT, {"pad_token_id": 0}, [3]),
        ("gpt2", GPT, {}, [1, 1, 1]),  # Without a padding id it refuses a batch.
    ],
)
def test_a_model_shares_only_as_far_as_that_changes_nothing(model_type, shape, options, expected, tmp_path):
    tokenizer = byte_level_tokenizer()
    path = save_head(tmp_path, "ForSequenceClassification", model_type, shape, NLI, tokenizer, **options)
    task, texts = load(path), [TEXTS[0], TEXTS[1], TEXTS[0]]
    with Forwards(task.model) as forwards:
        result = ask(task, texts, top_k=None)

    assert result == close_to(transformers.pipeline("text-classification", str(path), device="cpu")(texts, top_k=None))
    assert forwards == expected
    assert ask(task, LONG * 20, truncation=True)  # RoBERTa has fewer positions than its config says.


def every_answer(task, question, context, longest):
    """By brute force over one window, as {(start, end): score}."""
    encoding = task.tokenizer(question, context, return_tensors="pt")
    output = task.model(**encoding)
    inside = [position for position, owner in enumerate(encoding.sequence_ids()) if owner == 1]
    starts, ends = (logits[0, [0, *inside]].softmax(0).tolist() for logits in output.to_tuple())
    answers = {(0, 0): starts[0] * ends[0]}
    for first in range(len(inside)):
        for last in range(first, min(first + longest, len(inside))):
            span = (encoding.token_to_chars(inside[first]).start, encoding.token_to_chars(inside[last]).end)
            answers[span] = starts[first + 1] * ends[last + 1]
    return answers


def test_answers_are_the_likeliest_spans(tasks):
    task, context = tasks["question-answering"], TEXTS[2]
    expected = sorted(every_answer(task, "who", context, 3).items(), key=lambda item: -item[1])

    (answers,) = ask(
        task,
        {"question": "who", "context": context},
        top_k=100,
        max_answer_len=3,
        align_to_words=False,
        handle_impossible_answer=True,
    )

    assert answers == close_to(
        [{"score": score, "start": start, "end": end, "answer": context[start:end]} for (start, end), score in expected]
    )
    (whole_words,) = ask(task, {"question": "who", "context": context}, top_k=100, max_answer_len=1)
    assert sorted(answer["answer"] for answer in whole_words) == sorted(context.split())


def test_a_long_context_is_read_in_overlapping_windows(tasks):
    task, words = (
        tasks["question-answering"],
        [word for word in " ".join(TEXTS[1::2] * 2).split() if word.isalpha()][:30],
    )
    # The question and the special tokens take 4 of the 16, and each word is one token.
    parts = [(len(" ".join([*words[:first], ""])), " ".join(words[first : first + 12])) for first in (0, 9, 18)]
    score, start, end = max(
        (score, start + offset, end + offset)
        for offset, part in parts
        for (start, end), score in every_answer(task, "dog", part, 15).items()
        if end
    )

    with Forwards(task.model) as forwards:
        (answer,) = ask(task, {"question": "dog", "context": " ".join(words)}, max_seq_len=16, doc_stride=3)

    assert answer == close_to({"score": score, "start": start, "end": end, "answer": " ".join(words)[start:end]})
    assert forwards == [3]


def test_questions_come_in_several_shapes(tasks):
    task, other = tasks["question-answering"], {"question": "what jumps", "context": QUESTION["context"]}
    expected = close_to([*ask(task, QUESTION), *ask(task, other)])

    assert ask(task, [QUESTION, other]) == expected
    assert ask(task, QUESTION | {"question": [QUESTION["question"], other["question"]]}) == expected
    assert run(task, QUESTION) == [expected[:1]]


def encoded(image, format="PNG"):
    file = io.BytesIO()
    image.save(file, format)
    return file.getvalue()


PICTURES = [Image.effect_mandelbrot((50, 40), (-2, -1, 1, 1), 20), Image.new("RGBA", (30, 70), "teal")]


@pytest.fixture(scope="module")
def vision_path(tmp_path_factory):
    path = tmp_path_factory.mktemp("vision")
    config = transformers.ViTConfig(**BERT, image_size=16, patch_size=8, num_labels=7)
    scramble(transformers.ViTForImageClassification(config)).save_pretrained(path)
    (path / "preprocessor_config.json").write_text('{"image_processor_type": "ViTImageProcessor", "size": 16}')
    return path


def test_images_come_as_pictures_bytes_or_base64(vision_path):
    task, pipeline = load(vision_path), transformers.pipeline("image-classification", str(vision_path), device="cpu")
    first, second = (base64.encodebytes(encoded(picture)).decode() for picture in PICTURES)
    with Forwards(task.model) as forwards:
        results = run(
            task,
            body(PICTURES),
            body(bytearray(encoded(PICTURES[0])), top_k=2),
            body([first, f"data:image/png;base64,{second}"], function_to_apply="sigmoid"),
        )

    expected = [pipeline(PICTURES), pipeline(PICTURES[:1], top_k=2), pipeline(PICTURES, function_to_apply="sigmoid")]
    assert results == close_to(expected)
    assert forwards == [5]


def test_the_built_in_handler_takes_an_image_as_the_body(vision_path):
    service, request = HuggingFaceService(), Input()
    service.initialize({"model_id": str(vision_path), "device_id": "-1"})
    request.properties["Content-Type"] = "image/png"
    request.content.add("data", encoded(PICTURES[0]))
    reply = service.inference(request)
    assert json.loads(reply.content.value_at(0)) == close_to(ask(load(vision_path), PICTURES[0]))


def test_a_bad_image_fails_alone(vision_path, tmp_path, monkeypatch):
    task, file = load(vision_path), tmp_path / "picture.png"
    PICTURES[0].save(file)
    monkeypatch.setattr(image_files, "MAX_PIXELS", 10_000)
    for bad, message in [
        (str(file), "a URL or a path is never opened"),
        (file.as_uri(), "a URL or a path is never opened"),
        (b"not an image", "not an image in one of the formats"),
        (encoded(PICTURES[0], "EPS"), "not an image in one of the formats"),
        (Image.open(io.BytesIO(encoded(PICTURES[0], "EPS"))), "not an image in one of the formats"),
        (encoded(PICTURES[0])[:-100], "cannot be decoded"),
        (encoded(Image.new("1", (101, 100))), "101 by 100 pixels"),
        (encoded(Image.new("1", (1, 101))), "100 times the other"),
        ([PICTURES[0]] * 65, "limit is 64"),
        ({"url": "x"}, "must be an image in base64"),
    ]:
        assert_fails_alone(task, body(PICTURES[0]), body(bad), message)
