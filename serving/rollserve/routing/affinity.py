"""Sends a prompt to the worker that last saw its session or its prefix, whose prefix cache probably holds it still."""

from collections import OrderedDict
from collections.abc import Sequence

from ..replicas.worker import Worker

LENGTHS = (8192, 2048, 512, 128)  # Prefix lengths. A shorter one is cheaper to compute again than to wait for.
REMEMBERED = 4096
SLACK = 4  # jobs that the holder may have beyond the least loaded worker


class PrefixAffinity:
    def __init__(self) -> None:
        self._holders: OrderedDict[int, int] = OrderedDict()

    def choose(self, prompt_ids: list[int], candidates: Sequence[Worker], session: str | None = None) -> Worker:
        idlest = min(candidates, key=lambda worker: len(worker.jobs))
        near = {worker.id: worker for worker in candidates if len(worker.jobs) <= len(idlest.jobs) + SLACK}
        keys = [hash(tuple(prompt_ids[:length])) for length in LENGTHS if len(prompt_ids) > length]
        if session and prompt_ids:
            keys.insert(0, hash(session))
        chosen = next((near[holder] for holder in map(self._holders.get, keys) if holder in near), idlest)
        for key in keys:
            self._holders[key] = chosen.id
            self._holders.move_to_end(key)
        while len(self._holders) > REMEMBERED:
            self._holders.popitem(last=False)
        return chosen
