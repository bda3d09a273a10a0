"""The built-in tasks through a real server, against the same tasks in process."""

import re
from concurrent.futures import ThreadPoolExecutor

import numpy
import openai
import pytest

from tests.support.checkpoints import GPT, save_tiny
from tests.support.server import REPOSITORY, Server, records, write_properties
from tests.support.task_checkpoints import LONG, TEXTS, ask, body, close_to, load, save_head

# A request waits for a second one for longer than a test may run, so both calls of a pair are in one batch.
IN_PAIRS = {"batch_size": 2, "max_batch_delay": 600_000}


@pytest.fixture(scope="module")
def store(tmp_path_factory):
    store = tmp_path_factory.mktemp("home") / "models"
    generator = save_tiny(store / "generator", "gpt2", GPT | {"tie_word_embeddings": False})
    write_properties(
        generator / "serving.properties", {"option.rolling_batch": "disable", "option.enable_streaming": "true"}
    )
    # As all-mpnet-base-v2 does, it names the head that it was first trained with.
    embedder = save_head(store / "embedder", "ForMaskedLM")
    (embedder / "modules.json").write_text('[{"path": "1_Pooling", "type": "sentence_transformers.models.Pooling"}]')
    (embedder / "1_Pooling").mkdir()
    (embedder / "1_Pooling/config.json").write_text('{"pooling_mode": "cls"}')
    write_properties(embedder / "serving.properties", {"option.dtype": "fp32"})
    classifier = save_head(store / "classifier", "ForSequenceClassification", labels=["bad", "good"])
    write_properties(classifier / "serving.properties", IN_PAIRS)
    return store


@pytest.fixture(scope="module")
def server(store):
    with Server(store.parent, "-s", store) as server:
        yield server.ready()


def openai_client(server):
    return openai.OpenAI(base_url=f"{server.url}/v1", api_key="unused", max_retries=0, http_client=server.client)


def test_two_concurrent_calls_are_one_batch_and_get_their_own_answers(server, store):
    def post_together(*documents):
        with ThreadPoolExecutor() as threads:
            return list(threads.map(lambda document: server.post(document, "/predictions/classifier"), documents))

    task = load(store / "classifier")
    first, second = post_together(body(TEXTS), body(TEXTS[2], top_k=2))
    assert first.json() == close_to(ask(task, TEXTS))
    assert second.json() == close_to(ask(task, TEXTS[2], top_k=2))

    good, bad = post_together(body(TEXTS), body(LONG))
    assert good.json() == close_to(first.json())
    assert bad.status_code == 424
    assert "182 tokens, but the model reads at most 64" in bad.json()["error"]


def test_a_stream_joins_to_the_plain_reply(server, store):
    document = body(TEXTS[:2], max_new_tokens=9)
    whole = server.post(document | {"stream": False}, "/predictions/generator").json()
    streamed = server.post(document, "/predictions/generator")

    assert whole == ask(load(store / "generator"), TEXTS[:2], max_new_tokens=9)
    assert streamed.headers["content-type"].startswith("application/jsonlines")
    steps = [line["outputs"] for line in records(streamed)]
    assert len(steps) == 9
    assert ["".join(pieces) for pieces in zip(TEXTS[:2], *steps, strict=True)] == [r["generated_text"] for r in whole]
    refused = server.post(body("a", top_p=2), "/predictions/generator")
    assert (refused.status_code, "`top_p`" in refused.json()["error"]) == (424, True)


def test_openais_client_gets_embeddings_and_errors(server, store):
    client, vectors = openai_client(server), ask(load(store / "embedder"), TEXTS)
    assert server.post(body(TEXTS), "/predictions/embedder").json() == close_to(vectors)

    for options in ({}, {"encoding_format": "float"}):  # By default the client asks for base64.
        reply = client.embeddings.create(model="embedder", input=TEXTS, **options)
        assert [entry.embedding for entry in reply.data] == close_to(vectors)
        assert reply.model == "embedder"
    with pytest.raises(openai.BadRequestError, match="from 1 to 32") as refusal:
        client.embeddings.create(model="embedder", input="a", dimensions=33)
    assert refusal.value.type == "invalid_request_error"
    with pytest.raises(openai.BadRequestError, match="not embeddings"):
        client.embeddings.create(model="generator", input="a")


@pytest.mark.slow
def test_the_example_serves_sentence_transformers_vectors(start, capsys):
    from sentence_transformers import SentenceTransformer

    example, texts = REPOSITORY / "examples/embeddings", ["A cat sleeps.", "A kitten naps."]
    server, readme = start("-s", example).ready(), (example / "README.md").read_text()
    expected = SentenceTransformer("sentence-transformers/all-MiniLM-L6-v2", device="cpu").encode(texts)

    reply = server.client.post("/invocations", content=re.search("-d '(.*)'", readme)[1])
    assert numpy.array(reply.json()) == pytest.approx(expected, abs=1e-3)
    names = {}
    exec(re.search("```python\n(.*?)```", readme, re.DOTALL)[1].replace("http://localhost:8080", server.url), names)
    assert numpy.array([entry.embedding for entry in names["reply"].data]) == pytest.approx(expected, abs=1e-3)
    assert capsys.readouterr().out.endswith("384\n")
