"""DJL's default parsing, which an input formatter calls for the requests or the fields that it leaves alone."""

from typing import Any

from .codecs import decode
from .inputs import Input
from .request_io import TextInput

SAGEMAKER_ADAPTER_IDENTIFIER_HEADER = "X-Amzn-SageMaker-Adapter-Identifier"
# Fields of OpenAI's requests that are no generation parameters.
NOT_PARAMETERS = ("messages", "prompt", "tools", "model", "user", "stream_options", "adapter", "adapters")


def format_input(input_item: Input, **kwargs: Any) -> TextInput:
    request, document = TextInput(), decode(input_item, input_item.get_property("content-type"))
    parse_text_inputs_params(request, input_item, document, **kwargs)
    parse_adapters(request, input_item, document, **kwargs)
    return request


def parse_text_inputs_params(
    request_input: TextInput, input_item: Input, input_map: dict[str, Any], **kwargs: Any
) -> None:
    if "inputs" in input_map or not input_map.keys() & {"messages", "prompt"}:
        request_input.input_text, request_input.parameters = parse_lmi_default_request_rolling_batch(input_map)
        return
    if "messages" in input_map:
        request_input.input_text = kwargs["tokenizer"].apply_chat_template(
            input_map["messages"], tools=input_map.get("tools"), tokenize=False, add_generation_prompt=True
        )
    else:
        request_input.input_text = input_map["prompt"]
    request_input.parameters = {key: value for key, value in input_map.items() if key not in NOT_PARAMETERS}


def parse_lmi_default_request_rolling_batch(payload: Any) -> tuple[Any, dict[str, Any]]:
    if not isinstance(payload, dict) or payload.get("inputs") is None:
        raise ValueError('the body has no `inputs`, as in {"inputs": "Hello"}')
    stream = {"stream": payload["stream"]} if payload.get("stream") is not None else {}
    return payload["inputs"], {**(payload.get("parameters") or {}), **stream}


def parse_adapters(request_input: TextInput, input_item: Input, input_map: dict[str, Any], **kwargs: Any) -> None:
    """Only the body's. The server checks the names, and applies an adapter that a header or the query names."""
    request_input.adapters = input_map.pop("adapters", None) or input_map.pop("adapter", None)
