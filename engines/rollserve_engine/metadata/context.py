"""How many tokens a checkpoint was made for."""

from .architectures import Config

LENGTH_FIELDS = ("max_position_embeddings", "max_seq_len", "max_decoder_position_embeddings")


def stated_context(text_config: Config) -> int | None:
    stated = (text_config.get(name) for name in LENGTH_FIELDS)
    return next((int(value) for value in stated if isinstance(value, int | float) and value > 0), None)
