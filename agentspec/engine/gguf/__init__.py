"""Reads a model from GGUF files, and presents it as transformers would have it."""
