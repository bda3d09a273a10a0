import shutil
import threading
from concurrent.futures import ThreadPoolExecutor
from itertools import groupby

from tests.support.origins import properties, tar_of, write_files
from tests.support.scripted import expected_text, prompt
from tests.support.server import scripted_model, text_of, wait_until


def test_an_edit_replaces_the_workers_with_no_failed_request(start, tmp_path):
    server = start("--watch", model={}).ready()
    directory, texts, done = tmp_path / "models/m", [], threading.Event()

    def keep_asking():
        while not done.is_set():
            texts.append(server.generate(prompt(delay=0.005)))

    with ThreadPoolExecutor(1) as pool:
        asking = pool.submit(keep_asking)
        try:
            scripted_model(directory, {"maxWorkers": "lots"})
            server.wait_for_log(r"m keeps its old workers: .*serving.properties:2: maxWorkers must be")
            scripted_model(directory, {"option.load_error": tmp_path, "minWorkers": 0})
            server.wait_for_log("m keeps its old workers: the script says no")
            assert server.client.get("/ping").status_code == 200
            scripted_model(directory, {"option.salt": "new"})
            wait_until(lambda: asking.done() or texts[-1] != texts[0])
        finally:
            done.set()
        asking.result()
    assert [text for text, _ in groupby(texts)] == [expected_text(prompt(delay=0.005), 8, salt) for salt in ("", "new")]


def test_a_dropped_directory_loads_once_it_is_still_and_a_removed_one_drains(start, tmp_path, gate):
    server = start("--watch").ready()
    directory = scripted_model(tmp_path / "models/m")
    with (directory / "weights").open("wb", buffering=0) as copy:
        # A copy that goes on for longer than the time in which a directory counts as still.
        wait_until(lambda: copy.write(b"x") and copy.tell() > 200)
        assert server.client.get("/models").json() == {"models": []}
    server.wait_for_log(r"m worker \d+ is ready")

    stream = server.stream(prompt(say="ab", hold=f"1:{gate}")).read(1)
    shutil.rmtree(directory)
    wait_until(lambda: server.client.get("/models/m").status_code == 404)
    gate.touch()
    assert text_of(stream.read().records) == "ab"


def test_an_archive_is_watched_and_a_reload_keeps_the_bounds_that_were_put(start, tmp_path):
    def groups():
        return [(group["minWorkers"], group["maxWorkers"]) for group in server.describe()["workerGroups"]]

    server, store = start("--watch").ready(), tmp_path / "models"
    write_files(store, {"m.tar.gz": tar_of(properties(minWorkers=0))})
    wait_until(lambda: server.client.put("/models/m?max_worker=3").status_code == 200)
    write_files(store, {"m.tar.gz": tar_of(properties(minWorkers=1, maxWorkers=1, option_salt="new"))})
    server.wait_for_log("m now serves with its new files")
    assert (groups(), server.generate("a>")) == ([(1, 3)], expected_text("a>", 8, "new"))
    (store / "m.tar.gz").unlink()
    wait_until(lambda: server.client.get("/models/m").status_code == 404)


def test_a_failed_start_leaves_the_server_up_until_the_file_is_mended(start, tmp_path):
    server = start("--watch", model={"job_queue_size": "long"}).ready()
    assert "serving.properties:2" in server.describe()["error"]
    assert server.client.get("/ping").status_code == 500
    scripted_model(tmp_path / "models/m")
    wait_until(lambda: server.client.get("/ping").status_code == 200)
    entry = server.client.get("/v1/models/m").json()
    assert (entry["kind"], entry["task"], entry["max_model_len"]) == ("completion", "text-generation", 100_000)
