"""The rolling batcher, the same for every back end. It needs only torch and a tokenizer."""
