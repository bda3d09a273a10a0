"""A pytest plugin that runs one shard of the tests, and notes each outcome at once, so that a crash loses none."""

import json
import os

LINES = 40  # of a failure


def _note(test, outcome, why=""):
    with open(os.environ["GPU_CHECK_OUTCOMES"], "a", encoding="utf-8") as file:
        print(json.dumps([test, outcome, "\n".join(why.splitlines()[-LINES:])]), file=file)


def pytest_collection_finish(session):
    shard, shards = map(int, os.environ["GPU_CHECK_SHARD"].split("/"))
    session.items[:] = session.items[shard::shards]
    for item in session.items:
        _note(item.nodeid, "not run", "its process ended before it")


def pytest_collectreport(report):
    if report.failed:
        _note(report.nodeid, "failed", report.longreprtext)


def pytest_runtest_logstart(nodeid):
    _note(nodeid, "unfinished", "its process ended in it")


def pytest_runtest_logreport(report):
    if report.skipped:
        _note(report.nodeid, "skipped", report.longrepr[2].removeprefix("Skipped: "))
    elif report.failed:
        _note(report.nodeid, "failed", report.longreprtext)
    elif report.when == "call":
        _note(report.nodeid, "passed")
