"""`rollserve batch`, as a process of its own."""

import json
import os
import signal
import subprocess
import sys

import pytest

from tests.support.scripted import expected_text, prompt
from tests.support.server import REPOSITORY, TIMEOUT, body, handler_model, json_lines, scripted_model, wait_until

DOUBLES = """
    import os
    from djl_python import Output

    def handle(inputs):
        if not inputs.is_empty():
            asked = inputs.get_as_json()
            if os.path.exists(asked.get("fatal", "")):
                os._exit(1)
            return Output().add_as_json({"n": 2 * asked["n"]})
"""


def launch(home, *flags):
    path = os.pathsep.join(filter(None, [str(REPOSITORY), os.environ.get("PYTHONPATH")]))
    command = [sys.executable, "-m", "rollserve", "batch", "in.jsonl", "-o", "out.jsonl", *flags]
    return subprocess.Popen(command, cwd=home, env=os.environ | {"PYTHONPATH": path}, stderr=subprocess.PIPE, text=True)


def finish(process):
    return process.communicate(timeout=TIMEOUT)[1], process.returncode


def write_requests(home, documents, encoding="utf-8"):
    (home / "in.jsonl").write_text("".join(json.dumps(d, ensure_ascii=False) + "\r\n" for d in documents), encoding)


def results(home):
    return json_lines((home / "out.jsonl").read_text())


def test_a_killed_run_resumes_with_no_record_lost_or_doubled(tmp_path, gate):
    scripted_model(tmp_path / "models/m", {"option.max_rolling_batch_size": 4})
    prompts = [prompt(hold=f"0:{gate}") if index == 30 else f"é{index}>" for index in range(60)]
    write_requests(tmp_path, [body(text, 3 + index % 7) for index, text in enumerate(prompts)], "utf-16")
    output, first = tmp_path / "out.jsonl", launch(tmp_path)
    wait_until(lambda: output.exists() and output.read_bytes().count(b"\n") >= 20)
    assert "another run is writing" in finish(launch(tmp_path))[0]
    first.send_signal(signal.SIGKILL)
    finish(first)
    with output.open("a") as file:
        file.write('{"generated_te')
    gate.touch()
    log, status = finish(launch(tmp_path))
    assert (status, "Resuming after" in log, (tmp_path / "out.jsonl.resume").exists()) == (0, True, False)
    assert results(tmp_path) == [{"generated_text": expected_text(t, 3 + i % 7)} for i, t in enumerate(prompts)]


def test_bad_lines_fail_alone_and_a_finished_output_is_kept(tmp_path):
    handler_model(tmp_path / "doubles", DOUBLES)
    (tmp_path / "in.jsonl").write_bytes(b'\xef\xbb\xbf{"n": 1}\n\n{"n": "\xff"}\n{}\n{"n": 4}')
    log, status = finish(launch(tmp_path, "-m", "doubles"))
    assert (status, "4 request(s) done, of which 2 failed" in log) == (3, True)
    assert [line.get("n") or line["code"] for line in results(tmp_path)] == [2, 424, 424, 8]
    assert "--overwrite replaces it" in finish(launch(tmp_path, "-m", "doubles"))[0]
    write_requests(tmp_path, [{"n": 5}])
    assert (finish(launch(tmp_path, "-m", "doubles", "--overwrite"))[1], results(tmp_path)) == (0, [{"n": 10}])


def test_a_failed_model_stops_the_run_and_a_changed_input_is_not_resumed(tmp_path, gate):
    handler_model(tmp_path / "models/m", DOUBLES, {"retry_threshold": 0})
    documents = [{"n": 1}, {"n": 2, "fatal": str(gate)}, {"n": 3}]
    write_requests(tmp_path, documents)
    gate.touch()
    assert (finish(launch(tmp_path))[1], results(tmp_path)) == (1, [{"n": 2}])
    gate.unlink()
    write_requests(tmp_path, documents[::-1])
    assert "another input or model" in finish(launch(tmp_path))[0]
    write_requests(tmp_path, documents)
    assert (finish(launch(tmp_path))[1], results(tmp_path)) == (0, [{"n": 2}, {"n": 4}, {"n": 6}])


@pytest.mark.parametrize(
    ("flags", "error"), [((), "name a model with -m"), (("-m", "a", "-o", "in.jsonl"), "not the input")]
)
def test_mistakes_are_named(tmp_path, flags, error):
    for name in "ab":
        handler_model(tmp_path / "models" / name, DOUBLES)
    write_requests(tmp_path, [{"n": 1}])
    log, status = finish(launch(tmp_path, *flags))
    assert (status, error in log) == (1, True)


@pytest.mark.parametrize(
    ("folder", "flags", "variable", "value"),
    [("models/m", [], "SAGEMAKER_MULTI_MODEL", "true"), ("m", ["-m", "./m"], "HF_MODEL_ID", "/no/such/model")],
)
def test_a_containers_variables_do_not_hide_the_model(tmp_path, monkeypatch, folder, flags, variable, value):
    monkeypatch.setenv(variable, value)
    handler_model(tmp_path / folder, DOUBLES)
    write_requests(tmp_path, [{"n": 2}])
    log, status = finish(launch(tmp_path, *flags))
    assert status == 0, log
    assert results(tmp_path) == [{"n": 4}]
