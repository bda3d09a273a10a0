"""With transformers, in float32 arithmetic. Arguments: the checkpoint's folder, then those of `files`."""

import sys

import torch
import transformers

from benchmarks.drivers.logits.files import write_logits

if __name__ == "__main__":
    with torch.inference_mode():
        model = transformers.AutoModelForCausalLM.from_pretrained(sys.argv[1], dtype=torch.float32)
        write_logits(lambda ids: model(torch.tensor([ids]), use_cache=False).logits[0].numpy())
