"""A handler made of SageMaker's `model_fn`, `input_fn`, `predict_fn` and `output_fn`, or of DJL's decorators."""

import logging
from types import ModuleType
from typing import Any

from ..schemas.body import media_type
from .djl.codecs import decode, encode
from .djl.decorators import find_marked
from .djl.inputs import Input
from .djl.outputs import BatchOutput, Output
from .errors import failure_output
from .input_formatting import call_with_accepted

log = logging.getLogger(__name__)

JSON = "application/json"


class ModelFunctions:
    def __init__(self, module: ModuleType) -> None:
        self._module = module
        self._load = find_marked(module, "init_handler") or getattr(module, "model_fn", None)
        self._predict = find_marked(module, "prediction_handler") or getattr(module, "predict_fn", None)
        self._model: Any = None
        self._takes_arrays = False

    @property
    def present(self) -> bool:
        return bool(self._load or self._predict)

    def __call__(self, inputs: Input) -> Output | None:
        if inputs.is_empty():
            properties = inputs.get_properties()
            # DJL's handlers for scikit-learn and XGBoost give the rows as an array.
            self._takes_arrays = str(properties.get("entryPoint")).lower().startswith("djl_python.")
            if self._load:
                self._model = call_with_accepted(self._load, properties["model_dir"], properties=properties)
            return None
        if not inputs.is_batch():
            return self._handle(inputs)
        return BatchOutput([self._handle_or_fail(item) for item in inputs.get_batches()])

    def _handle_or_fail(self, inputs: Input) -> Output:
        try:
            return self._handle(inputs)
        except Exception as error:
            log.exception("The handler raised")
            return failure_output(error)

    def _handle(self, inputs: Input) -> Output:
        data = self._read(inputs)
        if self._predict:
            return self._write(self._predict(data, self._model), inputs)
        return self._write(getattr(self._model, "predict", self._model)(data), inputs)

    def _read(self, inputs: Input) -> Any:
        content_type = inputs.get_property("content-type") or JSON
        if formatter := find_marked(self._module, "input_formatter"):
            return formatter(inputs)
        if input_fn := getattr(self._module, "input_fn", None):
            return input_fn(bytes(inputs.get_as_bytes()), content_type)
        document = decode(inputs, content_type, require_csv_headers=False)
        if self._takes_arrays:
            import numpy

            return numpy.atleast_2d(document["inputs"] if isinstance(document, dict) else document)
        return document["inputs"] if isinstance(document, dict) and document.keys() == {"inputs"} else document

    def _write(self, prediction: Any, inputs: Input) -> Output:
        accept = (inputs.get_property("accept") or "").partition(",")[0].strip()
        accept = JSON if not accept or "*" in accept else accept
        if formatter := find_marked(self._module, "output_formatter"):
            result = formatter(prediction)
            return result if isinstance(result, Output) else Output().add(result).add_property("Content-Type", accept)
        if output_fn := getattr(self._module, "output_fn", None):
            result = output_fn(prediction, accept)
            body, content_type = result if isinstance(result, tuple) else (result, accept)
            return Output().add(body).add_property("Content-Type", content_type)
        encode(output := Output(), {"predictions": prediction} if "json" in media_type(accept) else prediction, accept)
        return output
