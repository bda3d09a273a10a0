"""The values of `option.entryPoint`: the user's own code, or one of the handlers that came with DJL."""

from .value_types import InvalidValue, ValueType, closest

PACKAGE = "djl_python."
NATIVE = ("djl_python.huggingface", "djl_python.deepspeed")
# They take the same requests as the native ones.
SUBSTITUTED = {
    "djl_python.lmi_vllm.vllm_async_service": "vLLM",
    "djl_python.lmi_trtllm.trtllm_async_service": "TensorRT-LLM",
    "djl_python.tensorrt_llm": "TensorRT-LLM",
    "djl_python.tensorrt_llm_python": "TensorRT-LLM",
    "djl_python.transformers_neuronx": "Neuron",
    "djl_python.fastertransformer": "FasterTransformer",
}
# They are served only through a model.py's `model_fn` and its family.
TABULAR = {"djl_python.sklearn_handler": "scikit-learn models", "djl_python.xgboost_handler": "XGBoost models"}
UNSUPPORTED = {
    "djl_python.stable_diffusion": "diffusion models",
    "djl_python.stable_diffusion_inf2": "diffusion models",
    "djl_python.sagemaker": "the SageMaker SDK's pickled models",
}


def _entry_point(text: str) -> str:
    name = text.lower().replace("-", "_")  # Early releases had hyphens in these names.
    if not name.startswith(PACKAGE):
        return text
    if name in UNSUPPORTED:
        raise InvalidValue(
            "write a model.py that loads the model, and remove this key",
            f"is DJL's handler for {UNSUPPORTED[name]}, which rollserve does not have",
        )
    if name not in (*NATIVE, *SUBSTITUTED, *TABULAR):
        guess = closest(name, (*NATIVE, *SUBSTITUTED, *TABULAR)) or NATIVE[0]
        raise InvalidValue(f"did you mean {guess}?", "is not a built-in handler")
    return name


ENTRY_POINT = ValueType("a file or a module", _entry_point, free_text=True)
