"""`python petals_driver.py ROLE`, in Petals' environment: one server or client after another, for one import of Petals.

It answers each line of JSON with one. It imports nothing of the tests, whose packages that environment lacks.
"""

import asyncio
import functools
import json
import os
import sys
import threading
import traceback
from pathlib import Path

import torch

from rollserve_engine.backends.petals import shims

LOOPBACK = "/ip4/127.0.0.1/tcp/0"


def server():
    from rollserve_engine.backends.petals.model.reference import Reference
    from rollserve_engine.backends.petals.server import fused
    from rollserve_engine.backends.petals.server.arguments import ServerArguments

    loop, serving = asyncio.new_event_loop(), []
    threading.Thread(target=loop.run_forever, daemon=True).start()

    async def replace(arguments):
        while serving:
            serving[0].cancel()
            await asyncio.wait([serving.pop()])
        ready, reference = loop.create_future(), Reference.find(Path(arguments.reference))
        task = loop.create_task(fused.run(arguments, reference, lambda _: None, lambda peer, _: ready.set_result(peer)))
        serving.append(task)
        (first, *_), _ = await asyncio.wait([ready, task], return_when=asyncio.FIRST_COMPLETED)
        return first.result()

    def answer(**given):
        defaults = {"listen": LOOPBACK, "index": 0, "device": "cpu", "dtype": "auto", "threads": 1}
        arguments = ServerArguments(**defaults, **given, cache_tokens=1024, first_block=0, kernel_cache=None)
        return asyncio.run_coroutine_threadsafe(replace(arguments), loop).result()

    return answer


def client():
    from rollserve_engine.backends.petals.backend import PetalsBackend
    from rollserve_engine.backends.petals.network import PetalsNetwork
    from rollserve_engine.generation.engine import Engine
    from rollserve_engine.generation.speculation.speculator import PromptLookup
    from rollserve_engine.protocol.config import EngineConfig, SwarmConfig
    from rollserve_engine.protocol.generate import Failed, Generate, GeneratedToken
    from rollserve_engine.protocol.sampling_params import SamplingParams

    class Stutter(PromptLookup):
        """It is mostly wrong, so the servers must go back."""

        def propose(self, sequence, sampler, count):
            return sequence.tokens[-1:] * count

    def answer(path, prefix, peers, exported, prompts, length):
        config = EngineConfig(path, 4, 1, swarm=SwarmConfig(peers, prefix, 30, 60, 30), prefill_tokens=16)
        network = PetalsNetwork(peers, 30, 60)
        backend = PetalsBackend(config, lambda progress: None, network, Path(exported))
        backend.drafters = [Stutter()]
        engine, tokens = Engine(backend, 4), [[] for _ in prompts]
        for job, prompt in enumerate(prompts):
            engine.add(Generate(job, prompt, SamplingParams(length, ignore_eos=True)))
        try:
            while engine.jobs:
                engine.run(engine.schedule())
                for event in engine.take_events():
                    assert not isinstance(event, Failed), event
                    if isinstance(event, GeneratedToken):
                        tokens[event.id].append(event.token_id)
            return {"tokens": tokens, "drafted": engine.take_status().draft_tokens}
        finally:
            backend._watching.cancel()
            asyncio.run_coroutine_threadsafe(network.leave(), backend._loop).result()

    return answer


def stock_client():
    import hivemind
    import petals
    from petals.client import remote_forward_backward
    from petals.client.routing import sequence_manager

    class LoopbackDHT(hivemind.DHT):
        """By default its daemon would ask the router to open a port."""

        def __init__(self, **options):
            super().__init__(**options, host_maddrs=[LOOPBACK], **shims.NO_NAT_OR_RELAY)

    sequence_manager.DHT = LoopbackDHT

    def answer(path, prefix, peers, prompts, length):
        options = {"initial_peers": peers, "dht_prefix": prefix, "torch_dtype": torch.float32, "max_retries": 1}
        options["use_chunked_forward"] = False  # or it imports cpufeature, which our environment lacks
        model, ids = petals.AutoDistributedModelForCausalLM.from_pretrained(path, **options), torch.tensor(prompts)
        generate = functools.partial(model.generate, max_new_tokens=length, min_new_tokens=length, do_sample=False)
        states = model.transformer.word_embeddings(ids).detach().requires_grad_()
        try:
            model(inputs_embeds=states).logits.sum().backward()
            refusal = None
        except Exception as error:
            refusal = str(error)
        with torch.inference_mode():
            logits = [model(ids.repeat(100, 1)).logits]  # It sends the parts of a large batch at once.
            remote_forward_backward.MAX_UNARY_PAYLOAD_SIZE = 0  # as if they were too large for one message
            logits.append(model(ids).logits)
            return {
                "greedy": generate(ids)[:, ids.shape[1] :].tolist(),
                "beams": generate(ids[:1], num_beams=3)[0, ids.shape[1] :].tolist(),
                "logits": [one[-len(ids) :, -1].tolist() for one in logits],
                "refusal": refusal,
            }

    return answer


if __name__ == "__main__":
    replies = os.fdopen(os.dup(1), "w")
    os.dup2(2, 1)
    torch.set_num_threads(1)
    shims.apply()
    answer = {"server": server, "client": client, "stock_client": stock_client}[sys.argv[1]]()
    for line in os.fdopen(os.dup(0)):
        try:
            reply = {"answer": answer(**json.loads(line))}
        except Exception:
            reply = {"error": traceback.format_exc()}
        print(json.dumps(reply), file=replies, flush=True)
    os.killpg(0, 9)
