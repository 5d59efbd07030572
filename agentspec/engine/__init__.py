"""The local inference engine, from tokens to tokens: scheduling, prefix cache, drafting, sampling and forward pass."""
