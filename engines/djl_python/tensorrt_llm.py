"""DJL's TensorRT-LLM handler. It is our one built-in handler: the model's settings choose the back end."""

from rollserve_engine.handlers.service import HuggingFaceService as TRTLLMService
from rollserve_engine.handlers.service import handle

__all__ = ["TRTLLMService", "handle"]
