"""Each kind of model, as /v1/models describes it and as the playground tries it."""

import os
import re
import subprocess

import pytest
from playwright.sync_api import expect

from tests.console.page import ask, button, card
from tests.support.server import Server, write_properties
from tests.support.sound import STORY
from tests.support.task_checkpoints import save_head
from tests.support.vision import as_file, picture, save_vision_language

pytestmark = pytest.mark.slow

AWKWARD = 'it\'s "a";b, $c'


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    store = tmp_path_factory.mktemp("kinds") / "models"
    save_head(store / "ranker", "ForSequenceClassification", labels=["score"])
    save_head(store / "sorter", "ForSequenceClassification", labels=["good", "bad"])
    save_head(store / "vectors", "")
    save_vision_language(store / "eyes", "gemma3")
    for name in ("ranker", "sorter", "vectors", "eyes"):
        write_properties(store / name / "serving.properties", {"minWorkers": 0})
    write_properties(store / "ears/serving.properties", {"minWorkers": 0, "option.model_id": "openai/whisper-tiny"})
    with Server(store.parent) as server:
        yield server.ready()


@pytest.fixture
def choose(visit, server):
    def choose(name):
        page = visit(server.url)
        page.locator("select").select_option(name)
        return page

    return choose


def run_curl(page, folder):
    command = page.locator("#curl").text_content()
    return subprocess.check_output(["sh", "-c", command], cwd=folder, env={"PATH": os.environ["PATH"]}, text=True)


def test_each_model_says_what_it_is(server):
    listed = {entry["id"]: entry for entry in server.client.get("/v1/models").json()["data"]}
    assert {name: (entry["kind"], entry["task"]) for name, entry in listed.items()} == {
        "ears": ("speech", "automatic-speech-recognition"),
        "eyes": ("vision", "text-generation"),
        "ranker": ("rerank", "text-classification"),
        "sorter": ("other", "text-classification"),
        "vectors": ("embedding", "text-embedding"),
    }
    assert listed["ears"]["source"] == "openai/whisper-tiny"
    assert listed["eyes"]["max_model_len"] > 0


def test_embeddings(choose, server):
    page = choose("vectors")
    expect(ask(page, "the fox\n\nthe dog\nthe fox")).to_have_text(re.compile(r"\d+ dimensions"))
    cosines = page.locator("#transcript td:nth-child(2)").all_inner_texts()
    assert (len(cosines), cosines[0], cosines[2]) == (3, "1.000", "1.000")
    limit = server.client.get("/v1/models/vectors").json()["max_model_len"]
    expect(card(page, "vectors")).to_contain_text(f"embedding model · text-embedding · context of {limit} tokens")


def test_reranking(choose, server):
    page, documents = choose("ranker"), ["the dog", "a quick fox", "<s>lazy"]
    page.get_by_label("Documents").fill("\n".join(documents))
    ask(page, "fox")
    results = server.post({"model": "ranker", "query": "fox", "documents": documents}, "/v1/rerank").json()["results"]
    expect(page.locator("#transcript td:first-child")).to_have_text([documents[one["index"]] for one in results])


def test_another_task_takes_json(choose, tmp_path):
    page = choose("sorter")
    expect(ask(page, '{"inputs": "the fox"}')).to_contain_text('"label"')
    assert run_curl(page, tmp_path) == page.locator(".answer").text_content()


def test_an_image_in_a_chat(choose, server, tmp_path):
    page = choose("eyes")
    (file := tmp_path / f"{AWKWARD}.png").write_bytes(as_file(picture(1, (400, 400))))
    page.get_by_label("Image").set_input_files(file)
    ask(page, "what is it", 4)
    expect(page.locator("#token-count")).to_have_text("4")
    expect(page.locator("#transcript").get_by_role("img", name=file.name)).to_be_visible()
    assert "[DONE]" in run_curl(page, tmp_path)
    assert server.metric("prompt_images_total") == 2
    expect(card(page, "eyes")).to_contain_text("vision model")


def test_speech(choose, tmp_path):
    page = choose("ears")
    (file := tmp_path / f"{AWKWARD}.ogg").write_bytes(STORY)
    page.get_by_label("Recording").set_input_files(file)
    button(page, "Send").click()
    expect(page.locator(".answer")).to_contain_text("lighthouse")
    assert "lighthouse" in run_curl(page, tmp_path)
