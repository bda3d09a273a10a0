"""The checks, each of which is some tests, and what became of them."""

import json
import re
from collections import Counter
from typing import NamedTuple

from tests.gpu.check.processes import OUT_OF_TIME, lacking_package, run_module


class Check(NamedTuple):
    name: str
    tests: str  # pytest's arguments
    rehearsal: str | None = "in Triton's interpreter"  # how it runs without a card, if it does
    shards: int = 1  # on a card, where most of the time goes to compiling

    @property
    def key(self):
        return re.sub(r"\W+", "-", self.name.lower())


ON_EVERY_DEVICE = "tests/runners/test_runners.py tests/runners/test_fallback.py tests/generation/test_disk_prefixes.py"
# The longest come first.
CHECKS = [
    Check("Architectures", f"{ON_EVERY_DEVICE} -k cuda", None, shards=4),
    Check(
        "Compiling", "tests/gpu/kernels/test_compiles.py", "for compute capability 8.0 and 9.0, with nothing launched"
    ),
    Check("Triton kernels", "tests/gpu/kernels/test_kernels.py", shards=2),
    Check("Quantized products", "tests/gpu/kernels/test_products.py", shards=4),
    Check(
        "Experts and recurrent state", "tests/gpu/kernels/test_experts.py tests/gpu/kernels/test_recurrent.py", shards=2
    ),
    Check("Whole models", "tests/gpu/test_models.py", shards=2),
    Check("Quantized models", "tests/gpu/test_quantized_models.py", shards=3),
    Check("Graphs", "tests/gpu/test_graphs.py", "in Triton's interpreter, with a stand-in for each graph"),
    Check("NCCL", "tests/gpu/test_ranks.py", "without NCCL: a server on the CPU, and the interpreter over gloo"),
    Check("Killed worker", "tests/gpu/test_killed_worker.py"),
    Check("LoRA", "tests/gpu/test_lora.py"),
    Check("Memory", "tests/gpu/test_memory.py", "on the CPU, with torch's error raised on purpose"),
    Check("Sampler", "tests/gpu/test_sampler.py tests/generation/test_batch_sampler.py", "on the CPU"),
]


class Outcome(NamedTuple):
    test: str
    kind: str  # passed, failed, skipped (this machine cannot run it) or not run (it should have)
    why: str = ""

    @classmethod
    def of_failure(cls, test, text):
        return cls(test, "not run", why) if (why := lacking_package(text)) else cls(test, "failed", text)


def run_shard(check, shard, shards, logs, deadline):
    name = f"{check.key}-{shard + 1}"
    notes = logs / f"{name}.jsonl"
    notes.write_text("")
    options = ["-m", "", "-q", "--tb=short", "--continue-on-collection-errors"]
    options += ["-p", "no:cacheprovider", "-p", "tests.gpu.check.outcomes"]
    variables = {"GPU_CHECK_OUTCOMES": str(notes), "GPU_CHECK_SHARD": f"{shard}/{shards}", "OMP_NUM_THREADS": "2"}
    variables["PYTEST_DISABLE_PLUGIN_AUTOLOAD"] = "1"  # The tests need none of those that a machine happens to have.
    ending = run_module(["pytest", *check.tests.split(), *options], logs / f"{name}.log", deadline, variables)
    outcomes = {}
    for test, kind, why in map(json.loads, notes.read_text().splitlines()):
        if kind == "failed":
            outcomes[test] = Outcome.of_failure(test, why)
        elif kind == "unfinished":  # It hung, or took its process down.
            outcomes[test] = Outcome(test, "failed", f"{OUT_OF_TIME if ending.status is None else why}\n{ending.tail}")
        else:
            outcomes[test] = Outcome(test, kind, OUT_OF_TIME if kind == "not run" and ending.status is None else why)
    notes.unlink()
    if outcomes:
        return list(outcomes.values())
    return [Outcome(name, "not run", OUT_OF_TIME) if ending.status is None else Outcome.of_failure(name, ending.tail)]


def verdict(outcomes, has_card):
    """Only what has run whole, and on a card, has passed."""
    kinds = Counter(outcome.kind for outcome in outcomes)
    if kinds["failed"]:
        return "FAILED"
    if not kinds["passed"]:
        return "not run"
    if not has_card:
        return "partly rehearsed" if kinds["not run"] else "rehearsed"
    return "passed" if kinds["passed"] == len(outcomes) else "partly run"
