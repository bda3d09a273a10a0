from ..cache import file_digest as digest
from .steps import cached_build as obtain

__all__ = ["digest", "obtain"]
