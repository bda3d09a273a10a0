"""What a llama-cpp-python user would write to get one token. Arguments: the GGUF file, the prompt, and the threads."""

import sys
from typing import Any

import llama_cpp  # type: ignore[import-not-found, unused-ignore]

if __name__ == "__main__":
    file, prompt, threads = sys.argv[1:]
    model: Any = llama_cpp.Llama(file, n_threads=int(threads), n_threads_batch=int(threads), verbose=False)
    print(ascii(model(prompt, max_tokens=1, temperature=0)["choices"][0]["text"]), flush=True)
