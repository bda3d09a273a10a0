"""What the console says of a model that fails, grows, sleeps or goes, and what becomes of a chat meanwhile."""

import os
import signal

import pytest
from playwright.sync_api import expect

from tests.console.page import ask, button, card, register, unlock, wait_for_end
from tests.support.scripted import CHAT_TEMPLATE, prompt
from tests.support.server import handler_model, scripted_model

pytestmark = pytest.mark.slow

CHAT = {"option.chat_template": CHAT_TEMPLATE}
FAILS_ON_CUE = """
    import pathlib, time

    while not pathlib.Path({gate!r}).exists():
        time.sleep(0.02)
    raise ValueError("no weights today")

    def handle(inputs): ...
"""


def expect_state(page, state, name="m"):
    expect(card(page, name).locator("summary .badge")).to_have_text(state)


def test_a_failed_start_and_a_bad_edit_are_shown_and_can_be_mended(visit, start, tmp_path):
    server = start("--watch", model={"option.max_rolling_batch_size": "many"}).ready()
    page, folder = visit(server.url, "/"), tmp_path / "models/m"
    expect_state(page, "Failed")
    expect(card(page).locator(".notice.bad")).to_contain_text("models/m/serving.properties:2")
    scripted_model(folder)
    expect_state(page, "Healthy")

    scripted_model(folder, {"minWorkers": 1, "job_queue_size": "long"})
    expect(card(page).locator(".notice.warn")).to_contain_text("models/m/serving.properties:3")
    expect_state(page, "Healthy")
    scripted_model(folder)
    expect(card(page).locator(".notice.warn")).to_be_hidden()


def test_the_cause_outlasts_a_server_that_exits(visit, start, tmp_path, gate):
    handler_model(tmp_path / "models/m", FAILS_ON_CUE.format(gate=str(gate)))
    server = start().listening()
    page = visit(server.url)
    expect_state(page, "Loading")
    gate.touch()
    expect(page.locator("#connection")).to_have_text("Exited")
    expect(page.locator("#trouble")).to_contain_text("no weights today")
    expect(page.locator("#trouble")).to_contain_text("model.py")
    assert server.process.wait() == 1


def test_sleep_waking_growth_a_crash_and_draining(visit, start, tmp_path, gate):
    server = start(model={"minWorkers": 0, "maxWorkers": 1, "option.load_gate": gate}).ready()
    page = visit(server.url)
    expect_state(page, "Asleep")
    ask(page, prompt(say="up"))
    expect_state(page, "Waking")
    gate.touch()
    wait_for_end(page, "the model")
    expect(card(page)).to_contain_text("MB private")

    def behind_the_gate(change, state):
        gate.unlink()
        change()
        expect_state(page, state)
        gate.touch()
        expect_state(page, "Healthy")

    behind_the_gate(lambda: server.client.put("/models/m?min_worker=2&synchronous=false"), "Scaling up")
    worker = server.workers()[0]
    behind_the_gate(lambda: os.kill(worker["pid"], signal.SIGKILL), "Restarting")
    expect(card(page).locator(".faults")).to_contain_text(f"Worker {worker['id']} was killed")

    expect(ask(page, prompt(say="one two", hold=f"3:{tmp_path / 'hold'}"))).to_have_text("one")
    button(card(page), "Unload").click()
    button(page.get_by_role("dialog"), "Unload").click()
    expect(page.locator("#unlisted")).to_contain_text("Draining: old workers of m have 1 request to finish.")
    (tmp_path / "hold").touch()
    expect(page.locator("#unlisted")).to_be_empty()


def test_a_chat_is_neither_lost_nor_redirected(visit, start, tmp_path):
    scripted_model(tmp_path / "models/other", CHAT | {"minWorkers": 0})
    server = start(model=CHAT).ready()
    page = visit(server.url, viewport={"width": 1280, "height": 720})
    expect(page.locator("select")).to_have_value("m")
    ask(page, first := prompt(say="one"))
    wait_for_end(page, "the model")
    page.get_by_role("radio", name="Completion").check()
    expect(page.locator("#conversation")).to_have_text("Your chat with m is kept.")
    page.get_by_role("radio", name="Chat").check()
    expect(page.locator(".answer")).to_have_text("one")

    height = page.locator("#transcript").bounding_box()["height"]
    page.get_by_text("As a curl command").click()
    page.locator("#prompt").fill("long " * 2000)
    assert page.locator("#transcript").bounding_box()["height"] == height

    server.client.delete("/models/m")
    expect(page.locator("#conversation")).to_contain_text("m is no longer loaded.")
    expect(page.locator("select")).to_have_value("m")
    expect(button(page, "Send")).to_be_disabled()
    register(server, "m", tmp_path / "models/m")
    expect(button(page, "Send")).to_be_enabled()

    page.locator("select").select_option("other")
    expect(page.locator("#conversation")).to_contain_text("This chat was with m. Send gives all of it to other")
    with page.expect_request("**/v1/chat/completions") as sent:
        ask(page, prompt(say="two"))
    assert (sent.value.post_data_json["model"], sent.value.post_data_json["messages"][0]["content"]) == ("other", first)


def test_a_version_is_chosen_and_a_keys_usage_is_shown(visit, start, tmp_path):
    for version in "12":
        scripted_model(tmp_path / version, {"minWorkers": 0})
    (tmp_path / "keys.toml").write_text('[team]\nkey = "team-secret"\n')
    settings = {"api_keys_file": "keys.toml", "management_api_key": "admin-secret"}
    server = start("-m", "m:1=./1", "-m", "m:2=./2", settings=settings).ready()
    page = visit(server.url)
    unlock(page, "team-secret")
    page.locator("select").select_option("m:2")
    expect(ask(page, prompt(say="two"))).to_have_text("two")
    wait_for_end(page, "the model")
    unlock(page, "admin-secret")
    expect_state(page, "Healthy", "m:2")
    expect_state(page, "Asleep", "m:1")
    # Its second request is the poll that was refused.
    expect(page.locator("#keys tbody td")).to_have_text(["team", "2", "0", str(len(prompt(say="two"))), "4"])


def test_a_model_waits_for_the_memory_of_one_that_drains(visit, start, tmp_path, gate):
    scripted_model(tmp_path / "models/busy", {"minWorkers": 0})
    server = start(model={"minWorkers": 0}, settings={"memory_budget_mb": 1200}).ready()
    stream = server.stream(prompt(hold=f"2:{gate}"), path="/predictions/busy").read(1)
    page = visit(server.url)
    page.locator("select").select_option("m")
    answer = ask(page, prompt(say="at last"))
    expect_state(page, "Waiting for memory")
    expect_state(page, "Draining", "busy")
    gate.touch()
    stream.read()
    expect(answer).to_have_text("at last")
    expect_state(page, "Asleep", "busy")
