"""Several models that do not fit together, with keys, images and quantized weights, while the front end restarts."""

import json
import os
import random
import signal
import time
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, suppress
from dataclasses import dataclass, field

import httpx
import psutil
import torch

from tests.support.checkpoints import CORPUS, FUSED, SMOLLM2, save_tiny
from tests.support.server import Server, free_port, is_gone, wait_until, write_properties
from tests.support.vision import SMOLVLM, image_part, picture, save_vision_language

from .storm import STORMY_SHARE, Report

MODELS = ("text", "vision", "hybrid", "registered")
KEYS = {"all": ["*"], "some": ["text", "vision"], "one": ["hybrid"]}
ADMIN = {"authorization": "Bearer admin"}
# Any two of them fit.
ON_DEMAND, BUDGET = {"minWorkers": 0, "required_memory_mb": 1000, "retry_reset_time": 0.1}, 2600
PLAIN_TEMPLATE = {"option.chat_template": "{% for m in messages %}{{ m.content }}{% endfor %}"}
SYSTEM_PROMPT = " ".join(CORPUS * 2)  # long enough to be saved on disk
CLIENTS = 8


def save_models(home, *, real):
    """`registered` lies outside the store, and is added through the API."""

    def directory(name, settings):
        parent = "elsewhere" if name == "registered" else "models"
        return write_properties(home / parent / name / "serving.properties", ON_DEMAND | settings)

    def tiny(name, family, quantize):
        model_type, options = FUSED[family]
        options = options | {"max_position_embeddings": 512, "hidden_size": 64}
        save_tiny(directory(name, PLAIN_TEMPLATE | {"option.quantize": quantize}), model_type, options, torch.bfloat16)

    tiny("hybrid", "qwen3_next", "int8")
    tiny("registered", "gpt_oss", "int4")
    if real:
        directory("text", {"option.model_id": SMOLLM2, "option.quantize": "int4"})
        directory("vision", {"option.model_id": SMOLVLM})
    else:
        tiny("text", "llama", "int4")
        save_vision_language(directory("vision", {}), "gemma3")


@dataclass
class Chat:
    key: str
    document: dict
    expected: str | None = None
    text: str | None = None
    cut_short: list = field(default_factory=list)  # what had come when its front end was killed
    problem: str | None = None

    @property
    def is_allowed(self):
        return KEYS[self.key] == ["*"] or self.document["model"] in KEYS[self.key]


def make_chats(chance, count):
    chats = []
    for index in range(count):
        model = chance.choice(MODELS)
        allowed = [key for key in KEYS if Chat(key, {"model": model}).is_allowed]
        text = f"{SYSTEM_PROMPT if chance.random() < 0.5 else ''} {chance.choice(CORPUS)} {index}"
        content = [{"type": "text", "text": text}]
        if model == "vision":
            content.insert(0, image_part(picture(chance.randrange(4)), detail="low"))
        document = {"model": model, "messages": [{"role": "user", "content": content}], "stream": True}
        document |= {"max_tokens": chance.randint(8, 120), "ignore_eos": True, "seed": index, "temperature": index % 2}
        chats.append(Chat(chance.choice(allowed if chance.random() < 0.9 else list(KEYS)), document))
    return chats


class Tenants:
    def __init__(self, home, seed):
        self.home, self.chance, self.url = home, random.Random(seed), f"http://127.0.0.1:{free_port()}"
        self.client = httpx.Client(base_url=self.url, timeout=600, trust_env=False, headers={"connection": "close"})
        self.servers, self.totals, self.processes = ExitStack(), Counter(), set()
        self.finished = self.restarts = self.front_end_kills = self.most_awake = 0
        self.is_restarting = False
        keys = (f'[{name}]\nkey = "key-of-{name}"\nmodels = {json.dumps(models)}\n' for name, models in KEYS.items())
        (home / "keys.toml").write_text("".join(keys))

    def start(self, **settings):
        common = {"inference_address": self.url, "api_keys_file": "keys.toml", "management_api_key": "admin"}
        common |= {"allowed_model_urls": self.home / "elsewhere", "shutdown_timeout": 300}
        self.server = self.servers.enter_context(Server(self.home, settings=common | settings)).ready(headers=ADMIN)

    def start_stormy(self):
        self.start(memory_budget_mb=BUDGET, state_dir="state", packed_cache_dir="packed", prefix_cache_dir="prefixes")

    def register(self):
        self.server.client.post("/models", params={"url": self.home / "elsewhere/registered"}).raise_for_status()

    def stop(self, how):
        for name in ("resumptions", "prefix_hit_tokens", "prompt_images"):
            self.totals[name] += int(self.server.metric(f"{name}_total"))
        self.processes |= {child.pid for child in psutil.Process(self.server.process.pid).children()}
        self.server.process.send_signal(how)
        self.server.process.wait()
        self.totals["loads"] += self.server.log.count(" is ready: ")
        self.totals["loads from a checkpoint"] += self.server.log.count("running transformers' forward, 0 of")
        self.servers.close()

    def attempt(self, chat):
        """Whether it has ended. A client tries again only where its front end was away."""
        restarts, kills, pieces = self.restarts - self.is_restarting, self.front_end_kills, []
        try:
            headers = {"authorization": f"Bearer key-of-{chat.key}"}
            with self.client.stream("POST", "/v1/chat/completions", json=chat.document, headers=headers) as reply:
                if reply.status_code != 200:
                    chat.problem = f"status {reply.status_code}: {reply.read().decode()}"
                    return not (reply.status_code == 503 and "shutting down" in chat.problem)
                for line in filter(None, reply.iter_lines()):
                    if line == "data: [DONE]":
                        chat.text, chat.problem = "".join(pieces), None
                    elif choices := json.loads(line[6:]).get("choices"):
                        pieces.append(choices[0]["delta"].get("content") or "")
                    else:
                        chat.problem = line
                        break
            return True
        except httpx.TransportError as error:
            chat.problem = repr(error)
            chat.cut_short.append("".join(pieces))
            return not (self.front_end_kills > kills if pieces else self.restarts > restarts)

    def send(self, chats):
        def ask(chat):
            while not self.attempt(chat):
                wait_until(lambda: not self.is_restarting, "the next front end", timeout=600)
            self.finished += 1

        with ThreadPoolExecutor(CLIENTS) as pool:
            list(pool.map(ask, chats))

    def busy_workers(self):
        workers = [worker for name in MODELS for worker in self.server.workers(name)]
        self.most_awake = max(self.most_awake, int(self.server.metric("workers")))
        return [worker["pid"] for worker in workers if worker["jobs"]]

    def break_things(self, faults, count):
        for index, fault in enumerate(faults, 1):
            due = count * STORMY_SHARE * index / len(faults)
            found = wait_until(
                lambda due=due: (self.finished >= due and self.busy_workers()) or self.finished == count, timeout=900
            )
            if found is True:
                return
            self.totals[fault] += 1
            if fault == "workers killed":
                with suppress(ProcessLookupError):
                    os.kill(self.chance.choice(found), signal.SIGKILL)
                continue
            self.is_restarting, self.restarts = True, self.restarts + 1
            self.front_end_kills += fault == "front ends killed"
            self.stop(signal.SIGKILL if fault == "front ends killed" else signal.SIGTERM)
            self.start_stormy()
            self.is_restarting = False

    def run(self, count, rounds):
        chats = make_chats(self.chance, count)
        good = [chat for chat in chats if chat.is_allowed]
        # The expected texts: with all models awake, and with nothing cached on disk.
        self.start(packed_cache_size_mb=0)
        self.register()
        self.send(calm := [Chat(chat.key, chat.document) for chat in good])
        for chat, undisturbed in zip(good, calm, strict=True):
            chat.expected = undisturbed.text
        self.stop(signal.SIGTERM)

        self.finished, self.totals, started = 0, Counter(), time.monotonic()
        self.start_stormy()
        self.register()
        faults = ["workers killed", "front ends stopped", "workers killed", "front ends killed"] * rounds
        with ThreadPoolExecutor(1) as pool:
            breaking = pool.submit(self.break_things, faults, count)
            self.send(chats)
            breaking.result()
        self.stop(signal.SIGTERM)
        with suppress(AssertionError):
            wait_until(lambda: all(map(is_gone, self.processes)), timeout=30)

        figures = {"requests": count, "with the wrong key": count - len(good), **self.totals}
        figures |= {"streams that a killed front end cut": sum(any(chat.cut_short) for chat in chats)}
        violations = {
            "no good request failed": [chat for chat in good if chat.problem or chat.text is None],
            "no wrong text": [chat for chat in good if not chat.problem and chat.text != chat.expected],
            "a stream that was cut was right so far": [
                chat for chat in good if not all(map((chat.expected or "").startswith, chat.cut_short))
            ],
            "no key reached another's model": [
                chat for chat in chats if not (chat.is_allowed or (chat.problem or "").startswith("status 40"))
            ],
            "no more models were awake than fit": [self.most_awake] if self.most_awake > 2 else [],
            "no process was left": [pid for pid in self.processes if not is_gone(pid)],
        }
        return Report(figures | {"seconds": round(time.monotonic() - started)}, violations)


def run_tenants(home, count, rounds, seed, *, real):
    save_models(home, real=real)
    tenants = Tenants(home, seed)
    with tenants.servers, tenants.client:
        return tenants.run(count, rounds)
