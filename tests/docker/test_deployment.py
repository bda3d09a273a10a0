"""The files and the calls with which people deploy the image, held against the real server and AWS's service models."""

import re
import types

import boto3
import pytest
import regex
import yaml

from rollserve.config.server import load_server_config
from tests.support.server import REPOSITORY, Server, scripted_model

DOCKER = REPOSITORY / "docker"
PAGE = (REPOSITORY / "docs/sagemaker.md").read_text()
DEPLOYMENT, SERVICE, AUTOSCALER = yaml.safe_load_all((DOCKER / "kubernetes.yaml").read_text())
POD = DEPLOYMENT["spec"]["template"]
(CONTAINER,) = POD["spec"]["containers"]
SAGEMAKER_GRACE = 30


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    home = tmp_path_factory.mktemp("deployment")
    scripted_model(home / "models/chat")
    with Server(home, settings={"sagemaker_runtime": "true"}) as server:
        yield server.ready()


def settings_in_image(variables):
    config = load_server_config(None, [], {"MODEL_SERVER_HOME": str(DOCKER), **variables})
    assert not config.resolved.findings
    return config.settings


def manifest_settings():
    return settings_in_image({entry["name"]: entry["value"] for entry in CONTAINER["env"] if "value" in entry})


def test_every_grace_period_outlasts_the_drain():
    sleep, pause = CONTAINER["lifecycle"]["preStop"]["exec"]["command"]
    assert sleep == "sleep"
    assert POD["spec"]["terminationGracePeriodSeconds"] > int(pause) + manifest_settings().shutdown_timeout + 2
    (service,) = yaml.safe_load((DOCKER / "compose.yaml").read_text())["services"].values()
    settings = settings_in_image({name: value for name, value in service["environment"].items() if value})
    assert int(service["stop_grace_period"].removesuffix("s")) > settings.shutdown_timeout + 2
    assert settings_in_image({}).shutdown_timeout + 2 < SAGEMAKER_GRACE


def test_the_probes_and_the_service_reach_the_server(server):
    address, ports = manifest_settings().inference_address, {p["name"]: p["containerPort"] for p in CONTAINER["ports"]}
    assert address.host == "0.0.0.0"
    for kind in ("startup", "readiness", "liveness"):
        target = CONTAINER[f"{kind}Probe"]["httpGet"]
        assert (ports[target["port"]], server.client.get(target["path"]).status_code) == (address.port, 200)
    assert [ports[port["targetPort"]] for port in SERVICE["spec"]["ports"]] == [address.port]
    assert SERVICE["spec"]["selector"] == DEPLOYMENT["spec"]["selector"]["matchLabels"] == POD["metadata"]["labels"]
    assert manifest_settings().management_address.host == "127.0.0.1"


def test_the_autoscaler_follows_gauges_that_the_server_has(server):
    annotations, spec = POD["metadata"]["annotations"], AUTOSCALER["spec"]
    assert int(annotations["prometheus.io/port"]) == manifest_settings().inference_address.port
    scraped = server.client.get(annotations["prometheus.io/path"]).text
    names = [metric["pods"]["metric"]["name"] for metric in spec["metrics"]]
    (rule,) = map(yaml.safe_load, re.findall(r"```yaml\n(.*?)```", PAGE, re.DOTALL))
    assert "rollserve_queue_depth" in names
    for name in names:
        assert f"# TYPE {name} gauge\n{name}{{" in scraped
        assert re.fullmatch(re.search(r'__name__=~"(.*?)"', rule["seriesQuery"])[1], name)
    assert spec["scaleTargetRef"]["name"] == DEPLOYMENT["metadata"]["name"]
    assert "replicas" not in DEPLOYMENT["spec"], "each `kubectl apply` would undo the autoscaler's work"


def check_values(value, shape):
    """botocore checks names, types and least values itself, and leaves these to AWS."""
    if shape.type_name == "structure":
        for name, member in value.items():
            check_values(member, shape.members[name])
    elif shape.type_name == "list":
        for member in value:
            check_values(member, shape.member)
    elif shape.type_name == "string":
        assert value in (shape.enum or [value])
        assert regex.fullmatch(shape.metadata.get("pattern", ".*"), value)  # re has no \p{...}
    elif shape.type_name == "integer":
        assert value <= shape.metadata.get("max", value)


@pytest.fixture
def aws_calls(server, monkeypatch):
    """Runtime calls go to the server. Others are checked and answered in place, and never sent."""
    calls = []
    monkeypatch.setenv("AWS_EC2_METADATA_DISABLED", "true")
    session = boto3.Session(aws_access_key_id="unused", aws_secret_access_key="unused", region_name="us-east-1")

    def check(params, model, **_):
        calls.append(model.name)
        check_values(params, model.input_shape)

    def answer(**_):
        return types.SimpleNamespace(status_code=200), {"EndpointStatus": "InService"}

    session.events.register("before-parameter-build", check)
    session.events.register("before-call.sagemaker", answer)
    monkeypatch.setattr(
        boto3, "client", lambda name, **given: session.client(name, **given | {"endpoint_url": server.url})
    )
    return calls


def test_the_page_s_code_runs(server, aws_calls, capsys):
    exec("\n".join(re.findall(r"```python\n(.*?)```", PAGE, re.DOTALL)), {})
    assert set(aws_calls) == {
        *("CreateModel", "CreateEndpointConfig", "CreateEndpoint", "DescribeEndpoint", "CreateTransformJob"),
        *("InvokeEndpoint", "InvokeEndpointWithResponseStream"),
    }
    text = server.generate("The capital of France is", 16)
    assert text
    assert capsys.readouterr().out.startswith(f"{text}\n" * 3)  # buffered, streamed, and from the multi-model endpoint
