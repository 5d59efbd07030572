"""Fits the engine to any decoder class of transformers: its cache, its weights in int8, and its saved states."""
