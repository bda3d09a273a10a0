"""What a transformers user would write to get one token. Arguments: the model's folder, and the prompt."""

import sys
from typing import Any

from transformers import AutoModelForCausalLM, AutoTokenizer

if __name__ == "__main__":
    folder, prompt = sys.argv[1:]
    tokenizer: Any = AutoTokenizer.from_pretrained(folder)
    model: Any = AutoModelForCausalLM.from_pretrained(folder)
    output = model.generate(**tokenizer(prompt, return_tensors="pt"), max_new_tokens=1, do_sample=False)
    print(ascii(tokenizer.decode(output[0, -1:])), flush=True)
