"""Run llama.cpp's own quantizer. Arguments: a 16-bit GGUF file, the file to write, and a type such as Q4_0."""

import ctypes
import os
import sys

import llama_cpp  # type: ignore[import-not-found, unused-ignore]

if __name__ == "__main__":
    source, target, kind = sys.argv[1:]
    params = llama_cpp.llama_model_quantize_default_params()
    params.ftype = getattr(llama_cpp, f"LLAMA_FTYPE_MOSTLY_{kind}")
    llama_cpp.llama_backend_init()
    sys.exit(llama_cpp.llama_model_quantize(os.fsencode(source), os.fsencode(target), ctypes.byref(params)))
