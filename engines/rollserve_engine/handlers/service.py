"""The built-in handler, which users also create, subclass and call from a `handle` of their own."""

import json
import logging
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from functools import partial
from types import SimpleNamespace
from typing import Any

from ..schemas.body import decode_body, decode_text, is_plain_text, media_type, starts_with
from ..schemas.rendering import OUTPUT_FORMATTERS
from ..schemas.request import InvalidRequest
from ..schemas.tokenizing import ROUTE_PROPERTY
from ..tasks.base import TypedStream, TypedText
from .context import DelegatedOutput, context
from .djl.codecs import decode, encode
from .djl.input_parser import parse_text_inputs_params
from .djl.inputs import Input
from .djl.outputs import BatchOutput, Output, compact_json
from .djl.request_io import TextInput
from .errors import OUT_OF_MEMORY, HandlerError, describe, failure_output, status_of
from .input_formatting import (
    as_embeddings_request,
    call_with_accepted,
    format_input,
    from_parse_input,
    lenient_json,
    render_chat,
    text_input_of,
    without_second_bos,
)
from .uploads import read_upload

log = logging.getLogger(__name__)


# What a user's code may change between the warm-up call and `initialize`, in rolling mode.
OVERRIDABLE = ("model_id", "revision", "input_formatter", "output_formatter")
DEFAULT_CONFIGS = {
    **dict.fromkeys(("trust_remote_code", "tgi_compat", "enable_lora", "mpi_mode", "low_cpu_mem_usage"), False),
    **dict.fromkeys(("model_id", "task", "dtype", "revision", "quantize", "device_map", "output_formatter"), None),
    "tensor_parallel_degree": 1,
    "max_rolling_batch_size": 32,
    "batch_size": 1,
}
FORM_FIELDS = ("inputs", "parameters", "stream")
NOT_JSON = ("image/", "audio/", "tensor/", "text/csv", "application/x-npy")


def _configs(given: Mapping[str, Any], place: object) -> SimpleNamespace:
    configs = SimpleNamespace(**{**DEFAULT_CONFIGS, "model_id_or_path": place, "kwargs": {}, **given})
    for name, default in DEFAULT_CONFIGS.items():
        if isinstance(text := given.get(name), str) and default is not None:
            flag = text.lower() in ("true", "1", "yes", "on")
            setattr(configs, name, flag if default is False else int(text) if text.isdigit() else text)
    return configs


def _without_formatter(parameters: Mapping[str, Any] | None) -> dict[str, Any]:
    return {name: value for name, value in (parameters or {}).items() if name != "output_formatter"}


def _form(inputs: Input) -> dict[str, bytes]:
    """Empty unless the body is a form. Other parts are left out, since the query's parameters are among them."""
    is_form = inputs.contains_key("inputs") and not inputs.contains_key("data")
    return {key: inputs.get_as_bytes(key) for key in FORM_FIELDS if is_form and inputs.contains_key(key)}


def _is_json(inputs: Input) -> bool:
    content_type, data = inputs.get_property("content-type"), inputs.get_as_bytes()
    if _form(inputs) or media_type(content_type).startswith(NOT_JSON) or is_plain_text(data, content_type):
        return False
    return media_type(content_type) != "application/octet-stream" or starts_with(data, "{")


@contextmanager
def _reading(inputs: Input) -> Iterator[None]:
    try:
        yield
    except json.JSONDecodeError as error:
        raise InvalidRequest(f"the body is not valid JSON: {error}") from None
    except (ValueError, OSError, RecursionError) as error:
        content_type = inputs.get_property("content-type") or "JSON"
        raise InvalidRequest(f"the body cannot be read as {content_type}: {error}") from None


class HuggingFaceService:
    def __init__(self) -> None:
        self.initialized = False
        self.model: Any = None  # none in rolling mode, whose weights are packed
        self.tokenizer: Any = None
        self.hf_configs: Any = None
        self.input_format_configs: Any = None
        self.rolling_batch: Any = None
        self._task: Any = None

    def initialize(self, properties: Mapping[str, Any]) -> None:
        given = dict(properties)
        # The server has fetched the configured model already, but the user's code may name another.
        merged = given | dict(context.fetched if given.get("model_id") == context.configured.get("model_id") else {})
        merged = {key: value for key, value in merged.items() if value is not None}
        self.hf_configs = _configs(given, merged.get("model_id") or merged.get("model_dir"))
        if callable(formatter := given.get("input_formatter")):
            context.input_formatter = formatter
        if context.start_engine:
            self._start_engine(given, context.start_engine(merged))
        else:
            from ..tasks import load_task

            self._task = load_task(merged, packed=context.built_in_only)
            self.model, self.tokenizer = self._task.model, self._task.tokenizer
        self.input_format_configs = SimpleNamespace(
            is_rolling_batch=bool(self.rolling_batch),
            is_adapters_supported=False,
            tokenizer=self.tokenizer,
            output_formatter=self.hf_configs.output_formatter,
        )
        self.initialized = True

    def _start_engine(self, given: Mapping[str, Any], tokenizer: Any) -> None:
        self.tokenizer, self.rolling_batch = tokenizer, SimpleNamespace(get_tokenizer=lambda: tokenizer)
        context.service = self
        if callable(formatter := given.get("output_formatter")):
            context.output_formatter = formatter
        overridable = OVERRIDABLE if callable(formatter) else OVERRIDABLE[:-1]
        changed = [
            key for key, value in given.items() if key not in overridable and value != context.configured.get(key)
        ]
        if names := ", ".join(changed):
            log.warning("The handler has set %s, to no effect on the engine: use serving.properties", names)

    @property
    def description(self) -> str:
        return str(self._task.description)

    @property
    def input_limit(self) -> int:
        return int((self._task and self._task.token_limit) or 0)

    def parse_input(self, inputs: Input, tokenizer: Any = None, output_formatter: Any = None) -> tuple[Any, ...]:
        """Only for subclasses to extend: `reformat` calls it only where it has been overridden."""
        document = (self._format_input(inputs) or [self._decode(inputs)])[0]
        if "input" in document:  # OpenAI's embeddings
            document = {"inputs": document["input"]} | document
        parse_text_inputs_params(request := TextInput(), inputs, document, **self._formatter_options())
        texts = request.input_text if isinstance(request.input_text, list) else [request.input_text]
        return texts, [len(texts)], [request.parameters], {}, [inputs]

    def reformat(self, inputs: Input) -> tuple[Any, TextInput] | None:
        """The body that the user's own code makes of a request, if there is such code. Every route comes here."""
        try:
            if getattr(self.parse_input, "__func__", None) is OWN_PARSE_INPUT:
                reformatted = self._format_input(inputs)
            else:
                document = from_parse_input(call_with_accepted(self.parse_input, inputs, **self._formatter_options()))
                reformatted = document, text_input_of(document)
        except Exception as error:
            if not inputs.strict or isinstance(error, InvalidRequest) or status_of(error) == OUT_OF_MEMORY:
                raise
            # OpenAI's clients would take a server's error for a passing one, and send the request again.
            raise InvalidRequest(f"the model's input formatter refused the request: {describe(error)}") from error
        if reformatted is None:
            return None
        document, request = reformatted
        if inputs.strict and self.rolling_batch:
            document = without_second_bos(document, getattr(self.tokenizer, "bos_token", None))
        return self._take_output_formatter(document, request)

    def _format_input(self, inputs: Input) -> tuple[Any, TextInput] | None:
        formatter = context.input_formatter
        return format_input(formatter, inputs, **self._formatter_options()) if formatter else None

    def _formatter_options(self) -> dict[str, Any]:
        return {
            "tokenizer": self.tokenizer,
            "configs": self.hf_configs,
            "is_rolling_batch": bool(self.rolling_batch),
            "model_config": getattr(self.model, "config", None),
            "rolling_batch": self.rolling_batch,
            "render_chat": context.tokenizer and partial(render_chat, context.tokenizer),
            **dict.fromkeys(("peft_config", "adapter_registry", "output_formatter")),
        }

    def _take_output_formatter(self, document: dict[str, Any], request: TextInput) -> tuple[Any, TextInput]:
        """Handlers put it among the parameters. A function moves to the request; a built-in name stays in the body."""
        parameters = document.get("parameters")
        if not isinstance(parameters, dict) or "output_formatter" not in parameters:
            return document, request
        chosen = parameters["output_formatter"]
        rest = _without_formatter(parameters)
        request.parameters = _without_formatter(request.parameters)
        request.server_parameters = _without_formatter(request.server_parameters)
        if callable(chosen):
            if not self.rolling_batch:
                raise HandlerError("an output formatter needs a rolling batch; set option.rolling_batch=auto")
            request.output_formatter = request.output_formatter if callable(request.output_formatter) else chosen
        elif self.rolling_batch and (chosen in OUTPUT_FORMATTERS or chosen != self.hf_configs.output_formatter):
            return document, request
        return document | {"parameters": rest}, request

    def inference(self, inputs: Input) -> Output:
        if not self.initialized:
            raise RuntimeError("call initialize(inputs.get_properties()) in the warm-up call first")
        if self.rolling_batch:
            return self.delegate(inputs)
        outputs = self._run_task(inputs.get_batches())
        return BatchOutput(outputs) if len(outputs) > 1 else outputs[0]

    def delegate(self, inputs: Input) -> DelegatedOutput:
        if reformatted := self.reformat(inputs):
            document, request = reformatted
            body = compact_json(document).encode()
        else:
            data, content_type = inputs.get_as_bytes(), inputs.get_property("content-type")
            with _reading(inputs):  # JSON goes back unparsed: the front end checks its limits and its syntax.
                text = decode_text(data, content_type) if _is_json(inputs) else compact_json(self._decode(inputs))
                body = text.encode()
            request = text_input_of(lenient_json(body))
        request.tokenizer = request.tokenizer or self.tokenizer
        request.client_request_id = request.client_request_id or inputs.get_property("requestId")
        request.tgi_compat = request.tgi_compat or self.hf_configs.tgi_compat
        formatter = request.output_formatter if callable(request.output_formatter) else context.output_formatter
        return DelegatedOutput(body, inputs, request, formatter, reformatted is not None)

    def _decode(self, inputs: Input) -> Any:
        content_type = inputs.get_property("content-type")
        with _reading(inputs):
            if self._task and self._task.takes_files and (upload := read_upload(inputs)):
                return upload
            if (form := _form(inputs)) or _is_json(inputs):
                return decode_body(inputs.get_as_bytes(), content_type, form, partial(json.loads, strict=False))
            document = decode(inputs, content_type)
        if self.rolling_batch and not isinstance(document["inputs"], list | str):
            raise InvalidRequest("the body is neither JSON nor text, and this model generates from text")
        return document

    def _run_task(self, batch: list[Input]) -> list[Output]:
        from ..tasks import TaskRequest, tokenizing

        outputs: dict[int, Output] = {}
        requests: dict[int, TaskRequest] = {}
        for index, item in enumerate(batch):
            try:
                if route := item.get_property(ROUTE_PROPERTY):
                    outputs[index] = _success(tokenizing.answer(self._task, route, self._decode(item)), item)
                    continue
                reformatted = self.reformat(item)
                document = as_embeddings_request(reformatted[0], item) if reformatted else self._decode(item)
                request = TaskRequest(document)
                if (stream := self._task.stream(request)) is None:
                    requests[index] = request
                elif isinstance(stream, TypedStream):
                    outputs[index] = Output().add_property("Content-Type", stream.content_type)
                    outputs[index].add_stream_content(stream.pieces, None)
                else:
                    outputs[index] = Output().add_property("Content-Type", "application/jsonlines")
                    outputs[index].add_stream_content(stream)
            except Exception as error:
                outputs[index] = _failure(error)
        for index, result in zip(requests, self._task.run(list(requests.values())) if requests else (), strict=True):
            outputs[index] = _failure(result) if isinstance(result, Exception) else _success(result, batch[index])
            outputs[index].prompt_tokens = requests[index].prompt_tokens
        return [outputs[index] for index in range(len(batch))]


OWN_PARSE_INPUT = HuggingFaceService.parse_input


def _success(result: Any, request: Input) -> Output:
    if isinstance(result, TypedText):
        return Output().add(result.text).add_property("Content-Type", result.content_type)
    try:
        encode(output := Output(), result, request.get_property("accept"))
    except (ValueError, TypeError) as error:
        return _failure(error)
    return output


def _failure(error: Exception) -> Output:
    if not isinstance(error, InvalidRequest):
        log.error("The request failed", exc_info=error)
    return failure_output(error)


service = HuggingFaceService()


def handle(inputs: Input) -> Output | None:
    if not service.initialized:
        service.initialize(inputs.get_properties())
    return None if inputs.is_empty() else service.inference(inputs)
