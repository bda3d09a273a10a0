"""The examples as their READMEs run them, and a user's `handle` around real weights."""

import re
import subprocess

import pytest
import transformers

from tests.support.checkpoints import SERVED, SMOLLM2, assert_greedy, save_tiny, transformers_model
from tests.support.server import REPOSITORY, Server, handler_model, json_lines

DELEGATES = """
    from djl_python.deepspeed import DeepSpeedService

    service = DeepSpeedService()

    def handle(inputs):
        if not service.initialized:
            service.initialize(inputs.get_properties())
        return None if inputs.is_empty() else service.inference(inputs)
"""


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    examples = [REPOSITORY / "examples" / name for name in ("handler", "formatter")]
    with Server(tmp_path_factory.mktemp("home"), "-m", *examples, f"chat={SMOLLM2}") as server:
        yield server.ready()


def curl(server, name):
    command = re.search(r"^curl .*", (REPOSITORY / "examples" / name / "README.md").read_text(), re.MULTILINE)[0]
    command = command.replace("localhost:8080/invocations", f"-s --noproxy '*' {server.url}/predictions/{name}")
    return subprocess.check_output(command, shell=True, text=True)


def test_the_handler_example(server):
    assert "".join(curl(server, "handler").split()) == '{"to":2,"be":2,"or":1}'


def test_the_formatter_example_says_what_the_chat_route_says(server):
    lines = json_lines(curl(server, "formatter"))
    messages = [{"role": "user", "content": "What is the capital of France?"}]
    asked = {"model": "chat", "messages": messages, "temperature": 0, "max_tokens": 64}
    reply = server.post(asked, "/v1/chat/completions").json()
    text = reply["choices"][0]["message"]["content"]
    assert ("".join(line["piece"] for line in lines), lines[-1]["done"], "Paris" in text) == (text, True, True)
    ids = transformers.AutoTokenizer.from_pretrained(SMOLLM2).apply_chat_template(messages, add_generation_prompt=True)
    assert reply["usage"]["prompt_tokens"] == len(ids["input_ids"])


@pytest.mark.slow
def test_a_handle_delegates_to_deepspeed_ranks_and_to_a_pipeline(start, tmp_path):
    ranks = {"engine": "DeepSpeed", "option.tensor_parallel_degree": 2, "option.rolling_batch": "deepspeed"}
    for name, properties in {"ranks": ranks, "plain": {}}.items():
        directory = save_tiny(handler_model(tmp_path / "models" / name, DELEGATES, properties), *SERVED["llama"])
    server = start().ready()
    assert "DeepSpeed on 2 rank(s)" in server.log
    lines = server.stream("The quick", 8, "/predictions/ranks").read().records
    prompt_ids = transformers.AutoTokenizer.from_pretrained(directory).encode("The quick")
    assert_greedy(transformers_model(directory), prompt_ids, [line["token"]["id"] for line in lines], 8)
    reply = server.post({"inputs": "The quick", "parameters": {"max_new_tokens": 8}}, "/predictions/plain")
    assert reply.json()[0]["generated_text"].startswith("The quick")
