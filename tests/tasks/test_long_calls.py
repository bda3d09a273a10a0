"""A long call of a built-in task outlives predict_timeout, lets others through, and stops if its client leaves."""

import json
from concurrent.futures import ThreadPoolExecutor

import pytest

from rollserve_engine.tasks.packed.forward import FLAT_TOKENS
from rollserve_engine.tasks.progress import progress_reported_to
from tests.support.checkpoints import GPT, save_tiny
from tests.support.server import Server, records, wait_until, write_properties
from tests.support.task_checkpoints import TEXTS, ask, body, close_to, load, save_head

PREDICT_TIMEOUT, FORWARD_SECONDS = 3, 0.2
# The checkpoint's own code logs each forward's rows, and takes as long as a file says.
PACED = """
import pathlib, time, transformers

def pace(module, given):
    with open({log!r}, "a") as log:
        print(given[0].numel(), file=log)
    time.sleep(float(pathlib.Path({seconds!r}).read_text() or 0))

class Model(transformers.{base}):
    def __init__(self, config):
        super().__init__(config)
        self.get_input_embeddings().register_forward_pre_hook(pace)
"""


class Paced:
    def __init__(self, path, auto_class, base, properties):
        self.task, self._log, self._seconds = load(path), path.parent.parent / f"{path.name}.log", path / "seconds"
        (path / "own.py").write_text(PACED.format(log=str(self._log), seconds=str(self._seconds), base=base))
        config = json.loads((path / "config.json").read_text()) | {"auto_map": {auto_class: "own.Model"}}
        (path / "config.json").write_text(json.dumps(config))
        write_properties(path / "serving.properties", {"option.trust_remote_code": "true", **properties})
        self.start_log(0)

    def start_log(self, seconds=FORWARD_SECONDS):
        self._log.write_text("")
        self.pace(seconds)

    def pace(self, seconds):
        self._seconds.write_text(str(seconds))

    @property
    def forwards(self):
        return list(map(int, self._log.read_text().split()))


@pytest.fixture(scope="module")
def store(tmp_path_factory):
    return tmp_path_factory.mktemp("home") / "models"


@pytest.fixture(scope="module")
def embedder(store):
    return Paced(save_head(store / "embedder", ""), "AutoModel", "BertModel", {"option.dtype": "fp32"})


@pytest.fixture(scope="module")
def generator(store):
    path = save_tiny(store / "generator", "gpt2", GPT | {"tie_word_embeddings": False})
    properties = {"option.rolling_batch": "disable", "option.predict_timeout": PREDICT_TIMEOUT}
    return Paced(path, "AutoModelForCausalLM", "GPT2LMHeadModel", properties)


@pytest.fixture(scope="module")
def server(store, embedder, generator):
    with Server(store.parent, "-s", store, variables={"HF_MODULES_CACHE": str(store.parent / "modules")}) as server:
        yield server.ready()


def embed(server, texts):
    reply = server.post({"model": "embedder", "input": texts}, "/v1/embeddings")
    return [entry["embedding"] for entry in reply.json()["data"]]


def generate(server, document):
    return server.post(document, "/predictions/generator")


def test_a_single_input_runs_between_the_forwards_of_large_requests(server, embedder):
    embedder.start_log()
    with ThreadPoolExecutor() as threads:
        large = [threads.submit(embed, server, TEXTS * 480) for _ in range(2)]
        wait_until(lambda: embedder.forwards)
        single = embed(server, TEXTS[2])
        assert not any(future.done() for future in large)
        embedder.pace(0)
        expected = ask(embedder.task, TEXTS)
        assert single == close_to(expected[2:3])
        assert [future.result()[-4:] for future in large] == close_to([expected] * 2)
    lengths = [len(embedder.task.tokenizer.encode(text)) for text in TEXTS]
    assert lengths[2] in embedder.forwards[1:-1]
    assert max(embedder.forwards) <= FLAT_TOKENS
    assert sum(embedder.forwards) == 2 * 480 * sum(lengths) + lengths[2]  # None is padding.


def test_a_beam_search_outlives_the_timeout_while_others_take_turns_and_keep_their_texts(server, generator):
    steps, sampled = int(PREDICT_TIMEOUT / FORWARD_SECONDS) + 1, {"num_beams": 2, "do_sample": True, "ignore_eos": True}
    long, short = (
        body(TEXTS[0], max_new_tokens=steps, seed=1, **sampled),
        body("a", max_new_tokens=2, seed=2, **sampled),
    )
    streamed, (worker,) = body("The", max_new_tokens=2, return_full_text=True), server.workers("generator")
    generator.start_log()
    with ThreadPoolExecutor() as threads:
        first = threads.submit(generate, server, long)
        wait_until(lambda: generator.forwards)
        second, lines = generate(server, short), records(generate(server, streamed | {"stream": True}))
        assert not first.done()
        for reply, document in ((first.result(), long), (second, short)):
            assert reply.json() == ask(generator.task, document["inputs"], **document["parameters"])
    (whole,) = ask(generator.task, "The", max_new_tokens=2)
    assert "".join(line["outputs"][0] for line in lines) == whole["generated_text"]
    assert server.workers("generator")[0]["pid"] == worker["pid"]


@pytest.mark.parametrize("parameters", [{}, {"num_beams": 2, "stream": True}])
def test_a_client_that_leaves_stops_its_generation(server, generator, parameters):
    generator.start_log()
    with server.send_raw(body("a", max_new_tokens=200, ignore_eos=True, **parameters), "/predictions/generator"):
        wait_until(lambda: generator.forwards)
    wait_until(lambda: not any(model["running"] for model in server.client.get("/console/overview").json()["models"]))
    assert len(generator.forwards) < 100


def test_a_generation_that_gets_stuck_is_still_killed(server, generator):
    generator.start_log()
    with ThreadPoolExecutor() as threads:
        reply = threads.submit(generate, server, body("a", max_new_tokens=200, ignore_eos=True))
        wait_until(lambda: len(generator.forwards) > 2)
        generator.pace(600)
        assert reply.result().status_code == 503
    assert "option.predict_timeout" in reply.result().text


def test_many_windows_report_progress_between_their_forwards(tmp_path):
    task, reports = load(save_head(tmp_path, "ForQuestionAnswering")), []
    with task.model.register_forward_hook(lambda *_: reports.append("forward")), progress_reported_to(reports.append):
        ask(task, {"question": "Who?", "context": "The dog sleeps. " * 500}, max_seq_len=32)
    assert reports[reports.index("forward") :][:3] == ["forward", True, "forward"]


def test_a_model_that_keeps_a_generations_state_in_itself_is_not_interrupted(generator):
    def may_yield():
        generator.task._generator.probe()
        reports = []
        with progress_reported_to(reports.append):
            ask(generator.task, "a", max_new_tokens=1)
        return reports

    last_prompt = []

    def remember(_, given, output):
        if given[0].shape[1] > 1:
            last_prompt[:] = [output[:, :1]]
        return output + last_prompt[0]

    with generator.task.model.get_input_embeddings().register_forward_hook(remember):
        assert may_yield() == [False]
    assert may_yield() == [True]
