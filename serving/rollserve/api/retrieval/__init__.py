"""Reranking, scores of pairs, and the tokenizer."""
