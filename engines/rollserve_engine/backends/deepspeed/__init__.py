"""The back end that shards a transformers checkpoint over several ranks with DeepSpeed's AutoTP."""
