"""Images in chat, through a real server."""

import base64
import json
import os
import signal
from importlib.resources import files

import openai
import pytest
import torch
import transformers
from PIL import Image

from tests.support.checkpoints import from_hub
from tests.support.origins import Site, redirect
from tests.support.server import Server, write_properties
from tests.support.vision import SMOLVLM, as_file, image_part, picture, save_vision_language

CHAT = "/v1/chat/completions"
FILE = as_file(picture(1))


@pytest.fixture(scope="module")
def site():
    with Site() as site:
        yield site


@pytest.fixture(scope="module")
def server(tmp_path_factory, site):
    home = tmp_path_factory.mktemp("images")
    settings = {
        "option.limit_mm_per_prompt": "image=2,video=0",
        "option.allowed_media_domains": site.url.removeprefix("http://"),
    }
    save_vision_language(write_properties(home / "models/m/serving.properties", settings), "gemma3")
    with Server(home) as server:
        yield server.ready()


def chat(*parts, **fields):
    content = [{"type": "text", "text": part} if isinstance(part, str) else part for part in parts]
    return {"messages": [{"role": "user", "content": content}], "max_tokens": 12, "temperature": 0} | fields


def answer(server, *parts, path=CHAT):
    reply = server.post(chat(*parts, logprobs=True), path)
    assert reply.status_code == 200, reply.text
    return reply.json()["choices"][0]["logprobs"]


def test_every_way_to_send_a_file_gives_the_same_answer(server, site):
    expected, counted = answer(server, image_part(FILE), "What?"), server.metric("prompt_images_total")
    site.put("/photo", FILE)
    urls = [
        "data:image/jpeg;base64," + base64.encodebytes(FILE).decode(),
        "data:;base64," + base64.urlsafe_b64encode(FILE).decode().rstrip("="),
        site.put("/moved", redirect("/photo")),
    ]
    for part in (*map(image_part, urls), {"type": "input_image", "image_url": urls[0]}):
        assert answer(server, part, "What?") == expected
    assert answer(server, image_part(FILE), "What?", path="/invocations") == expected
    assert answer(server, image_part(picture(2)), "What?") != expected
    assert server.metric("prompt_images_total") == counted + 6


def test_only_listed_hosts_are_asked(server, site):
    with Site() as other:
        elsewhere = other.put("/photo", FILE)
        for url in (elsewhere, site.put("/away", redirect(elsewhere)), elsewhere.replace("//", f"//{site.url[7:]}@")):
            reply = server.post(chat(image_part(url)), CHAT)
            assert (reply.status_code, "option.allowed_media_domains does not list" in reply.text) == (400, True)
        assert other.requests == []


def test_a_bad_image_gets_a_400_that_names_it(server, site):
    cases = [
        ([image_part(FILE), image_part(FILE[:90])], "`messages[0].content[1]` cannot be decoded"),
        ([image_part(b"<html>")], "is not an image"),
        ([image_part("data:image/png;base64,@@@@")], "is not base64"),
        ([image_part("file:///etc/hostname")], "must have a URL such as data:"),
        ([image_part("http://[")], "has a malformed URL"),
        ([image_part(site.url + "/lost")], "the server answered 404"),
        ([image_part(site.put("/huge", bytes(20_000_001)))], "has more than 20000000 bytes"),
        ([image_part(FILE, detail="sharp")], "detail` must be one of"),
        ([{"type": "image_url"}], "url` must be text"),
        ([image_part(FILE)] * 3, "has 3 images, and option.limit_mm_per_prompt allows 2"),
        ([{"type": "input_audio"}], "only text and image_url"),
    ]
    for parts, cause in cases:
        reply = server.post(chat(*parts), CHAT)
        assert reply.status_code == 400
        assert cause in reply.json()["error"]["message"]


def test_a_stream_about_an_image_survives_its_worker(server):
    document = chat(image_part(picture(5)), "Why?", max_tokens=400, ignore_eos=True, temperature=1, seed=7)
    expected = server.post(document, CHAT).json()["choices"][0]["message"]["content"]
    (worker,) = server.workers()
    with server.client.stream("POST", CHAT, json=document | {"stream": True}) as reply:
        lines = (line for line in reply.iter_lines() if line.startswith("data: {"))
        received = [next(lines), next(lines)]
        os.kill(worker["pid"], signal.SIGKILL)
        received += lines
    assert "".join(json.loads(line[6:])["choices"][0]["delta"].get("content") or "" for line in received) == expected
    assert server.metric("resumptions_total") == 1


def test_the_other_chat_apis_show_the_model_the_same_picture(server):
    expected = server.post(chat(image_part(FILE), "What?"), CHAT).json()
    text, count = expected["choices"][0]["message"]["content"], expected["usage"]["prompt_tokens"]
    image = {"type": "input_image", "image_url": image_part(FILE)["image_url"]["url"]}
    asked = {"input": chat(image, "What?")["messages"], "max_output_tokens": 12, "temperature": 0}
    reply = server.post(asked, "/v1/responses").json()
    assert (reply["output"][0]["content"][0]["text"], reply["usage"]["input_tokens"]) == (text, count)
    later = server.post({"previous_response_id": reply["id"], "input": "And?"}, "/v1/responses/input_tokens")
    assert later.json()["input_tokens"] > count

    source = {"type": "base64", "media_type": "image/png", "data": base64.b64encode(FILE).decode()}
    asked = chat({"type": "image", "source": source}, "What?")
    assert server.post(asked, "/v1/messages").json()["content"][0]["text"] == text
    assert server.post(asked, "/v1/messages/count_tokens").json() == {"input_tokens": count}
    broken = chat("What?", {"type": "image", "source": source | {"data": "AAAA"}}, system="Look.")
    assert "`messages[0].content[1]`" in server.post(broken, "/v1/messages").json()["error"]["message"]


def test_a_text_model_says_why_it_takes_none(start):
    reply = start(model={"option.chat_template": "{{ messages }}"}).ready().post(chat(image_part(FILE)), CHAT)
    assert (reply.status_code, "this model takes no images" in reply.text) == (400, True)


@pytest.mark.slow
def test_smolvlm_gives_transformers_answers_about_photographs(start, tmp_path):
    path, size = from_hub(SMOLVLM), {"size": {"longest_edge": 1024}}
    settings = {"option.model_id": path, "option.mm_processor_kwargs": json.dumps(size)}
    write_properties(tmp_path / "models/m/serving.properties", settings)
    server = start().ready()
    client = openai.OpenAI(base_url=f"{server.url}/v1", api_key="none")
    processor = transformers.AutoProcessor.from_pretrained(path)
    model = transformers.AutoModelForImageTextToText.from_pretrained(path, dtype=torch.float32)

    for name, detail, word in (("flower.jpg", "high", "flower"), ("china.jpg", "low", "pagoda")):
        file, question = files("sklearn.datasets.images") / name, "What is in this picture?"
        request = chat(image_part(file.read_bytes(), detail=detail), question, max_tokens=24, model="m")
        reply = client.chat.completions.create(**request)
        assert word in reply.choices[0].message.content

        photo, options = Image.open(file).convert("RGB"), size
        if detail == "low":
            photo.thumbnail((512, 512))
            options = size | {"do_image_splitting": False}
        text = processor.apply_chat_template(chat({"type": "image"}, question)["messages"], add_generation_prompt=True)
        inputs = processor(text=text, images=[photo], return_tensors="pt", **options)
        assert reply.usage.prompt_tokens == inputs["input_ids"].shape[1]
        expected = model.generate(**inputs, max_new_tokens=24, do_sample=False)[0, reply.usage.prompt_tokens :]
        assert reply.choices[0].message.content == processor.decode(expected, skip_special_tokens=True)

    before = server.metric("prefix_hit_tokens_total")
    client.chat.completions.create(**chat(image_part(file.read_bytes(), detail="low"), "Is it day?", model="m"))
    assert server.metric("prefix_hit_tokens_total") - before == 64
