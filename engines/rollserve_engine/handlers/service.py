"""The built-in handler, which users also create, subclass and call from a `handle` of their own."""

import json
import logging
from collections.abc import Mapping
from types import SimpleNamespace
from typing import Any

from ..schemas.request import InvalidRequest
from .codecs import decode, encode
from .failures import failure_output
from .host import Deferred, host
from .input_formatting import call_with_accepted, format_input, from_parse_input, lenient_json, text_input_of
from .inputs import Input, media_type
from .outputs import Output, Separate, compact_json
from .request_io import TextInput

log = logging.getLogger(__name__)


def _form_document(inputs: Input) -> dict[str, Any]:
    document: dict[str, Any] = {"inputs": inputs.get_as_string("inputs")}
    return document | {key: inputs.get_as_json(key) for key in ("parameters", "stream") if inputs.contains_key(key)}


class HuggingFaceService:
    def __init__(self) -> None:
        self.initialized = False
        self.model: Any = None  # none in rolling mode, whose weights are packed
        self.tokenizer: Any = None
        self.hf_configs: Any = None
        self.rolling_batch = False
        self._task: Any = None

    def initialize(self, properties: Mapping[str, Any]) -> None:
        given = dict(properties)
        # The server has fetched the configured model already, but the user's code may name another.
        same_model = given.get("model_id") == host.properties.get("configured_model_id")
        known = {key: value for key, value in host.properties.items() if same_model and value is not None}
        merged = given | {k: known[k] for k in ("model_id", "adapter_path") if k in known}
        place = merged.get("model_id") or merged.get("model_dir")
        self.hf_configs = SimpleNamespace(**{"model_id_or_path": place, "kwargs": {}, **given})
        if host.start_batcher:
            self.tokenizer, self.rolling_batch = host.start_batcher(merged), True
            host.service = self
        else:
            from .tasks import load_task

            self._task = load_task({key: value for key, value in merged.items() if value is not None})
            self.model, self.tokenizer = self._task.model, self._task.tokenizer
        self.initialized = True

    @property
    def description(self) -> str:
        return str(self._task.description)

    def parse_input(self, inputs: Input, tokenizer: Any = None, output_formatter: Any = None) -> tuple[Any, ...]:
        """For subclasses that build on it. Ours is never called: only a replacement is."""
        document = self._decode(inputs)
        texts = document["inputs"] if isinstance(document["inputs"], list) else [document["inputs"]]
        return texts, [len(texts)], [document.get("parameters") or {}], {}, [inputs]

    def reformat(self, inputs: Input) -> tuple[Any, TextInput] | None:
        """The body that the user's own code makes of a request, if there is such code."""
        offered = {"tokenizer": self.tokenizer, "configs": self.hf_configs, "is_rolling_batch": self.rolling_batch}
        offered |= {"model_config": getattr(self.model, "config", None)}
        offered |= dict.fromkeys(("peft_config", "rolling_batch", "adapter_registry", "output_formatter"))
        if getattr(self.parse_input, "__func__", None) is not OWN_PARSE_INPUT:
            document = from_parse_input(call_with_accepted(self.parse_input, inputs, **offered))
            return document, text_input_of(document)
        return format_input(host.input_formatter, inputs, **offered) if host.input_formatter else None

    def inference(self, inputs: Input) -> Output:
        if not self.initialized:
            raise RuntimeError("call initialize(inputs.get_properties()) in the warm-up call first")
        if self.rolling_batch:
            return self.defer(inputs)
        outputs = self._answer(inputs.get_batches())
        return Separate(outputs) if len(outputs) > 1 else outputs[0]

    def defer(self, inputs: Input) -> Deferred:
        if reformatted := self.reformat(inputs):
            document, request = reformatted
            body = compact_json(document).encode()
        else:
            is_json = "json" in media_type(inputs.get_property("content-type") or "json")
            body = bytes(inputs.get_as_bytes()) if is_json else compact_json(self._decode(inputs)).encode()
            request = text_input_of(lenient_json(body))
        request.tokenizer = request.tokenizer or self.tokenizer
        request.client_request_id = request.client_request_id or inputs.get_property("requestId")
        return Deferred(body, inputs, request)

    def _decode(self, inputs: Input) -> Any:
        content_type = inputs.get_property("content-type")
        try:
            if inputs.contains_key("inputs") and not inputs.contains_key("data"):
                return _form_document(inputs)
            return decode(inputs, None if "form" in media_type(content_type) else content_type)
        except json.JSONDecodeError as error:
            raise InvalidRequest(f"the body is not valid JSON: {error}") from None
        except (ValueError, OSError, RecursionError) as error:
            raise InvalidRequest(f"the body cannot be read as {content_type or 'JSON'}: {error}") from None

    def _answer(self, batch: list[Input]) -> list[Output]:
        from .tasks import TaskRequest

        outputs: dict[int, Output] = {}
        requests: dict[int, TaskRequest] = {}
        for index, item in enumerate(batch):
            try:
                request = TaskRequest((self.reformat(item) or [self._decode(item)])[0])
                if (stream := self._task.stream(request)) is None:
                    requests[index] = request
                else:
                    outputs[index] = Output().add_property("Content-Type", "application/jsonlines")
                    outputs[index].add_stream_content(stream)
            except Exception as error:
                outputs[index] = _failure(error)
        for index, result in zip(requests, self._task.run(list(requests.values())) if requests else (), strict=True):
            outputs[index] = _failure(result) if isinstance(result, Exception) else _success(result, batch[index])
        return [outputs[index] for index in range(len(batch))]


OWN_PARSE_INPUT = HuggingFaceService.parse_input


def _success(result: Any, request: Input) -> Output:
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
