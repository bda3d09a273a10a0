"""The parts of an input or an output."""

from rollserve_engine.handlers.djl.containers import PairList

__all__ = ["PairList"]
