"""The clients that people use, each on the real server: whole text, a bad request, and a failure in mid-stream."""

import json
import os
import socket

import pytest

from tests.support.scripted import CHAT_TEMPLATE, prompt
from tests.support.server import Server, body, handler_model, json_lines, scripted_model, text_of

# Before they are imported: each would otherwise look for credentials, prices or a tracing service elsewhere.
os.environ |= {
    "AWS_EC2_METADATA_DISABLED": "true",
    "AWS_ACCESS_KEY_ID": "none",
    "AWS_SECRET_ACCESS_KEY": "none",
    "LITELLM_LOCAL_MODEL_COST_MAP": "True",
    "LITELLM_LOCAL_ANTHROPIC_BETA_HEADERS": "True",
    "LANGSMITH_TRACING": "false",
    "HF_HUB_DISABLE_TELEMETRY": "1",
}

TEXT = "Héllo, 世界\u2028!"
GOOD, BREAKS, TOO_LONG = prompt(say=TEXT), prompt(say="abcdef", error=3), "x" * 900
BROKE, REFUSED = "the script says fail", "the model's context holds 400"
ECHO = """
    from djl_python import Output

    def handle(inputs):
        if not inputs.is_empty():
            if inputs.get_property("eula") != "yes":
                return Output().error("accept the licence", 403)
            return Output().add(inputs.get_as_bytes()).add_property("X-Amzn-SageMaker-Custom-Attributes", "seen=1")
"""


@pytest.fixture(autouse=True)
def loopback_only(monkeypatch):
    """Whatever a later release of a client may want to fetch, it finds no other host."""
    resolve = socket.getaddrinfo

    def guarded(host, *rest, **options):
        assert host == "127.0.0.1", f"a client tried to reach {host}"
        return resolve(host, *rest, **options)

    monkeypatch.setattr(socket, "getaddrinfo", guarded)


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    home = tmp_path_factory.mktemp("home")
    settings = {"option.max_model_len": 400, "option.chat_template": CHAT_TEMPLATE}
    scripted_model(home / "models/m", settings)
    scripted_model(home / "models/tgi_like", settings | {"option.tgi_compat": "true"})
    handler_model(home / "models/echo", ECHO)
    with Server(home, settings={"sagemaker_runtime": "true"}) as server:
        yield server.ready()


@pytest.fixture(scope="module")
def runtime(server):
    import boto3

    return boto3.client("sagemaker-runtime", endpoint_url=server.url, region_name="us-east-1")


def call(text, **options):
    return {"EndpointName": "m", "ContentType": "application/json", "Body": json.dumps(body(text, 99, **options))}


def test_boto3(runtime):
    reply = runtime.invoke_endpoint(**call(GOOD))
    assert (json.load(reply["Body"]), reply["ContentType"]) == ({"generated_text": TEXT}, "application/json")
    with pytest.raises(runtime.exceptions.ModelError, match=REFUSED) as raised:
        runtime.invoke_endpoint(**call(TOO_LONG))
    assert raised.value.response["OriginalStatusCode"] == 424
    with pytest.raises(runtime.exceptions.ModelError, match=BROKE):
        runtime.invoke_endpoint(**call(BREAKS, stream=True))
    with pytest.raises(runtime.exceptions.ValidationError, match="no model 'other'"):
        runtime.invoke_endpoint(**call(GOOD) | {"EndpointName": "other"})


def test_boto3_streams(runtime, gate):
    from botocore.exceptions import EventStreamError

    reply = runtime.invoke_endpoint_with_response_stream(**call(prompt(say=TEXT, hold=f"1:{gate}"), stream=True))
    events = iter(reply["Body"])
    first = next(events)["PayloadPart"]["Bytes"]
    assert (text_of(json_lines(first.decode())), reply["ContentType"]) == ("H", "application/jsonlines")
    gate.touch()
    assert text_of(json_lines(b"".join([first, *(event["PayloadPart"]["Bytes"] for event in events)]).decode())) == TEXT
    with pytest.raises(runtime.exceptions.ModelError, match=REFUSED):
        runtime.invoke_endpoint_with_response_stream(**call(TOO_LONG, stream=True))
    with pytest.raises(EventStreamError, match=f"ModelStreamError.*{BROKE}"):
        list(runtime.invoke_endpoint_with_response_stream(**call(BREAKS, stream=True))["Body"])
    accepted = runtime.invoke_endpoint_with_response_stream(**call(GOOD, stream=True), Accept="text/event-stream")
    assert b"".join(event["PayloadPart"]["Bytes"] for event in accepted["Body"]).startswith(b"data: ")


def test_boto3_with_custom_attributes_and_a_target_model(runtime):
    asked = {"EndpointName": "any", "TargetModel": "echo.tar.gz", "Body": b"\0\xff"}
    reply = runtime.invoke_endpoint(**asked, CustomAttributes="eula=yes")
    assert (reply["Body"].read(), reply["CustomAttributes"]) == (b"\0\xff", "seen=1")
    with pytest.raises(runtime.exceptions.ModelError, match=r"client error \(403\)(?s:.*)accept the licence"):
        runtime.invoke_endpoint(**asked)


def test_langchain(runtime):
    from langchain_aws import SagemakerEndpoint
    from langchain_aws.llms.sagemaker_endpoint import LLMContentHandler

    class Content(LLMContentHandler):
        content_type = accepts = "application/json"

        def __init__(self, stream):
            self.stream = stream

        def transform_input(self, prompt, model_kwargs):
            return json.dumps(body(prompt, 99, self.stream)).encode()

        def transform_output(self, output):
            return json.loads(output)["outputs"][0] if self.stream else json.load(output)["generated_text"]

    whole, streaming = (
        SagemakerEndpoint(endpoint_name="m", client=runtime, content_handler=Content(stream), streaming=stream)
        for stream in (False, True)
    )
    pieces = list(streaming.stream(GOOD))
    assert (whole.invoke(GOOD), "".join(pieces), len(pieces) > 5) == (TEXT, TEXT, True)
    with pytest.raises(Exception, match=REFUSED):
        whole.invoke(TOO_LONG)
    with pytest.raises(Exception, match=BROKE):
        list(streaming.stream(BREAKS))


def said(text):
    return [{"role": "system", "content": "Be brief."}, {"role": "user", "content": text}]


def test_openai(server):
    import openai

    with openai.OpenAI(base_url=f"{server.url}/v1", api_key="none", max_retries=0) as client:
        chat = client.chat.completions
        reply = chat.create(model="m", messages=said(GOOD))
        openai.types.chat.ChatCompletion.model_validate(reply.model_dump())
        assert (reply.choices[0].message.content, reply.choices[0].finish_reason) == (TEXT, "stop")
        with chat.stream(model="m", messages=said(GOOD), stream_options={"include_usage": True}) as stream:
            final = stream.get_final_completion()
        assert (final.choices[0].message.content, final.usage.total_tokens) == (TEXT, reply.usage.total_tokens)
        with pytest.raises(openai.BadRequestError, match=REFUSED):
            chat.create(model="m", messages=said(TOO_LONG), stream=True)
        with pytest.raises(openai.APIError, match=BROKE):
            list(chat.create(model="m", messages=said(BREAKS), stream=True))
        with pytest.raises(openai.NotFoundError, match="no model 'other'"):
            chat.create(model="other", messages=said(GOOD))
        assert ([model.id for model in client.models.list()], client.models.retrieve("m").id) == (
            ["echo", "m", "tgi_like"],
            "m",
        )


@pytest.mark.parametrize("path", ["/?model_name=m", "/predictions/tgi_like"])
def test_huggingface_hub_generates(server, path):
    from huggingface_hub import InferenceClient

    client = InferenceClient(server.url + path, token="none")
    assert client.text_generation(GOOD, max_new_tokens=99) == TEXT
    assert "".join(client.text_generation(GOOD, max_new_tokens=99, stream=True)) == TEXT
    details = client.text_generation(GOOD, max_new_tokens=3, details=True).details
    assert (details.finish_reason, details.tokens[0].text) == ("length", "H")
    with pytest.raises(Exception, match=REFUSED):
        client.text_generation(TOO_LONG)
    with pytest.raises(Exception, match=BROKE):
        list(client.text_generation(BREAKS, stream=True))


def test_huggingface_hub_chats(server):
    from huggingface_hub import InferenceClient

    client = InferenceClient(base_url=server.url, token="none")
    assert client.chat_completion(said(GOOD), model="m").choices[0].message.content == TEXT
    chunks = client.chat_completion(said(GOOD), model="m", stream=True)
    assert "".join(chunk.choices[0].delta.content for chunk in chunks) == TEXT
    with pytest.raises(Exception, match=REFUSED):
        client.chat_completion(said(TOO_LONG), model="m")
    with pytest.raises(Exception, match=BROKE):
        list(client.chat_completion(said(BREAKS), model="m", stream=True))


@pytest.mark.slow
@pytest.mark.parametrize("provider", ["sagemaker", "sagemaker_chat", "openai"])
def test_litellm(server, provider):
    import litellm

    litellm.register_prompt_template("m", roles={})

    def complete(text, stream):
        route = f"{server.url}/endpoints/m/invocations{'-response-stream' * stream}"
        place = {"sagemaker_base_url": route, "aws_region_name": "us-east-1"}
        place = {"api_base": f"{server.url}/v1", "api_key": "none"} if provider == "openai" else place
        messages = [{"role": "user", "content": text}]
        reply = litellm.completion(f"{provider}/m", messages, max_tokens=99, stream=stream, max_retries=0, **place)
        return "".join(c.choices[0].delta.content or "" for c in reply) if stream else reply.choices[0].message.content

    assert (complete(GOOD, False), complete(GOOD, True)) == (TEXT, TEXT)
    with pytest.raises(Exception, match=REFUSED.replace("'", ".{1,3}")):
        complete(TOO_LONG, False)
    with pytest.raises(Exception, match=BROKE):
        complete(BREAKS, True)
