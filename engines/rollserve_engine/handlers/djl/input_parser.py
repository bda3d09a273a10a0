"""DJL's default parsing, which an input formatter calls for the requests or the fields that it leaves alone."""

from functools import partial
from typing import Any

from .codecs import decode
from .inputs import Input
from .request_io import TextInput

SAGEMAKER_ADAPTER_IDENTIFIER_HEADER = "X-Amzn-SageMaker-Adapter-Identifier"
TEMPLATE_ARGUMENTS = ("tools", "documents", "add_generation_prompt", "continue_final_message")
# Fields of OpenAI's requests that are no generation parameters.
NOT_PARAMETERS = (
    *("messages", "prompt", "model", "user", "stream_options", "adapter", "adapters", "chat_template_kwargs"),
    *TEMPLATE_ARGUMENTS,
)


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
    request_input.parameters = {key: value for key, value in input_map.items() if key not in NOT_PARAMETERS}
    if "messages" not in input_map:
        request_input.input_text = input_map["prompt"]
        return
    options = {"add_generation_prompt": not input_map.get("continue_final_message")}
    options |= {key: input_map[key] for key in TEMPLATE_ARGUMENTS if input_map.get(key) is not None}
    options |= input_map.get("chat_template_kwargs") or {}
    render = kwargs.get("render_chat") or partial(kwargs["tokenizer"].apply_chat_template, tokenize=False)
    request_input.input_text = render(input_map["messages"], **options)
    request_input.parameters.setdefault("add_special_tokens", False)  # A template writes its own.


def parse_lmi_default_request_rolling_batch(payload: Any) -> tuple[Any, dict[str, Any]]:
    if not isinstance(payload, dict) or payload.get("inputs") is None:
        raise ValueError('the body has no `inputs`, as in {"inputs": "Hello"}')
    stream = {"stream": payload["stream"]} if payload.get("stream") is not None else {}
    return payload["inputs"], {**(payload.get("parameters") or {}), **stream}


def parse_adapters(request_input: TextInput, input_item: Input, input_map: dict[str, Any], **kwargs: Any) -> None:
    """Only the body's. The server checks the names, and applies an adapter that a header or the query names."""
    request_input.adapters = input_map.pop("adapters", None) or input_map.pop("adapter", None)
