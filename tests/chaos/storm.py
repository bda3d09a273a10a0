"""One run: warm up, send the traffic while breaking workers, and count what went wrong."""

import asyncio
import json
import os
import random
import signal
import time
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field, replace
from urllib.parse import urlsplit

import psutil

from tests.support.checkpoints import CORPUS, SMOLLM2
from tests.support.scripted import expected_text
from tests.support.server import SCRIPTED, Server, is_gone, wait_until, write_properties

from .traffic import GOOD, MIX, Call, perform_all

SERVER = {"access_log": "json", "response_write_timeout": 2}
MEMORY_GROWTH = 0.10
# The last part runs with no fault, or a leak in a worker would go out with it.
STORMY_SHARE = 0.75


@dataclass
class Scenario:
    name: str
    requests: int
    faults: list[str]
    clients: int
    model: dict
    cache_bytes: int = 0


def scripted(requests, rounds):
    model = SCRIPTED | {
        "maxWorkers": 2,
        "minWorkers": 2,
        "option.max_rolling_batch_size": 16,
        "option.kv_cache_tokens": 512,
        "option.max_rolling_batch_prefill_tokens": 48,
        "option.step_time": 0.01,
        "option.predict_timeout": 3,
        "queue_timeout": 60,
        "retry_reset_time": 0.1,
    }
    return Scenario("scripted", requests, ["kill", "freeze", "rescale", "kill", "rescale"] * rounds, 48, model)


def real(requests, kills):
    model = {"option.model_id": SMOLLM2, "option.kv_cache_tokens": 1024, "retry_reset_time": 0.1}
    return Scenario("SmolLM2", requests, ["kill"] * kills, 16, model, cache_bytes=1024 * 30 * 3 * 128 * 2)


@dataclass
class Report:
    figures: dict = field(default_factory=dict)
    violations: dict = field(default_factory=dict)  # each promise, and what broke it


def make_calls(chance, count, label):
    calls = []
    for index, kind in enumerate(chance.choices(list(MIX), list(MIX.values()), k=count)):
        sampling = (
            {"temperature": 0.9, "top_k": 20, "repetition_penalty": 1.1, "seed": index} if chance.random() < 0.5 else {}
        )
        prompt = f"{chance.choice(CORPUS[:3])[: chance.randint(0, 60)]} {label}{index}>"
        calls.append(Call(f"{label}-{index}", kind, prompt, chance.randint(4, 48), sampling, chance.random()))
    return calls


class Storm:
    def __init__(self, server, scenario, seed):
        self.server, self.scenario, self.chance = server, scenario, random.Random(seed)
        self.port = urlsplit(server.url).port
        self.left_open = []
        self.finished = 0
        self.workers = len(server.workers())

    def send(self, calls):
        def count():
            self.finished += 1

        asyncio.run(perform_all(calls, self.port, self.scenario.clients, self.left_open, count))

    def inflict(self, fault):
        if fault == "rescale":
            now = self.server.describe()["workerGroups"][0]["maxWorkers"]
            self.scale(self.chance.choice([1, 3]) if now == self.workers else self.workers)
            return
        pid = self.chance.choice(wait_until(lambda: self.server.workers(status="READY")))["pid"]
        os.kill(pid, signal.SIGKILL if fault == "kill" else signal.SIGSTOP)
        wait_until(lambda: is_gone(pid), f"the {fault} to be dealt with")

    def scale(self, count):
        self.server.client.put("/models/m", params={"min_worker": count, "max_worker": count}).raise_for_status()

    def break_things(self):
        faults = self.scenario.faults
        for index, fault in enumerate(faults, 1):
            due = self.scenario.requests * STORMY_SHARE * index / len(faults)
            wait_until(lambda due=due: self.finished >= due, "the traffic to move", timeout=600)
            self.inflict(fault)

    def at_rest(self):
        """Cache, descriptors and memory, once nothing is running. It waits a while for them to come back."""
        wait_until(lambda: self.server.describe()["status"] == "Healthy" and len(self.server.workers()) == self.workers)
        front, deadline = psutil.Process(self.server.process.pid), time.monotonic() + 30
        ports = {connection.getsockname()[1] for connection in self.left_open}
        while time.monotonic() < deadline:
            held = [entry for entry in front.net_connections("tcp") if entry.raddr and entry.raddr.port in ports]
            if not held and not self.server.metric("cache_used_tokens"):
                break
            time.sleep(0.1)
        workers = [psutil.Process(worker["pid"]) for worker in self.server.workers()]
        return {
            "cache": self.server.metric("cache_used_tokens"),
            "descriptors": sum(process.num_fds() for process in (front, *workers)),
            "front end": front.memory_info().rss,
            "workers": sum(worker.memory_info().rss - self.scenario.cache_bytes for worker in workers),
        }

    def run(self):
        scenario, server = self.scenario, self.server
        calls = make_calls(self.chance, scenario.requests, "storm")
        good = [call for call in calls if call.kind in GOOD]
        warm_up = make_calls(self.chance, max(200, scenario.requests // 10), "warm")
        if scenario.name == "scripted":
            expected = [expected_text(call.prompt, call.length, **call.sampling) for call in good]
        else:  # The same requests, undisturbed.
            self.send(calm := [replace(call, id="calm", kind="buffered") for call in good])
            expected = [call.text for call in calm]
        self.send([*warm_up, replace(warm_up[0], id="large", kind="never reads")])
        warmed = self.at_rest()

        self.finished, started = 0, time.monotonic()
        with ThreadPoolExecutor(1) as pool:
            breaking = pool.submit(self.break_things)
            self.send(calls)
            breaking.result()
        seconds, after = time.monotonic() - started, self.at_rest()
        for connection in self.left_open:
            connection.close()

        logged = Counter(json.loads(line)["request_id"] for line in server.log.splitlines() if line.startswith("{"))
        answered = [call for call in calls if call.kind in (*GOOD, "bad")]
        growth = {part: after[part] / warmed[part] - 1 for part in ("front end", "workers")}
        figures = {
            "requests": dict(Counter(call.kind for call in calls)),
            "faults": dict(Counter(scenario.faults)),
            "seconds": round(seconds),
            **{name: int(server.metric(f"{name}_total")) for name in ("resumptions", "preemptions", "worker_restarts")},
            "descriptors": f"{warmed['descriptors']} -> {after['descriptors']}",
            **{
                f"{part}, MB": f"{warmed[part] / 1e6:.1f} -> {after[part] / 1e6:.1f} ({growth[part]:+.1%})"
                for part in growth
            },
        }
        violations = {
            "every request got exactly one ending": [c for c in calls if logged[c.id] != 1]
            + [c for c in answered if c.endings != 1],
            "no wrong text": [
                c for c, text in zip(good, expected, strict=True) if not c.problem and (text is None or c.text != text)
            ],
            "no good request failed, and no bad one passed": [call for call in answered if call.problem],
            "no cache block is held": [after["cache"]] if after["cache"] else [],
            "no descriptor is held": [figures["descriptors"]] if after["descriptors"] > warmed["descriptors"] else [],
            "memory is within 10% of its warmed value": [part for part in growth if growth[part] > MEMORY_GROWTH],
        }
        return Report(figures, violations)


def run_storm(home, scenario, seed):
    write_properties(home / "models/m/serving.properties", scenario.model)
    with Server(home, settings=SERVER) as server:
        return Storm(server.ready(), scenario, seed).run()
