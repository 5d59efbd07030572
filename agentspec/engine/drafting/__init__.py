"""Guesses at the next tokens of a sequence, which the model checks in the pass that it would run anyway."""
