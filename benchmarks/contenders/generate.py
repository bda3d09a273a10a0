"""`generate()` from transformers, which rollserve depends on already, so there is nothing to set up."""

import sys

from benchmarks.checkpoint import Checkpoint
from benchmarks.contenders.base import Contender
from benchmarks.contenders.library import Library
from benchmarks.workspace import Command, Workspace


def prepare(workspace: Workspace, checkpoint: Checkpoint) -> Contender:
    driver: Command = [sys.executable, "-m", "benchmarks.drivers.static_batches", checkpoint.folder]
    return Library(driver, {}, workspace.log("generate"))
