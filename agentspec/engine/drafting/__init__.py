"""Speculative decoding: guesses at a sequence's next tokens, checked in the pass that the model would run anyway."""
