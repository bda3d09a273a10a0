"""A pytest plugin that runs one shard of the tests, and notes each outcome at once, so that a crash loses none."""

import json
import os


def _explain(report):
    """The log has the cause of a step down."""
    return "\n".join([*report.longreprtext.splitlines()[-30:], *report.caplog.splitlines()[-10:]])


def _note(test, outcome, why=""):
    with open(os.environ["GPU_CHECK_OUTCOMES"], "a", encoding="utf-8") as file:
        print(json.dumps([test, outcome, why]), file=file)


def pytest_collection_finish(session):
    shard, shards = map(int, os.environ["GPU_CHECK_SHARD"].split("/"))
    session.items[:] = session.items[shard::shards]
    for item in session.items:
        _note(item.nodeid, "not run", "its process ended before it")


def pytest_collectreport(report):
    if report.failed:
        _note(report.nodeid, "failed", _explain(report))


def pytest_runtest_logstart(nodeid):
    _note(nodeid, "unfinished", "its process ended in it")


def pytest_runtest_logreport(report):
    if report.skipped:
        _note(report.nodeid, "skipped", report.longrepr[2].removeprefix("Skipped: "))
    elif report.failed:
        _note(report.nodeid, "failed", _explain(report))
    elif report.when == "call":
        _note(report.nodeid, "passed")
