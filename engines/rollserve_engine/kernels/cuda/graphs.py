"""CUDA graphs: a recorded step costs one launch instead of a dozen for each layer."""

from collections.abc import Callable

import torch

from .plan import TILE_TOKENS, Extent

# The batch sizes to capture. In a larger step, the arithmetic hides the launches.
ROWS = (1, 2, 4, 8, 16, 24, 32, 48, 64, 96, 128, 160, 192, 256, 320, 384, 448, 512)
MIN_PREFILL_ROWS = 16
MAX_PREFILLS = 16


def padded_extents(max_rows: int, max_sequences: int) -> list[Extent]:
    """The sizes to record, cheapest first: steps that only decode, then steps with prompts in them."""

    def up_to(limit: int) -> list[int]:
        return sorted({min(rows, limit) for rows in ROWS})

    decoding = [Extent(rows, rows, 0) for rows in up_to(min(max_rows, max_sequences))]
    mixed = [
        Extent(rows, min(rows, max_sequences), rows // TILE_TOKENS + min(max_sequences, MAX_PREFILLS))
        for rows in up_to(max_rows)
        if rows >= MIN_PREFILL_ROWS
    ]
    return decoding + mixed


class Recorder:
    """Its graphs share their scratch memory, since they never run at the same time."""

    def __init__(self, device: torch.device) -> None:
        self._device = device
        self._stream = torch.cuda.Stream(device)
        self._pool = torch.cuda.graph_pool_handle()

    def __call__(self, run: Callable[[], None]) -> Callable[[], None]:
        graph = torch.cuda.CUDAGraph()
        torch.cuda.synchronize(self._device)
        with torch.cuda.device(self._device), torch.cuda.stream(self._stream):
            run()  # cuBLAS sets itself up for a stream and a shape on first use, which cannot be recorded.
            self._stream.synchronize()
            graph.capture_begin(self._pool, capture_error_mode="thread_local")
            try:
                run()
            finally:
                graph.capture_end()
        return graph.replay
