"""Takes `{"question": ...}`, and streams `{"piece": ...}` lines from the rolling batcher."""

import json

from djl_python import Input
from djl_python.input_parser import input_formatter
from djl_python.output_formatter import TextGenerationOutput, output_formatter
from djl_python.request_io import TextInput


@input_formatter
def read_question(request: Input, tokenizer, **kwargs):
    messages = [{"role": "user", "content": request.get_as_json()["question"]}]
    prompt = tokenizer.apply_chat_template(messages, tokenize=False, add_generation_prompt=True)
    return TextInput(input_text=prompt, parameters={"max_new_tokens": 64, "stream": True})


@output_formatter
def write_piece(output: TextGenerationOutput):
    token, _index, _first, last = output.sequences[0].get_next_token()
    return json.dumps({"piece": token.text, "done": last}) + "\n"
