"""`--peer NAME=URL`, against a real server that the benchmark did not start."""

import socket

import pytest
import transformers
from click.testing import CliRunner

from benchmarks.__main__ import main
from benchmarks.records import Failure, RunRecords
from tests.benchmarks.test_workloads import WORDS, write_tokenizer
from tests.support.checkpoints import save_tiny
from tests.support.server import Server, write_properties

SIZES = {"hidden_size": 64, "intermediate_size": 64, "num_hidden_layers": 1, "num_attention_heads": 2}


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    folder = tmp_path_factory.mktemp("tiny")
    words = write_tokenizer(folder / "tokenizer.json", WORDS)
    tokenizer = transformers.PreTrainedTokenizerFast(tokenizer_object=words, eos_token="<s>")
    return save_tiny(folder, "llama", SIZES | {"vocab_size": words.get_vocab_size()}, tokenizer=tokenizer)


@pytest.fixture(scope="module")
def server(tmp_path_factory, model):
    home = tmp_path_factory.mktemp("peer")
    write_properties(home / "models/m/serving.properties", {"option.model_id": model, "option.rolling_batch": "auto"})
    with Server(home, settings={"api_key": "s3cret"}) as running:
        yield running.ready()


def run(workspace, models, *peers):
    arguments = ["--parts", "speed", "--contenders", "", "--workloads", "single", "--rounds", "1"]
    arguments += ["--workspace", workspace, "--models", models, *(f"--peer={peer}" for peer in peers)]
    return CliRunner().invoke(main, arguments, env={"ROLLSERVE_API_KEY": "s3cret"}, catch_exceptions=False)


def records(workspace):
    return RunRecords.read((workspace / "runs").iterdir())


def test_a_running_server_is_timed_and_left_running_and_one_that_is_down_is_reported(server, model, tmp_path):
    with socket.socket() as down:
        down.bind(("127.0.0.1", 0))
        result = run(tmp_path, model, f"down=127.0.0.1:{down.getsockname()[1]}", f"theirs={server.url}")
    assert result.exit_code == 0, result.output
    assert records(tmp_path).values(str(model), "single", "peer:theirs", "new_tokens") == [256]
    (failure,) = records(tmp_path).all(Failure)
    assert (failure.contender, "no server answers" in failure.reason) == ("peer:down", True)
    assert "| theirs " in result.stdout
    assert server.process.poll() is None


def test_among_several_models_a_server_is_timed_only_on_the_one_that_it_names(server, model, tmp_path):
    save_tiny(tmp_path / "m", "llama", SIZES)
    (tmp_path / "m/tokenizer.json").write_bytes((model / "tokenizer.json").read_bytes())
    run(tmp_path, f"{model},{tmp_path / 'm'}", f"theirs={server.url}")
    (failure,) = records(tmp_path).all(Failure)
    assert (failure.model, f"no model named {model.name}" in failure.reason) == (str(model), True)
    assert records(tmp_path).samples(str(tmp_path / "m"), "single", "peer:theirs")


@pytest.mark.parametrize(
    ("peers", "message"),
    [
        (["127.0.0.1:1"], "NAME=URL"),
        (["a|b=127.0.0.1:1"], "NAME=URL"),
        (["a=127.0.0.1:1", "a=127.0.0.1:2"], "a name of its own"),
        (["a=ftp://127.0.0.1"], "not an http or https URL"),
    ],
)
def test_a_bad_peer_is_refused_before_anything_runs(tmp_path, peers, message):
    result = run(tmp_path, "", *peers)
    assert (result.exit_code, message in result.stderr, list(tmp_path.iterdir())) == (2, True, [])
