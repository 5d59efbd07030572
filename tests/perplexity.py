"""What int8 weights cost in perplexity, on recorded conversations.

python -m tests.perplexity MODEL EPISODES.jsonl...
"""

import json
import sys
from pathlib import Path

import numpy as np
import torch

from agentspec.adapters.backends.local.prompt import Prompter
from agentspec.adapters.wire import chat
from agentspec.engine.hub import fetch_weights, find_checkpoint
from agentspec.engine.machine import usable_cores
from agentspec.engine.runners.base import Span
from tests.support.models import tuned_runner

EPISODES, TOKENS, CHUNK = 3, 2048, 256


def perplexities(checkpoint, texts):
    """Of lists of tokens, in float32 and then in int8."""
    runners = (tuned_runner(checkpoint, TOKENS, int8=int8, threads=usable_cores()) for int8 in (False, True))
    return [float(np.exp(np.mean([loss for text in texts for loss in losses(one, text)]))) for one in runners]


def losses(runner, text):
    tokens, slots = np.int32(text), np.arange(len(text), dtype=np.int32)
    for start in range(0, len(text) - 1, CHUNK):
        end = min(start + CHUNK, len(text) - 1)
        (logits,) = runner.forward([Span(tokens[start:end], slots[:end], end - start)])
        targets = torch.tensor(text[start + 1 : end + 1])
        yield from torch.nn.functional.cross_entropy(torch.from_numpy(logits), targets, reduction="none").tolist()


def main(model, *files):
    checkpoint = find_checkpoint(model)
    fetch_weights(checkpoint)
    prompter = Prompter(checkpoint)
    for file in files:
        lines = Path(file).read_text().splitlines()
        episodes = [json.loads(line) for line in lines[:: max(1, len(lines) // EPISODES)][:EPISODES]]
        requests = [chat.CODEC.read_request({"model": model, "messages": one["messages"]}) for one in episodes]
        # The ends of the episodes, because their openings repeat one system prompt.
        texts = [prompter.prompt(request).tokens[-TOKENS:] for request in requests]
        full, packed = perplexities(checkpoint, texts)
        print(f"{file}: {sum(map(len, texts))} tokens, float32 {full:.4f}, int8 {packed:.4f}, {packed / full - 1:+.2%}")


if __name__ == "__main__":
    main(*sys.argv[1:])
