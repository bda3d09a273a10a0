"""A reader for each way in which safetensors files hold a quantized matrix."""
