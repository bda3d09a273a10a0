"""Token streaming for handlers that load a transformers model themselves."""

from collections.abc import Callable, Iterator
from typing import Any

ENGINES = ("Accelerate", "DeepSpeed", "transformers-neuronx")


def _stream_tokens(model: Any, tokenizer: Any, inputs: Any, device: Any = None, **kwargs: Any) -> Iterator[list[str]]:
    from rollserve_engine.tasks.generation.streaming_utils import stream_tokens

    return stream_tokens(model, tokenizer, inputs, kwargs)


class StreamingUtils:
    """Both forms yield each step's new text for each prompt. `device` is not needed: the model knows its own."""

    @staticmethod
    def get_stream_generator(execution_engine: str) -> Callable[..., Iterator[list[str]]]:
        if execution_engine not in ENGINES:
            raise ValueError(f"the engine must be one of {', '.join(ENGINES)}, not {execution_engine!r}")
        return _stream_tokens

    @staticmethod
    def use_hf_default_streamer(
        model: Any, tokenizer: Any, inputs: Any, device: Any = None, **kwargs: Any
    ) -> Iterator[list[str]]:
        """Follows the model's generation config, and yields the prompts first."""
        from rollserve_engine.tasks.generation.streaming_utils import stream_generate

        return stream_generate(model, tokenizer, inputs, kwargs)
