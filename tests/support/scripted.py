"""A back end that does what each prompt tells it to, for tests of faults and timing.

A prompt is `key=value` words and then a `>`. Tokens are bytes. Steps are counted from 0 by output token.

    say=TEXT     emit this (URL-quoted), then end of text; otherwise letters that depend on the whole context
    delay=S      sleep in every step
    hold=N:PATH  block the step of token N until the file exists
    error=N, nan=N, crash=N   fail that token's step with an error, with NaN logits, or by killing the process
    trace=PATH   append the value of `name` to this file in every step

The context is read back through the block table, so a block given to the wrong sequence shows as wrong text.
"""

import os
import signal
import subprocess
import time
import zlib
from pathlib import Path
from types import SimpleNamespace
from urllib.parse import quote, unquote

import torch

from rollserve_engine.generation.backend import Backend, Capacity, LoadError, Result
from rollserve_engine.generation.sampler import Sampler
from rollserve_engine.generation.tokenizer import Tokenizer
from rollserve_engine.protocol.messages import LoadProgress, Parameters

EOS, VOCABULARY, BLOCK = 256, 257, 4
CERTAIN = torch.eye(VOCABULARY) * 60
LETTERS = torch.full((61, VOCABULARY), -60.0)
LETTERS[:, ord("a") : ord("z") + 1] = torch.randn(61, 26, generator=torch.Generator().manual_seed(0))
# The last message is the script.
CHAT_TEMPLATE = "{{ messages[-1].content }}"


def prompt(**script):
    return " ".join(f"{key}={quote(str(value))}" for key, value in script.items()) + ">"


def letter_logits(context):
    return LETTERS[zlib.crc32(context) % len(LETTERS)]


def expected_text(text, length, salt="", **sampling):
    """What an undisturbed generation gives, worked out with no scheduler, cache or server."""
    context = bytearray(text.encode())
    sampler = Sampler(Parameters(length, **sampling), list(context), [])
    for _ in range(length):
        context.append(sampler.choose(letter_logits(salt.encode() + context)))
        sampler.accept(context[-1])
    return context[-length:].decode()


class ByteTokenizer:
    all_special_ids = (EOS,)

    def __init__(self):
        self.added_tokens_decoder = {EOS: SimpleNamespace(special=True)}

    def apply_chat_template(self, messages, chat_template, **options):
        import jinja2

        def raise_exception(message):
            raise jinja2.TemplateError(message)

        return jinja2.Template(chat_template).render(messages=messages, raise_exception=raise_exception, **options)

    def get_vocab(self):
        return {"</s>": EOS}

    def encode(self, text, **options):
        return list(text.encode())

    def decode(self, ids, **options):
        return b"".join(b"</s>" if id == EOS else bytes([id]) for id in ids).decode(errors="replace")


def wait_for_file(path):
    while not Path(path).exists():
        time.sleep(0.005)


class ScriptedBackend(Backend):
    """Model options: load_gate=PATH blocks the load until it exists; load_error=PATH fails it while that exists;
    load_steps=N reports progress every 0.2 s; child=PATH starts a process and writes its pid there; salt=TEXT alters
    the letters; step_time=S slows every step."""

    description = "scripted"
    eos_token_ids = frozenset({EOS})

    @classmethod
    def load(cls, request, report):
        torch.set_num_threads(1)
        options = request.extra
        for step in range(int(options.get("load_steps", 0))):
            report(LoadProgress("counting", step, int(options["load_steps"]), "steps"))
            time.sleep(0.2)
        if "load_gate" in options:
            report(LoadProgress("waiting at the gate", 1, 4, "parts"))
            wait_for_file(options["load_gate"])
        if "load_error" in options and Path(options["load_error"]).exists():
            raise LoadError("the script says no")
        if "child" in options:
            Path(options["child"]).write_text(str(subprocess.Popen(["sleep", "600"]).pid))
        return cls(request)

    def __init__(self, request):
        blocks = (request.cache_tokens or 1 << 20) // BLOCK
        max_length = min(request.max_length or 100_000, blocks * BLOCK)
        self.tokenizer = Tokenizer(ByteTokenizer())
        self.capacity = Capacity(blocks, BLOCK, max_length, request.prefill_tokens or 4096, VOCABULARY)
        self.salt = request.extra.get("salt", "").encode()
        self.step_time = float(request.extra.get("step_time", 0))
        self.cache = {}
        self.contexts = {}
        self.chunks = []

    def submit(self, chunks):
        self.chunks = chunks

    def release(self, sequence_id):
        self.contexts.pop(sequence_id, None)

    def collect(self):
        chunks, self.chunks = self.chunks, []
        self.delay = self.step_time
        results = [self.answer(chunk) for chunk in chunks]
        time.sleep(self.delay)
        return results

    def answer(self, chunk):
        if chunk.id not in self.contexts:
            cached = (self.cache[chunk.blocks[at // BLOCK], at % BLOCK] for at in range(chunk.start))
            self.contexts[chunk.id] = bytearray(cached)
        context = self.contexts[chunk.id]
        for at, token in enumerate(chunk.tokens, chunk.start):
            self.cache[chunk.blocks[at // BLOCK], at % BLOCK] = token % 256
            context.append(token % 256)
        end = context.find(b">", 0, 4096)
        words = context[: max(end, 0)].decode(errors="replace").split()
        script = {key: unquote(value) for key, _, value in (word.partition("=") for word in words)}
        self.delay = max(self.delay, float(script.get("delay", 0)))
        if not chunk.logit_count:
            return Result(chunk.id)
        return self.perform(chunk, script, bytes(context), len(context) - end - 1)

    def perform(self, chunk, script, context, step):
        if "trace" in script:
            with open(script["trace"], "a") as trace:
                print(script["name"], file=trace)
        if script.get("hold", "").partition(":")[0] == str(step):
            wait_for_file(script["hold"].partition(":")[2])
        if script.get("crash") == str(step):
            print("the script says crash")
            os.kill(os.getpid(), signal.SIGKILL)
        if script.get("error") == str(step):
            return Result(chunk.id, error="the script says fail")
        logits = letter_logits(self.salt + context)
        if "say" in script:
            logits = CERTAIN[[*script["say"].encode(), EOS][min(step, len(script["say"].encode()))]]
        if script.get("nan") == str(step):
            logits = logits * torch.nan
        return Result(chunk.id, logits.expand(chunk.logit_count, -1))
