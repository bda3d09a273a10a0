"""A back end with a real byte-level tokenizer, whose model tries to say what its prompt tells it to.

The script is the prompt's last «text». Where a grammar forbids that, or there is none, the scores are noise that
depends on the whole context. All markers but `<tool_call>` and `</tool_call>` are special tokens.
"""

import re
import time
import zlib
from array import array

import jinja2
import tokenizers
import torch

from rollserve_engine.generation.backend import Backend, Capacity, Result
from rollserve_engine.generation.tokenizer import Tokenizer

EOS, VOCABULARY = 0, 333
SPECIAL = ["<|eos|>", "<think>", "</think>", "[TOOL_CALLS]", "<|python_tag|>"]
NOISE = torch.randn(251, VOCABULARY, generator=torch.Generator().manual_seed(0))
TEMPLATE = (
    "{% if tools and not deaf %}{{ tools | tojson }}{% endif %}"
    "{% for message in messages %}{{ message.content }}"
    "{% for call in message.tool_calls or () %}«It is {{ messages[-1].content }} "
    "in {{ call.function.arguments.city }}, "
    "says {{ call.function.name if call.id == messages[-1].tool_call_id }}.»{% endfor %}"
    "{% endfor %}{{ opening }}"
)


class SmallTokenizer:
    """As much of a transformers tokenizer as the worker uses, without the seconds that importing those takes."""

    chat_template = TEMPLATE
    all_special_ids = (EOS,)

    def __init__(self):
        trained = tokenizers.ByteLevelBPETokenizer()
        corpus = ['{"name": "weather", "arguments": {"city": "Oslo"}}\n\n[1, 2], true > { "'] * 2
        trained.train_from_iterator(corpus, 300, show_progress=False, special_tokens=SPECIAL)
        trained.add_tokens(["<tool_call>", "</tool_call>"])
        trained.add_special_tokens(["<|channel|>", "<|message|>", "<|call|>", "[CALL_ID]", "[ARGS]", '<|"|>'])
        self.backend_tokenizer = trained._tokenizer
        self.added_tokens_decoder = trained.get_added_tokens_decoder()
        self.get_vocab = trained.get_vocab

    def apply_chat_template(self, messages, chat_template, **options):
        return jinja2.Template(chat_template or TEMPLATE).render(messages=messages, **options)


class ParrotBackend(Backend):
    description = "parrot"
    eos_token_ids = frozenset({EOS})

    @classmethod
    def load(cls, request, report):
        torch.set_num_threads(1)
        return cls()

    def __init__(self):
        self.tokenizer = Tokenizer(SmallTokenizer())
        self.capacity = Capacity(4096, 16, 4096, 4096, VOCABULARY, shares_prefixes=False)
        self.prompt_lengths, self.contexts, self.chunks = {}, {}, []

    def announce(self, sequence_id, prompt_length, max_length):
        self.prompt_lengths[sequence_id], self.contexts[sequence_id] = prompt_length, []

    def submit(self, chunks):
        self.chunks = chunks

    def collect(self):
        chunks, self.chunks = self.chunks, []
        return [self.answer(chunk) for chunk in chunks]

    def answer(self, chunk):
        context, length = self.contexts[chunk.id], self.prompt_lengths[chunk.id]
        context += chunk.tokens
        if not chunk.logit_count:
            return Result(chunk.id)
        prompt = self.tokenizer.decode(context[:length])
        time.sleep(0.005 if "slowly" in prompt else 0)
        logits = NOISE[zlib.crc32(array("I", context)) % len(NOISE)].clone()
        for script in re.findall("«(.*?)»", prompt, re.DOTALL)[-1:]:
            logits[[*self.tokenizer.encode(script)[len(context) - length :], EOS][0]] += 50
        return Result(chunk.id, logits[None])
