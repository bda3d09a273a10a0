"""The built-in tasks on published models, loaded by hub id as a user's handler would."""

import pytest
import transformers
from PIL import Image
from sentence_transformers import SentenceTransformer

from rollserve_engine.tasks import TaskRequest
from tests.support.checkpoints import CORPUS, DISTILGPT2
from tests.support.task_checkpoints import LONG, ask, body, close_to, load, run

pytestmark = pytest.mark.slow

STORY = (
    "The lighthouse at Port Merrin was built in 1874 by the engineer Augusta Thornwycke. It is thirty-one metres tall, "
    "and its lamp can be seen from nineteen miles away. The last keeper left in 1962, when the light was automated. "
    "Today the tower holds a small museum of shipwrecks."
)
FILLER = "Gulls circle over the harbour while the boats come in. " * 50


def test_embeddings_equal_sentence_transformers():
    name, texts = "sentence-transformers/all-MiniLM-L6-v2", [*CORPUS, STORY, LONG * 3, "", " padded "]
    assert ask(load(name), texts) == close_to(SentenceTransformer(name, device="cpu").encode(texts).tolist(), 1e-6)


def test_answers_equal_those_of_transformers_4():
    """The expected values are from the question-answering pipeline of transformers 4.46.3."""

    def answer(text, score, context=STORY):
        return {"score": score, "start": context.index(text), "end": context.index(text) + len(text), "answer": text}

    results = run(
        load("distilbert/distilbert-base-cased-distilled-squad"),
        body({"question": "Who built the lighthouse?", "context": STORY}),
        body({"question": "When did the last keeper leave?", "context": FILLER + STORY}),
        body({"question": "How tall is it?", "context": STORY}, top_k=2),
        body(
            {"question": "What does the tower hold?", "context": STORY},
            max_seq_len=40,
            doc_stride=12,
            handle_impossible_answer=True,
        ),
    )
    assert results == close_to(
        [
            [answer("Augusta Thornwycke", 0.94617)],
            [answer("1962", 0.97016, FILLER + STORY)],
            [[answer("thirty-one metres", 0.65830), answer("thirty-one metres tall", 0.31902)]],
            [answer("a small museum of shipwrecks", 0.51494)],
        ]
    )


def test_t5_gives_the_texts_of_transformers_4():
    """The expected values are from the pipelines of transformers 4.46.3."""
    name, text = "google-t5/t5-small", "The house is small."
    summary = (
        "the lighthouse at port Merrin was built in 1874 by the engineer . it is thirty-one metres tall, "
        "and its lamp can be seen from nineteen miles away ."
    )
    assert ask(load(name, task="summarization"), [STORY, text], max_length=40)[0] == {"summary_text": summary}
    assert ask(load(name, task="translation_en_to_de"), text) == [{"translation_text": "Das Haus ist klein."}]
    steps = load(name, enable_streaming="true").stream(TaskRequest(body(f"translate English to French: {text}")))
    assert "".join(piece for (piece,) in steps) == "La maison est petite."


@pytest.mark.parametrize(
    ("task", "name", "inputs", "parameters"),
    [
        ("text-generation", DISTILGPT2, CORPUS, {"max_new_tokens": 12, "do_sample": False}),
        ("image-classification", "microsoft/resnet-50", [Image.effect_mandelbrot((300, 200), (-2, -1, 1, 1), 30)], {}),
    ],
)
def test_results_equal_the_pipelines(task, name, inputs, parameters):
    expected = transformers.pipeline(task, name, device="cpu")(inputs, **parameters)
    if task == "text-generation":
        expected = [only for (only,) in expected]
    assert ask(load(name), inputs, **parameters) == close_to(expected)
