"""DJL's requests and response formats, without a server."""

import json

import pytest
from hypothesis import given
from hypothesis import strategies as st

from rollserve.api.djl import parsing as djl
from rollserve.api.djl.parsing import FormatSettings
from rollserve.api.openai import parsing as openai
from rollserve_engine.protocol.generate import GeneratedToken, Tokenized
from rollserve_engine.schemas.openai.renderers import ResponseMetadata
from rollserve_engine.schemas.request import InvalidRequest

SSE, JSON = "text/event-stream", "application/json"
PLAIN = FormatSettings()


def parse(defaults=PLAIN, accept="*/*", inputs="x", stream=None, **parameters):
    return djl.parse({"inputs": inputs, "parameters": parameters, "stream": stream}, accept, defaults, 5)


def render(renderer, pieces):
    renderer.feed(0, Tokenized(1, [[1]], [None]))
    tokens = [GeneratedToken(1, 9, piece, -0.5) for piece in pieces]
    tokens[-1].finish_reason = "length"
    return "".join(renderer.feed(0, token) for token in tokens) + renderer.end()


@pytest.mark.parametrize(
    ("asked", "stream", "accept", "model", "expected"),
    [
        ("sse", False, "", FormatSettings("jsonlines"), "sse"),
        ("json", None, "", FormatSettings("jsonlines"), None),
        (None, False, "", FormatSettings("jsonlines"), None),
        (None, None, JSON, FormatSettings("jsonlines"), "jsonlines"),
        (None, True, "", FormatSettings("sse"), "sse"),
        (None, True, SSE, FormatSettings("json"), "json"),
        (None, None, "", FormatSettings("json", enable_streaming=True), "json"),
        (None, None, "", FormatSettings("json"), None),
        (None, True, JSON, PLAIN, "jsonlines"),
        (None, True, SSE, PLAIN, "sse"),
        (None, True, "", FormatSettings(tgi_compat=True), "sse"),
        (None, None, "*/*", FormatSettings(enable_streaming=True), "jsonlines"),
        (None, None, JSON, FormatSettings(enable_streaming=True), None),
        (None, None, SSE, PLAIN, None),
    ],
)
def test_the_format_rules(asked, stream, accept, model, expected):
    assert djl.choose_stream(asked, stream, accept, model) == expected


def test_stream_may_stand_in_the_parameters_but_the_top_level_wins():
    document = {"inputs": "x", "parameters": {"stream": True}}
    assert djl.parse(document, "", PLAIN, 0).streams
    assert not djl.parse(document | {"stream": False}, "", PLAIN, 0).streams


@pytest.mark.parametrize(
    ("given", "temperature"),
    [
        ({}, 0),
        ({"do_sample": True}, 1),
        ({"temperature": 0.5}, 0.5),
        ({"do_sample": False, "temperature": 0.5}, 0),
        ({"do_sample": True, "temperature": 0}, 0),
    ],
)
def test_when_to_sample(given, temperature):
    assert parse(**given).request.parameters.temperature == temperature


def test_aliases_nulls_and_numbers_in_strings():
    request = parse(
        max_tokens=7,
        stop="a",
        stop_sequences=["b"],
        ignore_eos_token=True,
        min_length=2,
        seed="123",
        top_k=-1,
        top_p=None,
        watermark=False,
        odd=1,
    ).request
    parameters = request.parameters
    assert (parameters.max_new_tokens, parameters.stop, parameters.ignore_eos, parameters.min_tokens) == (
        7,
        ["b", "a"],
        True,
        2,
    )
    assert (parameters.seed, parameters.top_k, parameters.top_p, request.ignored) == (123, 0, 1, ["odd"])
    assert parse().request.parameters.max_new_tokens == 30


def test_list_inputs_share_the_clients_seed_but_not_ours():
    assert [parse(inputs=["a", "b"], seed=3).request.parameters_for(index).seed for index in (0, 1)] == [3, 3]
    assert [parse(inputs=["a", "b"]).request.parameters_for(index).seed for index in (0, 1)] == [5, 6]


@pytest.mark.parametrize(
    ("field", "value"),
    [
        *[("inputs", value) for value in (None, "", [], 5, ["a", 5], "\ud800")],
        *[("max_new_tokens", value) for value in (0, -2, 1.5, True, "many", 1e400, 10**400)],
        *[("temperature", -1), ("temperature", "nan"), ("top_p", 1.1), ("repetition_penalty", 0), ("seed", "x")],
        *[("stop", value) for value in ([None], [1], ["a"] * 65, "a" * 1025)],
        *[("details", "yes"), ("truncate", 0), ("stop_token_ids", ["1"]), ("output_formatter", "xml")],
        *[
            ("num_beams", 4),
            ("n", 257),
            ("logprobs", 21),
            ("prompt_logprobs", -1),
            ("bad_sequences", [1]),
            ("grammar", {"type": "json"}),
            ("top_n_tokens", 21),
        ],
    ],
)
def test_a_bad_value_is_named(field, value):
    with pytest.raises(InvalidRequest, match=field):
        parse(**{field: value})


FIELDS = """inputs prompt parameters stream stream_options include_usage max_new_tokens max_tokens temperature top_k
top_p seed stop stop_token_ids logit_bias n best_of logprobs echo details truncate output_formatter num_beams
model 7 ٣"""
KEYS = st.sampled_from(FIELDS.split())
VALUES = st.recursive(
    st.none() | st.booleans() | st.integers() | st.floats() | st.text(max_size=4),
    lambda inner: st.lists(inner, max_size=3) | st.dictionaries(KEYS, inner, max_size=3),
    max_leaves=6,
)


@given(st.dictionaries(KEYS, VALUES, max_size=2))
def test_any_body_is_either_taken_or_refused_by_name(fields):
    metadata = ResponseMetadata("id", 0, "m")
    for attempt in (
        lambda: djl.parse({"inputs": "x", **fields}, "", PLAIN, 0),
        lambda: djl.parse({"inputs": "x", "parameters": fields}, "", PLAIN, 0),
        lambda: openai.parse_completion({"prompt": "x", **fields}, metadata, 0),
    ):
        try:
            outcome = attempt().request.parameters.max_new_tokens >= 1
        except InvalidRequest as error:
            outcome = "`" in str(error)
        assert outcome


@given(st.lists(st.text(st.characters(codec="utf-8")), min_size=1), st.booleans(), st.booleans())
def test_every_format_carries_the_same_text(pieces, extras, tgi_compat):
    def reply(**options):
        return render(
            parse(FormatSettings(tgi_compat=tgi_compat), details=extras, return_full_text=extras, **options), pieces
        )

    whole = ("x" if extras else "") + "".join(pieces)
    document = json.loads(reply())
    assert (document[0] if tgi_compat else document)["generated_text"] == whole
    assert reply(output_formatter="json", stream=True) == reply()
    lines = reply(output_formatter="jsonlines")
    assert [json.loads(line)["outputs"][0] for line in lines.splitlines()] == pieces
    assert json.loads(lines.splitlines()[-1])["generated_text"] == whole
    assert reply(output_formatter="sse") == "".join(f"data: {line}\n\n" for line in lines.splitlines())


def test_the_exact_bytes():
    assert render(parse(), ["Hi ", "é\u2028"]) == '{"generated_text": "Hi é\\u2028"}'
    assert render(parse(stream=True, details=True), ["Hi"]) == (
        '{"token": {"id": 9, "text": "Hi", "log_prob": -0.5, "logprob": -0.5}, "outputs": ["Hi"], '
        '"generated_text": "Hi", "details": {"finish_reason": "length", "generated_tokens": 1, "inputs": "x"}}\n'
    )
    tgi = json.loads(render(parse(FormatSettings(tgi_compat=True)), ["Hi"]))[0]["details"]
    assert (tgi["prefill"], tgi["tokens"][0]["special"]) == ([], False)
