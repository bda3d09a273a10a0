"""What `rollserve batch` makes of files that are not plain JSON Lines, and of a line that fits no queue."""

import json

import pytest

from rollserve.cli.batch.requests import RequestsFile
from rollserve.config.properties import ConfigError
from tests.cli.test_batch import finish, launch, results
from tests.support.scripted import expected_text
from tests.support.server import body, json_lines, scripted_model

RECORDS = [{"inputs": "é\u2028", "parameters": {"max_new_tokens": 2}}, {"inputs": ["b", "c"]}]
LINES = [json.dumps(record, ensure_ascii=False) for record in RECORDS]
QUEUE = {"job_queue_size": 2, "option.max_rolling_batch_size": 2, "minWorkers": 0}
# The first fits only once a worker is ready, and the second never does.
TOO_MANY = [body(["a>"] * 4, 2), body(["b>"] * 5, 2), body("c>", 2)]


def read(tmp_path, text, encoding="utf-8", own_handler=False):
    (tmp_path / "in").write_text(text, encoding)
    return list(RequestsFile(tmp_path / "in").lines(own_handler))


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
@pytest.mark.parametrize(
    "text",
    [
        json.dumps(RECORDS, indent=2),
        json.dumps(RECORDS, indent=0).replace("\n", "\r\n"),
        json.dumps(RECORDS),
        "[" + ",\n".join(LINES) + "]",
        "\n".join(json.dumps(record, indent="\t") for record in RECORDS),
        "\n  ".join(LINES),
    ],
)
def test_the_same_records_however_they_are_laid_out(tmp_path, text, encoding):
    assert list(map(json.loads, read(tmp_path, text, encoding))) == RECORDS


def test_lines_stay_lines(tmp_path):
    assert read(tmp_path, '{"inputs": "cut",\n{"inputs": "b"}') == [b'{"inputs": "cut",\n', b'{"inputs": "b"}']
    assert read(tmp_path, '[{"n": 1}, {"n": 2}]', own_handler=True) == [b'[{"n": 1}, {"n": 2}]']


def test_a_broken_document_is_named_with_its_line(tmp_path):
    with pytest.raises(ConfigError, match=r"not JSON Lines but one JSON document.*line 3"):
        read(tmp_path, '[\n  {"inputs": "a"}\n  {"inputs": "b"}\n]')


def check_only_the_largest_failed(lines):
    fits, never, last = lines
    assert fits == [{"generated_text": expected_text("a>", 2)}] * 4
    assert (never["code"], "5 prompts" in never["error"], "job_queue_size" in never["error"]) == (503, True, True)
    assert last == {"generated_text": expected_text("c>", 2)}


def test_a_record_that_fits_no_queue_fails_alone(tmp_path):
    scripted_model(tmp_path / "models/m", QUEUE)
    (tmp_path / "in.jsonl").write_text(json.dumps(TOO_MANY, indent=2))
    log, status = finish(launch(tmp_path))
    assert (status, "3 request(s) done, of which 1 failed" in log) == (3, True)
    check_only_the_largest_failed(results(tmp_path))


def test_so_it_does_in_a_batch_transform(start):
    client, headers = start(model=QUEUE).ready().client, {"content-type": "application/jsonlines"}
    reply = client.post("/invocations", content=json.dumps(TOO_MANY[0]) + "\n", headers=headers)  # with no worker yet
    assert len(reply.json()) == 4
    reply = client.post("/invocations", content="\n".join(map(json.dumps, TOO_MANY)), headers=headers)
    check_only_the_largest_failed(json_lines(reply.text))
