"""Decorators for a model.py."""

from rollserve_engine.handlers.djl.decorators import init_handler, input_formatter, prediction_handler

__all__ = ["init_handler", "input_formatter", "prediction_handler"]
