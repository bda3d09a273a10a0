"""A conversation is rendered by a family's template, and the assistant's turn is parsed back, cut at every point.

The small templates here have each family's form. Set CHAT_TEMPLATES to a folder that holds the publishers' own, under
the names below, to test those too.
"""

import json
import os
import re
from pathlib import Path

import pytest
import tokenizers
from transformers import PreTrainedTokenizerFast

from rollserve.api.openai.parsing import parse_chat
from rollserve.config.settings.model import ModelSettings
from rollserve.planning.chat_template import plan_parsers
from rollserve_engine.generation.chat_template import RenderedChat
from rollserve_engine.generation.tokenizer import Tokenizer
from rollserve_engine.schemas.chat.formats import Thinking, reasoning_format
from rollserve_engine.schemas.openai.renderers import ResponseMetadata
from tests.support.chat_replies import collect

END_OF_TURN = (
    r"</s>|<\|im_end\|>|<\|eot_id\|>|<turn\|>|<\|tool_response>|<\|call\|>|<\|return\|>|<end_of_\w+>|<｜end▁of"
)


def template(call, *, before="", after="", separator="", thought=""):
    return (
        "{{ tools | tojson }}{% for m in messages %}<{{ m.role }}>"
        + (f"{{% if m.reasoning_content %}}{thought}{{% endif %}}")
        + "{{ m.content }}{% if m.tool_calls %}"
        + before
        + "{% for c in m.tool_calls %}{% set f = c.function %}"
        + f"{call}{{% if not loop.last %}}{separator}{{% endif %}}{{% endfor %}}{after}"
        + "{% endif %}</s>{% endfor %}{% if add_generation_prompt %}<assistant>{% endif %}"
    )


GEMMA_VALUE = (
    '{% macro v(x) %}{% if x is string %}<|"|>{{ x }}<|"|>{% elif x is mapping %}{{ "{" }}'
    '{% for k in x %}{{ k }}:{{ v(x[k]) }}{{ "," if not loop.last }}{% endfor %}}'
    '{% elif x is sequence %}[{% for i in x %}{{ v(i) }}{{ "," if not loop.last }}{% endfor %}]'
    "{% else %}{{ x | tojson }}{% endif %}{% endmacro %}"
)
KEYWORDS = '{{ f.name }}({% for k, x in f.arguments.items() %}{{ k }}={{ "%r" % (x,) }},{% endfor %})'
THINK = "<think>{{ m.reasoning_content }}</think>"
OWN = {
    "hermes": template("<tool_call>{{ f | tojson }}</tool_call>", thought=THINK),
    "qwen3_coder": template(
        "<tool_call>\n<function={{ f.name }}>\n{% for k, x in f.arguments.items() %}<parameter={{ k }}>\n"
        "{{ x }}\n</parameter>\n{% endfor %}</function>\n</tool_call>"
    ),
    "gemma4": GEMMA_VALUE
    + template(
        "<|tool_call>call:{{ f.name }}{{ v(f.arguments) }}<tool_call|>",
        thought="<|channel>thought\n{{ m.reasoning_content }}<channel|>",
    ),
    "mistral": template("{{ f | tojson }}", before="[TOOL_CALLS][", after="]", separator=","),
    "mistral_v11": template(
        "{{ raise_exception('id') if c.id | length != 9 }}"
        "[TOOL_CALLS]{{ f.name }}[CALL_ID]{{ c.id }}[ARGS]{{ f.arguments | tojson }}",
        thought="[THINK]{{ m.reasoning_content }}[/THINK]",
    ),
    "lfm2": template(KEYWORDS, before="<|tool_call_start|>[", after="]<|tool_call_end|>", separator=","),
    "pythonic": "Write [func_name1(x=1)]." + template(KEYWORDS, before="[", after="]", separator=","),
    "llama3_json": 'Give "parameters": dictionary of argument name.'
    + template(
        "{{ raise_exception('one') if not loop.first }}{{ {'name': f.name, 'parameters': f.arguments} | tojson }}"
    ),
    "openai": (
        "{% for t in tools %}{{ t.function.name + t.function.description }}{% endfor %}{% for m in messages %}"
        "{% if m.thinking %}<|start|>assistant<|channel|>analysis<|message|>{{ m.thinking }}<|end|>{% endif %}"
        "<|start|>{{ m.role }}{% if m.tool_calls %}{% set f = m.tool_calls[0].function %}"
        "<|channel|>commentary to=functions.{{ f.name }}<|message|>{{ f.arguments | tojson }}<|call|>"
        "{% else %}<|channel|>final<|message|>{{ m.content }}<|return|>{% endif %}{% endfor %}"
        "{% if add_generation_prompt %}<|start|>assistant{% endif %}"
    ),
    "no tools": (
        "{% for m in messages %}{{ raise_exception('roles') if m.role != loop.cycle('user', 'assistant') }}"
        "<{{ m.role }}>{{ m.content }}</s>{% endfor %}{% if add_generation_prompt %}<assistant>{% endif %}"
    ),
}
# The parsers that each template calls for, and how many calls it takes in a turn.
EXPECTED = {
    "hermes": ("hermes", "qwen3", 2),
    "qwen3_coder": ("qwen3_coder", None, 2),
    "gemma4": ("gemma4", "gemma4", 2),
    "mistral": ("mistral", None, 2),
    "mistral_v11": ("mistral_v11", "mistral", 2),
    "lfm2": ("lfm2", None, 2),
    "pythonic": ("pythonic", None, 2),
    "llama3_json": ("llama3_json", None, 1),
    "openai": ("openai", "openai_gptoss", 1),
    "no tools": ("hermes", None, 2),
    "Qwen-Qwen2.5-7B-Instruct": ("hermes", None, 2),
    "Qwen-Qwen3-0.6B": ("hermes", "qwen3", 2),
    "qwen3_vl": ("hermes", None, 2),
    "Qwen3-Coder": ("qwen3_coder", None, 2),
    "Qwen3.5-4B": ("qwen3_coder", "qwen3", 2),
    "google-gemma-4-31B-it": ("gemma4", "gemma4", 2),
    "mistralai-Mistral-Nemo-Instruct-2407": ("mistral", None, 2),
    "Mistral-Small-3.2-24B-Instruct-2506": ("mistral_v11", None, 2),
    "lfm2_2_5": ("lfm2", "qwen3", 2),
    "meta-llama-Llama-3.1-8B-Instruct": ("llama3_json", None, 1),
    "openai-gpt-oss-120b": ("openai", "openai_gptoss", 1),
    "gemma3": ("hermes", None, 2),
    "idefics3": ("hermes", None, 2),
    "deepseek-ai-DeepSeek-R1-Distill-Qwen-32B": ("hermes", "qwen3", 2),
}
ARGUMENTS = {
    "text": 'It\'s "so" <b>&</b>\n  é 你好',
    "digits": "007",
    "count": -3,
    "ratio": 0.5,
    "flag": True,
    "items": ["a", 1, {"k": None}],
    "options": {"deep": {"on": False}},
}
TYPES = {str: "string", int: "integer", float: "number", bool: "boolean", list: "array", dict: "object"}
SCHEMA = {"type": "object", "properties": {name: {"type": TYPES[type(one)]} for name, one in ARGUMENTS.items()}}
TOOLS = [
    {"type": "function", "function": {"name": "save_note", "description": "Saves a note.", "parameters": SCHEMA}},
    {"type": "function", "function": {"name": "clock"}},
]
CALLS = [("save_note", ARGUMENTS), ("clock", {})]
QUESTION = {"role": "user", "content": "Note it down."}


def calling(calls):
    listed = [
        {"id": f"call_of_{name}", "type": "function", "function": {"name": name, "arguments": json.dumps(arguments)}}
        for name, arguments in calls
    ]
    return {"role": "assistant", "content": None, "reasoning_content": "Let me see.", "tool_calls": listed}


class Model:
    def __init__(self, name):
        file = Path(os.environ.get("CHAT_TEMPLATES", os.devnull), f"{name}.jinja")
        if name not in OWN and not file.is_file():
            pytest.skip("CHAT_TEMPLATES does not name a folder with this template")
        source, self.expected = OWN.get(name) or file.read_text(), EXPECTED[name]
        self.parsers = plan_parsers(ModelSettings(), source, None)
        words = tokenizers.Tokenizer(tokenizers.models.BPE())
        self.tokenizer = Tokenizer(PreTrainedTokenizerFast(tokenizer_object=words, bos_token="<s>", eos_token="</s>"))
        self.tokenizer.use_chat_template(source)

    def render(self, *messages, **fields):
        body = {"messages": list(messages), "tools": TOOLS, "chat_template_kwargs": {"enable_thinking": True}} | fields
        request = parse_chat(body, ResponseMetadata("id", 0, "m"), 0, self.parsers).request
        chat = RenderedChat(request.prompts[0], self.tokenizer)
        chat.check([])
        return chat.text, reasoning_format(request.parameters)

    def parse_back(self, turn):
        (prompt, style), (whole, _) = self.render(QUESTION), self.render(QUESTION, turn, add_generation_prompt=False)
        shared = prompt if whole.startswith(prompt) else prompt[: prompt.rindex("<think>")]
        text = re.split(END_OF_TURN, whole[len(shared) :])[0]
        # DeepSeek-R1's template opens a thought for the model, and leaves thoughts out of a finished turn.
        opened = shared == prompt and style is not None and style.state_after(prompt) is Thinking.OPEN
        reply = collect(self.parsers, {"tools": TOOLS}, [text], opened)
        for pieces in (list(text), *([text[:cut], text[cut:]] for cut in range(len(text) + 1))):
            unfinished = []
            assert (
                collect(self.parsers, {"tools": TOOLS, "stream": True}, pieces, opened, unfinished=unfinished) == reply
            )
            assert not unfinished
        assert reply.reasoning.strip() == "Let me see." * ("Let me see." in text)
        return reply


@pytest.fixture(scope="module", params=EXPECTED)
def model(request):
    return Model(request.param)


def test_the_template_chooses_the_parsers(model):
    assert (model.parsers.tool_call_parser, model.parsers.reasoning_parser) == model.expected[:2]


def test_calls_are_parsed_back(model):
    calls = CALLS[: model.expected[2]]
    reply = model.parse_back(calling(calls))
    assert [(name, json.loads(arguments)) for name, arguments in reply.calls] == calls
    assert (reply.content, reply.reason) == ("", "tool_calls")


def test_an_answer_is_parsed_back(model):
    reply = model.parse_back(
        {"role": "assistant", "content": "It is < 3 {o'clock}.", "reasoning_content": "Let me see."}
    )
    assert (reply.content.strip(), reply.calls, reply.reason) == ("It is < 3 {o'clock}.", [], "stop")


def test_the_model_sees_the_tools_and_every_call_with_its_result(model):
    results = [{"role": "tool", "tool_call_id": f"call_of_{name}", "content": f"Result {name[0]}"} for name, _ in CALLS]
    text, _ = model.render(QUESTION, calling(CALLS), *reversed(results))
    assert (text.count("Saves a note."), text.count("007"), text.count("Result s"), text.count("Result c")) == (1,) * 4
    assert text.count("clock") >= 2
    if model.expected[2] == 1:
        assert text.index("007") < text.index("Result s") < text.rindex("clock") < text.index("Result c")
