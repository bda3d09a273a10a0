"""The console in headless Chromium, against real servers."""

import json
import os
import re
import signal
import subprocess
from pathlib import Path
from urllib.parse import quote, urlsplit

import pytest
from playwright.sync_api import expect

from tests.console.page import ask, button, card, register, unlock, wait_for_end
from tests.support.scripted import CHAT_TEMPLATE, expected_text, prompt
from tests.support.server import Server, body, handler_model, scripted_model, write_properties

pytestmark = pytest.mark.slow

MARKUP = "<s>a<img src=x>&amp;'\"#?%" + "long" * 20
SURVEY = [["peer-aaaaaa", 0, 5, 0.012], ["peer-bbbbbb", 3, 8], ["peer-cccccc", 8, 12, None, MARKUP]]
ECHO = """
    from djl_python import Output

    def handle(inputs):
        return None if inputs.is_empty() else Output().add(inputs.get_as_json()["prompt"].upper())
"""


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    home = tmp_path_factory.mktemp("console")
    (home / "survey").write_text(json.dumps(SURVEY))
    properties = {
        "option.backend_class": "tests.support.scripted_swarm:SurveyedBackend",
        "option.survey": home / "survey",
        "option.chat_template": CHAT_TEMPLATE,
        "option.max_rolling_batch_size": 2,
    }
    scripted_model(home / "models/m", properties)
    handler_model(
        home / "models/echo", ECHO, {"minWorkers": 0, "option.chat_template": MARKUP + "{{ x }}", "option.<s>": 1}
    )
    with Server(home) as server:
        yield server.ready()


@pytest.fixture
def page(visit, server):
    page = visit(server.url)
    expect(page.get_by_role("combobox", name="Model")).to_have_value("m")
    return page


def figure(page, name):
    return card(page).get_by_role("figure", name=name).locator("strong")


def wait_for_polls(page, count=2):
    for _ in range(count):
        page.wait_for_event("requestfinished", lambda request: request.url.endswith("/console/overview"))


def test_a_chat_streams_is_timed_and_remembers(page, gate):
    answer = ask(page, first := prompt(say="one two", hold=f"3:{gate}"))
    expect(answer).to_have_text("one")
    expect(page.locator("#first-token")).to_have_text(re.compile(r"[\d.]+ m?s"))
    expect(button(page, "Send")).to_be_disabled()
    gate.touch()
    wait_for_end(page, "the model")
    expect(answer).to_have_text("one two")
    expect(page.locator("#token-count")).to_have_text("8")

    page.get_by_text("System prompt").click()
    page.get_by_role("textbox", name="System prompt").fill("Be brief")
    with page.expect_request("**/v1/chat/completions") as sent:
        ask(page, second := prompt(delay=0.05), 10)
    messages = sent.value.post_data_json["messages"]
    assert [(message["role"], message["content"]) for message in messages] == [
        *(("system", "Be brief"), ("user", first), ("assistant", "one two"), ("user", second))
    ]
    wait_for_end(page, "the limit")
    assert float(page.inner_text("#token-rate").replace(",", "")) > 0


def test_stop_empties_the_batch(page, server):
    answer = ask(page, prompt(delay=0.02), 90_000)
    expect(figure(page, "Batch size")).to_have_text("1")
    assert server.metric("running_sequences") == 1
    button(page, "Stop").click()
    wait_for_end(page, "you")
    server.wait_for_metric("running_sequences", 0)
    assert server.workers()[0]["jobs"] == 0
    assert len(answer.inner_text()) == int(page.inner_text("#token-count")) > 0
    expect(figure(page, "Batch size")).to_have_text("0")
    expect(page.locator("#transcript .notice")).to_have_count(0)


def test_the_charts_follow_the_load(page, server):
    clients = [server.send_raw(body(prompt(delay=0.02), 90_000), "/predictions/m") for _ in range(3)]
    try:
        expect(figure(page, "Batch size")).to_have_text("2")
        expect(figure(page, "Queue")).to_have_text("1")
        for name in ("Tokens/s", "Cache"):
            expect(figure(page, name)).not_to_have_text("0")
    finally:
        for client in clients:
            client.close()
    for name in ("Tokens/s", "Batch size", "Queue", "Cache"):
        expect(figure(page, name)).to_have_text("0")
    batch = card(page).get_by_role("figure", name="Batch size")
    expect(batch).to_contain_text("peak 2")
    expect(batch.locator(".line")).to_have_attribute("d", re.compile(r" 0\.0L.*60\.00 100\.0$"))


def test_errors_are_shown_before_and_during_a_stream(page):
    errors = page.locator("#transcript").get_by_role("alert")
    ask(page, "too much>", 10**6)
    expect(errors).to_contain_text(re.compile(r"400: .*100000"))
    expect(page.locator("#prompt")).to_have_value("too much>")
    answer = ask(page, prompt(say="partly", error=4), 20)
    expect(errors.nth(1)).to_contain_text("the script says fail")
    expect(answer).to_have_text("part")
    wait_for_end(page, "an error")


def test_text_stays_text(page, server):
    expect(ask(page, prompt(say=MARKUP + "é😀"))).to_have_text(MARKUP + "é😀")
    page.locator("select").select_option("echo")
    page.get_by_role("radio", name="Completion").check()
    expect(ask(page, "<s>own handler")).to_have_text("<S>OWN HANDLER")
    expect(card(page, "echo").locator(".findings")).to_contain_text("option.<s>")
    expect(card(page, "echo").locator(".settings")).to_contain_text(f"option.chat_template={MARKUP[:20]}")

    register(server, MARKUP, write_properties(server.home / "models/<s>/serving.properties", {}))  # It has no weights.
    failed = card(page, MARKUP)
    expect(failed.locator("summary").first).to_contain_text(f"{MARKUP}Failed")
    expect(failed.locator(".notice.bad")).to_contain_text("<s>")
    assert page.locator("main s, main img").count() == 0
    page.set_viewport_size({"width": 360, "height": 740})
    assert page.evaluate("document.documentElement.scrollWidth") == 360

    button(failed, "Unload").click()
    expect(page.get_by_role("dialog")).to_contain_text(f"Unload {MARKUP}?")
    button(page.get_by_role("dialog"), "Unload").click()
    expect(failed).to_have_count(0)
    assert server.client.get(f"/models/{quote(MARKUP, safe='')}").status_code == 404


def test_loading_scaling_and_unloading(page, server, gate):
    register(server, "late", scripted_model(server.home / "models/late", {"option.load_gate": gate}))
    late, dialog = card(page, "late"), page.get_by_role("dialog")
    bar = late.get_by_role("progressbar", name="waiting at the gate, 1 of 4 parts")
    expect(bar).to_have_js_property("position", 0.25)
    expect(button(late, "Scale")).to_be_disabled()
    gate.touch()
    expect(late.locator("summary").first).to_contain_text("Healthy")

    def scale(least, most):
        late.get_by_label("Min").fill(str(least))
        late.get_by_label("Max").fill(str(most))
        button(late, "Scale").click()

    scale(3, 2)
    expect(late).to_contain_text("Not scaled: 400: min_worker must be at most max_worker")
    scale(2, 2)
    expect(late.locator(".workers").get_by_text("Ready")).to_have_count(2)
    expect(late).to_contain_text("In force: exactly 2 workers, as set through the API")
    for worker in server.workers("late", "READY"):
        expect(late).to_contain_text(f"pid {worker['pid']}")
    scale(1, 1)
    expect(dialog).to_contain_text("1 worker will finish")
    button(dialog, "Scale").click()
    expect(late.locator(".workers li")).to_have_count(1)

    button(late, "Unload").click()
    button(dialog, "Cancel").click()
    wait_for_polls(page, 1)
    assert len(server.workers("late")) == 1
    button(late, "Unload").click()
    button(dialog, "Unload").click()
    expect(late).to_have_count(0)
    assert server.client.get("/models/late").status_code == 404


def test_a_swarms_coverage(page, server):
    swarm = card(page).locator(".swarm")
    expect(swarm).to_contain_text("No server holds blocks 8:12 of the 12 of tiny-hf.")
    expect(swarm).to_contain_text(f"Not used, since {MARKUP}.")
    expect(swarm.get_by_role("img")).to_have_accessible_name(
        "blocks 0:3: 1 server, blocks 3:5: 2 servers, blocks 5:8: 1 server, blocks 8:12: 0 servers"
    )
    gap, track = (swarm.locator(part).bounding_box() for part in (".gap", ".cover"))
    assert ((gap["x"] - track["x"]) / track["width"], gap["width"] / track["width"]) == pytest.approx(
        (8 / 12, 4 / 12), abs=0.01
    )
    (server.home / "survey").write_text(json.dumps([*SURVEY, ["peer-dddddd", 6, 12]]))
    expect(swarm).to_contain_text("Each of the 12 blocks of tiny-hf has at least 1 server.")
    (server.home / "survey").write_text(json.dumps(SURVEY))


def test_polling_leaves_focus_typing_and_selections_alone(page, server):
    page.locator("select").select_option("echo")
    page.locator("#prompt").fill("half a tho")
    card(page).get_by_label("Max").fill("7")
    server.generate("a>", path="/predictions/m")
    wait_for_polls(page)
    expect(card(page).get_by_label("Max")).to_be_focused()
    values = [one.input_value() for one in (page.locator("select"), page.locator("#prompt"), page.locator(":focus"))]
    assert values == ["echo", "half a tho", "7"]

    card(page).get_by_text(re.compile(r"pid \d+")).select_text()
    wait_for_polls(page)
    assert f"pid {server.workers()[0]['pid']}" in page.evaluate("getSelection().toString()")
    assert "GET /console" not in server.log


def test_the_keyboard_is_enough(page, server):
    def tab_to(target):
        for _ in range(40):
            page.keyboard.press("Tab")
            if target.and_(page.locator(":focus")).count():
                assert target.evaluate("element => getComputedStyle(element).outlineStyle") == "solid"
                return
        pytest.fail(f"Tab never reaches {target}")

    tab_to(page.get_by_role("link", name="Playground"))
    page.keyboard.press("Enter")
    page.keyboard.type(prompt(delay=0.3))
    page.keyboard.press("Enter")
    expect(page.locator(".answer")).not_to_be_empty()
    page.keyboard.press("Escape")
    wait_for_end(page, "you")

    tab_to(card(page).get_by_label("Max"))
    page.keyboard.press("ArrowUp")
    page.keyboard.press("Enter")
    expect(card(page)).to_contain_text("In force: 1 to 2 workers")
    assert server.describe()["workerGroups"][0]["maxWorkers"] == 2
    server.client.put("/models/m?max_worker=1")
    expect(card(page).get_by_label("Max")).to_have_value("1")
    expect(card(page)).to_contain_text("In force: exactly 1 worker,")

    tab_to(button(card(page), "Unload"))
    page.keyboard.press("Enter")
    expect(button(page.get_by_role("dialog"), "Cancel")).to_be_focused()
    page.keyboard.press("Escape")
    expect(button(card(page), "Unload")).to_be_focused()
    assert server.describe()["status"] == "Healthy"


@pytest.mark.parametrize("scheme", ["light", "dark"])
def test_on_a_phone_all_fits_and_is_named_and_legible(visit, server, scheme):
    page = visit(server.url, color_scheme=scheme, viewport={"width": 360, "height": 740}, has_touch=True)
    expect(page.locator("select")).to_have_value("m")
    ask(page, prompt(say=MARKUP, error=100))
    wait_for_end(page, "an error")
    page.evaluate("document.querySelectorAll('details').forEach((details) => (details.open = true))")
    assert page.evaluate("document.documentElement.scrollWidth") == 360

    colours = page.evaluate(Path(__file__).with_name("contrast.js").read_text())
    assert (colours["faint"], colours["measured"] > 100, colours["page"] < 0.1) == ([], True, scheme == "dark")
    controls = re.findall(
        r"- '?(?:button|textbox|spinbutton|combobox|radio|link|img)\b(.*)", page.locator("body").aria_snapshot()
    )
    assert len(controls) > 20
    assert all(control.startswith(' "') for control in controls), controls
    for target in page.locator("button, input, select, textarea, summary, a").filter(visible=True).all():
        box = target.bounding_box()
        assert min(box["width"], box["height"]) >= 44, target.evaluate("element => element.outerHTML")


def test_the_keys_and_the_curl_command(visit, start, tmp_path):
    user, admin = "user-sécret", "admin-secret"
    server = start(model={}, settings={"api_key": user, "management_api_key": admin}).ready()
    page = visit(server.url, permissions=["clipboard-read", "clipboard-write"])
    wanted = page.locator("#key-wanted")
    expect(wanted).to_contain_text("need the server’s management_api_key. The playground needs that, or its api_key.")
    unlock(page, "wrong")
    expect(wanted).to_contain_text("That key was refused.")
    for _ in range(2):
        page.wait_for_event("requestfinished", lambda request: request.url.endswith("/console/apis"))
    assert server.log.count("GET /console/overview 401") == 1
    assert page.locator("article, option").count() == 0

    unlock(page, user)
    expect(wanted).to_contain_text("That key opens only the playground.")
    assert page.locator("article").count() == 0
    page.get_by_role("radio", name="Completion").check()
    page.get_by_label("Temperature").fill("0")
    text = "it's \"$(touch ran)\" `touch ran` $HOME \\n \\' ! é😀\n\t@file>"
    answer = ask(page, text, 12)
    wait_for_end(page, "the limit")
    assert answer.inner_text() == expected_text(text, 12)

    page.get_by_text("As a curl command").click()
    button(page, "Copy").click()
    expect(page.locator("#copied")).to_have_text("Copied.")
    command = page.evaluate("navigator.clipboard.readText()")
    assert user not in command + page.content() + page.url
    variables = {"PATH": os.environ["PATH"], "SERVING_API_KEY": user}
    for shell in ("sh", "bash"):
        output = subprocess.check_output([shell, "-c", command], env=variables, cwd=tmp_path, text=True)
        chunks = [json.loads(data) for data in re.findall(r"(?m)^data: (\{.*)", output)]
        assert "".join(choice["text"] for chunk in chunks for choice in chunk["choices"]) == answer.inner_text()
    assert not (tmp_path / "ran").exists()

    unlock(page, admin)
    expect(card(page)).to_be_visible()
    page.reload()
    expect(card(page)).to_be_visible()
    expect(wanted).to_be_hidden()
    button(page, "Forget key").click()
    expect(wanted).to_be_visible()
    assert page.locator("article, option").count() == 0


def test_a_server_that_goes_away_and_comes_back(visit, start, tmp_path):
    handler_model(tmp_path / "models/m", ECHO, {"minWorkers": 0})
    server = start().ready()
    page = visit(server.url)
    expect(page.locator("select")).to_have_value("m")
    page.locator("#prompt").fill("unsent")
    server.process.send_signal(signal.SIGSTOP)
    expect(page.locator("#connection")).to_have_text("Unreachable")
    server.process.send_signal(signal.SIGCONT)
    expect(page.locator("#connection")).to_have_text("Live")

    server.process.kill()
    expect(page.locator("#trouble")).to_contain_text("The server does not answer. What you see is from")
    button(page, "Send").click()
    expect(page.locator("#transcript")).to_contain_text("the connection to the server failed")
    (tmp_path / "models/m").rename(tmp_path / "models/new")
    start("--port", urlsplit(server.url).port)
    expect(card(page, "new")).to_be_visible()
    expect(card(page)).to_have_count(0)
    expect(page.locator("#trouble")).to_be_empty()
    expect(page.locator("#prompt")).to_have_value("unsent")


def test_apart_each_address_shows_its_own_half(visit, start, tmp_path):
    handler_model(tmp_path / "models/m", ECHO, {"minWorkers": 0})
    server = start(settings={"management_address": "http://localhost:0"}).ready()
    port = urlsplit(server.wait_for_log(r"Management is on (\S+)")[1]).port
    for url, shown, hidden in (
        (server.url, "#playground", "#models"),
        (f"http://127.0.0.1:{port}", "#models", "#playground"),
    ):
        page = visit(url)
        expect(page.locator(shown)).to_be_visible()
        expect(page.locator(hidden)).to_be_hidden()
        expect(page.locator("#elsewhere")).to_contain_text("This address serves only")

    page = visit(f"http://unlisted.test:{port}")
    expect(page.locator("#trouble")).to_contain_text("add it to allowed_hosts")
    assert page.locator("article").count() == 0
