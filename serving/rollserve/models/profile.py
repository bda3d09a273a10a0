"""What a model is, for a client that has to choose one."""

from enum import StrEnum
from typing import NamedTuple

from rollserve_engine.metadata.context import stated_context
from rollserve_engine.protocol.control import Ready

from ..planning.mode import Mode
from ..planning.spec import ModelSpec


class Kind(StrEnum):
    CHAT = "chat"
    COMPLETION = "completion"
    VISION = "vision"  # a chat that takes images
    EMBEDDING = "embedding"
    RERANK = "rerank"
    SPEECH = "speech"
    OTHER = "other"  # another task, or a user's own handler


BY_TASK: dict[str | None, Kind] = {
    "text-embedding": Kind.EMBEDDING,
    "feature-extraction": Kind.EMBEDDING,
    "automatic-speech-recognition": Kind.SPEECH,
}


class Profile(NamedTuple):
    kind: Kind | None = None
    task: str | None = None
    context: int | None = None


def profile_of(spec: ModelSpec, ready: Ready | None) -> Profile:
    """What a worker has said beats what the files promise."""
    plan = spec.plan
    if plan.mode is not Mode.ROLLING:
        kind = BY_TASK.get(plan.task) or (Kind.RERANK if plan.retrieval else Kind.OTHER)
        return Profile(kind, plan.task, (ready and ready.input_limit) or None)
    if ready:
        sees, context = ready.takes_images, ready.max_length or None
    else:
        inner = spec.config.get("text_config")
        limits = (stated_context(inner if isinstance(inner, dict) else spec.config), spec.settings.max_model_len)
        sees, context = not (spec.why_no_images or spec.settings.backend_class), min(filter(None, limits), default=None)
    kind = Kind.COMPLETION if not spec.has_chat_template else Kind.VISION if sees else Kind.CHAT
    # Not the plan's: by the name of its class, a vision model passes for an encoder and a decoder.
    return Profile(
        kind, "text2text-generation" if spec.config.get("is_encoder_decoder") else "text-generation", context
    )
