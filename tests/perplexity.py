"""The tuned runner's perplexity in int8 against transformers' in float32, on recorded conversations.

python -m tests.perplexity MODEL EPISODES.jsonl... [--episodes 3] [--tokens 2048]
"""

import argparse
import json
from pathlib import Path

import numpy as np
import torch

from agentspec.adapters.backends.local.prompt import PromptBuilder
from agentspec.adapters.wire import chat
from agentspec.engine.hub import fetch_weights, find_checkpoint
from agentspec.engine.machine import usable_cores
from agentspec.engine.reference import logits_from_disk
from agentspec.engine.runners.base import SequenceChunk
from tests.support.models import tuned_runner

CHUNK = 256


def perplexities(checkpoint, texts):
    """Of lists of tokens, by transformers and then by the tuned runner."""
    reference = [losses(logits_from_disk(checkpoint, np.int32(text[:-1])), text[1:]) for text in texts]
    runner = tuned_runner(checkpoint, max(map(len, texts)), threads=usable_cores())
    tuned = [chunk for text in texts for chunk in chunked_losses(runner, text)]
    return [float(torch.cat(one).mean().exp()) for one in (reference, tuned)]


def losses(logits, targets):
    return torch.nn.functional.cross_entropy(torch.from_numpy(logits), torch.tensor(targets), reduction="none")


def chunked_losses(runner, text):
    tokens, slots = np.int32(text), np.arange(len(text), dtype=np.int32)
    for start in range(0, len(text) - 1, CHUNK):
        end = min(start + CHUNK, len(text) - 1)
        (logits,) = runner.forward([SequenceChunk(tokens[start:end], slots[:end], end - start)])
        yield losses(logits, text[start + 1 : end + 1])


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model")
    parser.add_argument("files", nargs="+", type=Path)
    parser.add_argument("--episodes", type=int, default=3, help="of each file, evenly spaced")
    parser.add_argument("--tokens", type=int, default=2048, help="of each episode")
    options = parser.parse_args()
    checkpoint = find_checkpoint(options.model)
    fetch_weights(checkpoint)
    prompt_builder = PromptBuilder(checkpoint)
    for file in options.files:
        lines = file.read_text().splitlines()
        episodes = map(json.loads, lines[:: max(1, len(lines) // options.episodes)][: options.episodes])
        requests = [chat.CODEC.read_request({"model": options.model, "messages": one["messages"]}) for one in episodes]
        # The ends of the episodes, because their openings repeat one system prompt.
        texts = [prompt_builder.prompt(request).tokens[-options.tokens :] for request in requests]
        full, packed = perplexities(checkpoint, texts)
        figures = f"transformers {full:.4f}, tuned int8 {packed:.4f}, {packed / full - 1:+.2%}"
        print(f"{file}: {sum(map(len, texts))} tokens, {figures}")


if __name__ == "__main__":
    main()
