import logging

from rollserve.replicas.process import log_output


def test_a_workers_lines_go_to_their_logger_at_their_level(caplog):
    caplog.set_level(logging.INFO)
    for line in ("ERROR it broke", "printed", "WARNING [METRICS]Latency.Milliseconds:3"):
        log_output("w", line)
    assert caplog.record_tuples == [
        ("rollserve.worker", logging.ERROR, "w: it broke"),
        ("rollserve.worker", logging.INFO, "w: printed"),
        ("rollserve.metrics", logging.INFO, "w: [METRICS]Latency.Milliseconds:3"),
    ]
