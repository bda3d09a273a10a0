"""Arrays as NDList bytes."""

from rollserve_engine.handlers.djl.arrays import from_nd_list, to_nd_list

__all__ = ["from_nd_list", "to_nd_list"]
