"""Compiles each new grammar first in a child process, which may crash or be killed.

llguidance cannot be interrupted, and a short schema can keep it busy for minutes or overflow its stack.
"""

import contextlib
import json
import resource
import signal
import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor
from queue import Empty, SimpleQueue
from typing import Any

from ..protocol.sampling_params import Constraint
from ..schemas.json_schema import resolve_reference
from .bindings import SPECIAL, build_ll_tokenizer, error_of, start_matcher

MAX_SECONDS = 1.0  # of CPU time, so that a busy machine refuses no more than an idle one
MAX_BYTES = 2 << 30
STACK_BYTES = 1 << 20  # less than the worker's own threads have


class DryRunner:
    def __init__(self) -> None:
        self._idle: SimpleQueue[subprocess.Popen[bytes]] = SimpleQueue()

    def unsupported_reason(self, constraint: Constraint, grammar: str) -> str | None:
        """Why the grammar must not be compiled in the worker."""
        schemas = [constraint.schema, *(tool.schema for tool in (constraint.calls.tools if constraint.calls else ()))]
        process = self._take()
        assert process.stdin
        assert process.stdout
        with contextlib.suppress(BrokenPipeError):
            process.stdin.write(json.dumps([grammar, *filter(None, schemas)]).encode() + b"\n")
            process.stdin.flush()
        if answer := process.stdout.readline():
            self._idle.put(process)
            return str(json.loads(answer)) or None
        process.communicate()
        if process.returncode == -signal.SIGPROF:
            return (
                f"compiling it takes more than {MAX_SECONDS:g} s; "
                "look for a large `multipleOf`, or for thousands of properties or alternatives"
            )
        if process.returncode < 0:
            return "it is too large, or its references nest too deeply, to be compiled"
        raise RuntimeError(f"the process that tries grammars ended with status {process.returncode}")

    def _take(self) -> "subprocess.Popen[bytes]":
        with contextlib.suppress(Empty):
            while (process := self._idle.get_nowait()).poll() is not None:
                process.communicate()
            return process
        return subprocess.Popen([sys.executable, "-P", "-m", __name__], stdin=subprocess.PIPE, stdout=subprocess.PIPE)


def infinite_reference(root: Any) -> str | None:
    """A `$ref` that requires itself. llguidance accepts one, and the text then nests until it is cut off."""
    finite: set[str] = set()

    def search(schema: Any, entered: frozenset[str]) -> str | None:
        if not isinstance(schema, dict):
            return None
        reference = schema.get("$ref")
        if reference and reference not in finite:
            target = resolve_reference(root, reference)
            if found := reference if reference in entered else search(target, entered | {reference}):
                return str(found)
            finite.add(reference)
        for branches in filter(None, (schema.get("anyOf"), schema.get("oneOf"))):
            if all(found := search(branch, entered) for branch in branches):
                return found
        needed = list(schema.get("allOf", ()))
        if schema.get("type") == "object":
            needed += map(schema.get("properties", {}).get, schema.get("required", ()))
        if schema.get("type") == "array" and schema.get("minItems", 0) > len(schema.get("prefixItems", ())):
            needed.append(schema.get("items"))
        return next(filter(None, (search(part, entered) for part in needed)), None)

    with contextlib.suppress(RecursionError):
        return search(root, frozenset("#"))
    return None


def main() -> None:
    """Answers each line with the reason why its grammar is unsupported, or with "", until the worker is gone."""
    for limit, value in ((resource.RLIMIT_CORE, 0), (resource.RLIMIT_AS, MAX_BYTES)):
        with contextlib.suppress(ValueError, OSError):  # macOS does not bound memory.
            resource.setrlimit(limit, (value, value))
    threading.stack_size(STACK_BYTES)
    ll_tokenizer = build_ll_tokenizer([*(bytes([byte]) for byte in range(255)), SPECIAL + b"<end>"], 255)

    def unsupported_reason(grammar: str, *schemas: str) -> str:
        matcher = start_matcher(grammar, ll_tokenizer)
        matcher.compute_bitmask()
        if matcher.is_error():
            return error_of(matcher)
        reference = next(filter(None, (infinite_reference(json.loads(schema)) for schema in schemas)), None)
        return f"every value must hold another {reference!r}, so none is finite" if reference else ""

    with ThreadPoolExecutor(1) as small_stack:
        for line in sys.stdin.buffer:
            signal.setitimer(signal.ITIMER_PROF, MAX_SECONDS)  # Nothing handles the signal, so it kills.
            print(json.dumps(small_stack.submit(unsupported_reason, *json.loads(line)).result()), flush=True)


if __name__ == "__main__":
    main()
