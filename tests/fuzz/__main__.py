"""`python -m tests.fuzz SECONDS [TARGET]`: coverage-guided, by atheris. What fails is kept in found/, as a test."""

import random
import subprocess
import sys
import tempfile
from pathlib import Path

import atheris

from tests.fuzz.mutation import mutated

with atheris.instrument_imports(include=["agentspec"], enable_loader_override=False):
    from tests.fuzz.targets import TARGETS, seeds

seconds, *chosen = sys.argv[1:]
if not chosen:
    statuses = {name: subprocess.run([sys.executable, "-m", __package__, seconds, name]).returncode for name in TARGETS}
    sys.exit(", ".join(f"{name} failed" for name, status in statuses.items() if status) or 0)


def mutate(data, most, seed):
    structured = chosen[0] in ("request", "reply") and seed % 10 and mutated(data, random.Random(seed))
    return structured if structured and len(structured) <= most else atheris.Mutate(data, most)


with tempfile.TemporaryDirectory() as corpus:
    for number, seed in enumerate(seeds(chosen[0])):
        Path(corpus, str(number)).write_bytes(seed)
    found = Path(__file__).with_name("found") / f"{chosen[0]}-"
    options = [
        f"-max_total_time={seconds}",
        f"-artifact_prefix={found}",
        "-timeout=10",
        "-verbosity=0",
        "-print_final_stats=1",
    ]
    atheris.Setup(
        [
            sys.argv[0],
            corpus,
            *options,
            "-max_len=12000",
            "-len_control=0" if chosen[0] in ("request", "reply") else "-max_len=600",
        ],
        TARGETS[chosen[0]],
        custom_mutator=mutate,
    )
    atheris.Fuzz()
