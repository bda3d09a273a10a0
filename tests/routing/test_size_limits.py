"""DJL's limits on a prompt, an output and a handler's reply."""

from rollserve_engine.generation.defaults import GenerationDefaults
from rollserve_engine.protocol.sampling_params import SamplingParams
from tests.support.server import body, handler_model, scripted_model

HANDLER = """
    from djl_python import Output

    def handle(inputs):
        if inputs.is_empty():
            return None
        text = inputs.get_as_json()["inputs"]
        if inputs.get_as_json()["stream"]:
            return Output().add_stream_content(iter([text]), output_formatter=None)
        return Output().add(text)
"""


def test_a_models_own_default_length_stays_within_the_limit():
    asked = [SamplingParams(30, max_tokens_given=False, max_tokens_limit=limit) for limit in (None, 50, 200)]
    assert [GenerationDefaults(140).apply(one).max_new_tokens for one in asked] == [140, 50, 140]


def test_each_limit_holds_by_itself(start, tmp_path):
    scripted_model(
        tmp_path / "models/m", {"option.max_input_len": 20, "option.max_output_len": 3, "max_model_len": 999}
    )
    handler_model(tmp_path / "models/h", HANDLER)
    server = start(variables={"MAX_NETTY_BUFFER_SIZE": "50"}).ready()

    details = server.post(body("a", 9, stream=False, details=True), "/predictions/m").json()["details"]
    assert (details["generated_tokens"], details["finish_reason"]) == (3, "length")
    refused = server.post(body("a " * 30, stream=False), "/predictions/m")
    assert (refused.status_code, "option.max_input_len is 20" in refused.text) == (424, True)

    for stream in (False, True):
        refused = server.post(body("x" * 51, stream=stream), "/predictions/h")
        assert ("x" * 51 in refused.text, "option.max_output_size is 50" in refused.text) == (False, True)
        assert "x" * 40 in server.post(body("x" * 40, stream=stream), "/predictions/h").text
