"""What keeps a run honest: whole set-ups, a rotating order, checked token counts and unmissed peaks."""

import os
import subprocess
import sys
from pathlib import Path

import pytest

from benchmarks.contenders.library import Library
from benchmarks.contenders.processes import PeakMemory
from benchmarks.harness import check_token_counts, running_order
from benchmarks.workspace import BenchmarkError, Workspace
from rollserve.client.stats import Trace
from rollserve.client.workloads import BenchRequest


def test_a_cached_folder_is_made_again_only_for_a_new_recipe(tmp_path: Path) -> None:
    made: list[Path] = []
    for recipe in ("old", "old", "new", "new"):
        Workspace(tmp_path).cached_folder("thing", recipe, made.append)
    assert len(made) == 2


def test_a_half_made_folder_is_thrown_away(tmp_path: Path) -> None:
    workspace = Workspace(tmp_path)

    def fail(folder: Path) -> None:
        (folder / "half").touch()
        workspace.run("step", [sys.executable, "-c", "raise SystemExit('disk full')"])

    with pytest.raises(BenchmarkError, match="disk full"):
        workspace.cached_folder("thing", "recipe", fail)
    folder = workspace.cached_folder("thing", "recipe", lambda folder: (folder / "whole").touch())
    assert (folder / "whole").exists()
    assert not (folder / "half").exists()


def test_the_order_rotates() -> None:
    assert list(running_order(["a", "b"], 3)) == [(1, "a"), (1, "b"), (2, "b"), (2, "a"), (3, "a"), (3, "b")]


@pytest.mark.parametrize("traces", [[], [Trace(0, [1], 8, 3)], [Trace(0, [1], 9, 4)]])
def test_different_work_fails_the_run(traces: list[Trace]) -> None:
    with pytest.raises(BenchmarkError):
        check_token_counts([BenchRequest("text", 8, 4)], traces)


def test_a_driver_that_dies_is_reported_with_its_log(tmp_path: Path) -> None:
    contender = Library([sys.executable, "-c", "raise SystemExit('no such model')"], {}, tmp_path / "log")
    contender.start()
    with pytest.raises(BenchmarkError, match="no such model"):
        contender.wait_until_loaded()
    contender.stop()


@pytest.mark.skipif(sys.platform != "linux", reason="high-water marks come from /proc")
def test_a_childs_peak_between_samples_is_counted() -> None:
    spike = 200_000_000
    with PeakMemory(os.getpid(), interval=3600) as alone:
        pass
    program = f"len(b'x' * {spike}); print(flush=True); input()"
    with subprocess.Popen([sys.executable, "-c", program], stdin=subprocess.PIPE, stdout=subprocess.PIPE) as child:
        assert child.stdout is not None
        with PeakMemory(os.getpid(), interval=3600) as with_child:
            child.stdout.readline()
        child.communicate(b"\n")
    assert with_child.bytes - alone.bytes > 0.9 * spike
