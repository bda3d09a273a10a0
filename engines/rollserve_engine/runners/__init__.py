"""Model runners: each turns a step's batch of tokens into logits.

From fastest to most general: `fused` runs a known architecture wholly on our kernels, `flat` runs transformers' code
with our attention and matrix products, and `fallback` also keeps transformers' attention and cache. `loader` picks the
first that agrees with transformers' own forward (`probe`).
"""
