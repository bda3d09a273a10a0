"""A stand-in for a CUDA graph, in Triton's interpreter.

As a graph does, it replays torch's operations and Triton's launches on the tensors that they were recorded with, and
none of the Python between them. What would have a GPU wait for the host, or the reverse, cannot be recorded.
"""

from functools import partial
from unittest import mock

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode
from torch.utils._python_dispatch import TorchDispatchMode, _disable_current_modes
from torch.utils._pytree import tree_leaves
from triton.runtime.interpreter import InterpretedFunction

WAITS = {"item", "tolist", "__bool__", "__int__", "__float__", "__index__", "tensor", "nonzero", "bincount", "unique"}


class RefusingWaits(TorchFunctionMode):
    def __torch_function__(self, function, types, args=(), kwargs=None):
        if function.__name__ in WAITS:
            raise RuntimeError(f"{function.__name__} cannot be recorded in a graph")
        return function(*args, **(kwargs or {}))


class Recording(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.calls = []

    def __torch_dispatch__(self, function, types, args=(), kwargs=None):
        call = partial(function, *args, **(kwargs or {}))
        self.calls.append((call, result := call()))
        return result


def record(run):
    recording, launch = Recording(), InterpretedFunction.run

    def note_launch(*arguments, **options):
        recording.calls.append((partial(launch, *arguments, **options), None))
        with _disable_current_modes(), torch._C.DisableTorchFunction():
            launch(*arguments, **options)

    with mock.patch.object(InterpretedFunction, "run", note_launch), RefusingWaits(), recording:
        run()

    def replay():
        for call, recorded in recording.calls:
            for new, old in zip(tree_leaves(call()), tree_leaves(recorded), strict=True):
                if isinstance(old, Tensor) and new.data_ptr() != old.data_ptr():
                    old.copy_(new)

    return replay
