"""The names that a DJL Serving handler imports. All of them are implemented in `rollserve_engine.handlers`."""

from rollserve_engine.handlers.djl.containers import PairList
from rollserve_engine.handlers.djl.inputs import Input
from rollserve_engine.handlers.djl.outputs import Output

__all__ = ["Input", "Output", "PairList"]
__version__ = "0.36.0"  # the release of DJL Serving whose interface this is
