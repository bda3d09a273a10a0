"""Reranking, scores and the tokenizer's routes through a real server, judged by the clients and the libraries."""

import json
import re
import signal
from concurrent.futures import ThreadPoolExecutor

import cohere
import numpy
import psutil
import pytest
import torch
import transformers
from sentence_transformers import CrossEncoder, SentenceTransformer

from tests.support.checkpoints import CORPUS, GPT, save_tiny
from tests.support.server import REPOSITORY, Server, write_properties
from tests.support.task_checkpoints import LENGTH, LONG, TEXTS, close_to, save_head

QUERY, DOCUMENTS = "The quick dog", [*TEXTS, "", LONG]
RANK = {"model": "ranker", "query": QUERY, "documents": DOCUMENTS}
TEMPLATE = "{% for message in messages %}{{ message.role }}: {{ message.content }}\n{% endfor %}assistant:"


@pytest.fixture(scope="module")
def store(tmp_path_factory):
    store = tmp_path_factory.mktemp("home") / "models"
    save_head(store / "ranker", "ForSequenceClassification", labels=["score"])
    write_properties(store / "ranker/serving.properties", {"option.dtype": "fp32", "maxWorkers": 1})
    (save_tiny(store / "writer", "gpt2", GPT) / "chat_template.jinja").write_text(TEMPLATE)
    return store


@pytest.fixture(scope="module")
def server(store):
    with Server(store.parent, "-s", store) as server:
        yield server.ready()


@pytest.fixture(scope="module")
def judge(store):
    return CrossEncoder(str(store / "ranker"), device="cpu")


def scores_of(judge, documents=DOCUMENTS, query=QUERY, **options):
    return judge.predict([(query, document) for document in documents], **options).tolist()


def ranked(scores):
    return close_to(sorted(map(list, enumerate(scores)), key=lambda pair: -pair[1]))


def pairs_of(reply):
    return [[result.index, result.relevance_score] for result in reply.results]


def test_coheres_clients_get_the_scores_of_sentence_transformers(server, judge):
    v1, v2 = (
        kind("unused", base_url=server.url, httpx_client=server.client) for kind in (cohere.Client, cohere.ClientV2)
    )
    assert pairs_of(v2.rerank(**RANK)) == ranked(scores_of(judge))
    assert pairs_of(v2.rerank(**RANK, top_n=2)) == ranked(scores_of(judge))[:2]
    cut = v2.rerank(**RANK | {"documents": ["The quick brown fox"]}, max_tokens_per_doc=2)
    assert pairs_of(cut) == ranked(scores_of(judge, ["The quick"]))
    assert cut.meta.tokens.input_tokens == 8

    objects = [{"title": "The fox", "text": text, "id": 7} for text in TEXTS]
    reply = v1.rerank(**RANK | {"documents": objects}, rank_fields=["title", "text"], return_documents=True)
    assert pairs_of(reply) == ranked(scores_of(judge, [f"The fox\n{text}" for text in TEXTS]))
    assert [result.document.text for result in reply.results] == [TEXTS[result.index] for result in reply.results]
    with pytest.raises(cohere.BadRequestError, match="needs a cross-encoder"):
        v2.rerank(**RANK | {"model": "writer"})
    with pytest.raises(cohere.NotFoundError):
        v2.rerank(**RANK | {"model": "absent"})


def test_a_request_without_a_model_goes_to_the_only_cross_encoder_and_its_tokens_are_logged(server):
    reply = server.post({"query": QUERY, "documents": TEXTS}, "/v1/rerank", headers={"x-request-id": "unnamed"}).json()
    assert reply["results"] == server.post(RANK | {"documents": TEXTS}, "/v1/rerank").json()["results"]
    logged = server.wait_for_log(r"id=unnamed (.*)\n")[1]
    assert logged == f"model='ranker' prompt_tokens={reply['usage']['prompt_tokens']}"
    assert "name a model" in server.post({"input": QUERY}, "/v1/embeddings").text


def test_teis_and_vllms_forms(server, judge):
    logits = scores_of(judge, activation_fn=torch.nn.Identity())
    asked = {"model": "ranker", "query": QUERY, "texts": DOCUMENTS, "raw_scores": True, "return_text": True}
    expected = [{"index": index, "score": score, "text": DOCUMENTS[index]} for index, score in ranked(logits)]
    assert server.post(asked | {"truncation_direction": "Right"}, "/rerank").json() == expected
    assert server.post(asked, "/predictions/ranker").json() == expected
    refused = server.post(asked | {"truncate": False}, "/rerank")
    assert (refused.status_code, refused.json()["error_type"]) == (422, "validation")
    assert "`texts[5]` has" in refused.json()["error"]

    def score(**fields):
        return [entry["score"] for entry in server.post({"model": "ranker", **fields}, "/v1/score").json()["data"]]

    assert score(text_1=QUERY, text_2=DOCUMENTS) == close_to(scores_of(judge))
    assert score(queries=[QUERY], documents=DOCUMENTS, use_activation=False) == close_to(logits)
    assert score(text_1=TEXTS[:2], text_2=TEXTS[2:]) == close_to(judge.predict([TEXTS[::2], TEXTS[1::2]]).tolist())
    classified = server.post({"inputs": {"text": QUERY, "text_pair": TEXTS[0]}}, "/predictions/ranker")
    assert classified.json() == close_to([{"label": "score", "score": scores_of(judge)[0]}])


@pytest.mark.parametrize(
    ("path", "document", "message"),
    [
        ("/v2/rerank", RANK | {"documents": []}, "at least one text"),
        ("/v2/rerank", RANK | {"documents": ["a", 3]}, "`documents[1]` must be a string"),
        ("/v2/rerank", RANK | {"documents": ["a"] * 2049}, "the limit is 2048"),
        ("/v2/rerank", RANK | {"query": "\ud800"}, "surrogate"),
        ("/v2/rerank", RANK | {"relevant_spans": {"enabled": True}}, "relevant_spans"),
        ("/v1/rerank", RANK | {"documents": [{"image": "a"}]}, "rank_fields"),
        ("/v1/rerank", RANK | {"max_chunks_per_doc": 4}, "max_chunks_per_doc"),
        ("/v1/rerank", RANK | {"top_n": -1}, "top_n"),
        ("/v1/rerank", {"model": "ranker", "inputs": "a"}, "must have a `query`"),
        ("/v1/score", {"model": "ranker", "text_1": ["a", "b"], "text_2": "c"}, "one for all, or one for each"),
        ("/v1/score", RANK, "`text_1` and `text_2`"),
        *(("/tokenize", {"model": name, "prompt": [1]}, "must be a string") for name in ("ranker", "writer")),
        *(("/tokenize", {"model": name, "prompt": "a", "pad": 1}, "pad") for name in ("ranker", "writer")),
        *(("/detokenize", {"model": name, "tokens": [-1]}, "token id -1") for name in ("ranker", "writer")),
    ],
)
def test_a_bad_request_is_told_why(server, path, document, message):
    reply = server.client.post(path, content=json.dumps(document))
    assert reply.status_code == (400 if path.startswith("/v") else 422)
    assert message in reply.text


def test_calls_that_wait_go_together_with_no_setting(server):
    documents = [RANK | {"documents": [text]} for text in TEXTS * 2] + [RANK | {"top_n": "many"}]
    alone = [server.post(document, "/v2/rerank").json().get("results") for document in documents]
    before, worker = (
        server.metric("batch_size_count", model="ranker"),
        psutil.Process(server.workers("ranker")[0]["pid"]),
    )
    with ThreadPoolExecutor(len(documents)) as threads:
        worker.send_signal(signal.SIGSTOP)
        try:
            replies = threads.map(lambda document: server.post(document, "/v2/rerank"), documents)
            server.wait_for_metric("queue_depth", len(documents) - 1, model="ranker")
        finally:
            worker.send_signal(signal.SIGCONT)
        assert [reply.json().get("results") for reply in replies] == alone
    assert server.metric("batch_size_count", model="ranker") == before + 2


@pytest.mark.parametrize("name", ["ranker", "writer"])
@pytest.mark.parametrize("text", ["Zoë sells 🐚 shells", LONG * 9, ""], ids=["short", "past the context", "empty"])
def test_tokens_are_those_of_the_models_tokenizer(server, store, name, text):
    tokenizer = transformers.AutoTokenizer.from_pretrained(store / name)
    encoding = tokenizer(text, return_offsets_mapping=True)
    ids = encoding["input_ids"]

    def post(path, **fields):
        return server.post({"model": name, **fields}, path).json()

    reply = post("/tokenize", prompt=text, return_token_strs=True)
    assert reply.pop("max_model_len") >= LENGTH
    assert reply == {"count": len(ids), "tokens": ids, "token_strs": tokenizer.convert_ids_to_tokens(ids)}
    bare = post("/tokenize", prompt=text, add_special_tokens=False)
    assert bare["tokens"] == tokenizer.encode(text, add_special_tokens=False)
    assert post("/tokenize", inputs=text, parameters={"max_new_tokens": 3}) == [
        {"id": id, "text": text[start:stop], "start": start, "stop": stop}
        for id, (start, stop) in zip(ids, encoding["offset_mapping"], strict=True)
    ]
    assert post("/detokenize", tokens=ids) == {"prompt": tokenizer.decode(ids, clean_up_tokenization_spaces=False)}


def test_a_chat_is_counted_as_it_would_be_served(server):
    chat = {"model": "writer", "messages": [{"role": "user", "content": CORPUS[0]}]}
    usage = server.post(chat | {"max_tokens": 1}, "/v1/chat/completions").json()["usage"]
    reply = server.post(chat | {"return_token_strs": True}, "/tokenize").json()
    assert reply["count"] == len(reply["token_strs"]) == usage["prompt_tokens"]


@pytest.mark.slow
def test_the_guide_runs_and_its_models_agree_with_sentence_transformers(start, capsys):
    guide, embedder = (REPOSITORY / "docs/retrieval.md").read_text(), "sentence-transformers/all-MiniLM-L6-v2"
    command = re.search("```sh\nrollserve serve (.*)\n", guide)[1].split()
    server, names = start(*command).ready(), {}
    exec(re.search("```python\n(.*?)```", guide, re.DOTALL)[1].replace("http://localhost:8080", server.url), names)
    assert capsys.readouterr().out == re.search("```text\n(.*?)```", guide, re.DOTALL)[1]
    assert server.log.count("without padding") >= 2

    texts = [*names["passages"], *CORPUS, LONG * 5]
    expected = SentenceTransformer(embedder, device="cpu").encode(texts)
    assert (numpy.array(names["embed"](texts)) * expected).sum(1).min() > 0.9999
    reply = server.post({"model": "ranker", "text_1": names["question"], "text_2": texts}, "/v1/score").json()
    judge = CrossEncoder("cross-encoder/ms-marco-MiniLM-L6-v2", device="cpu")
    assert [entry["score"] for entry in reply["data"]] == close_to(scores_of(judge, texts, names["question"]), 5e-3)
