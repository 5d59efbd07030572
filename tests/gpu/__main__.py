"""`python -m tests.gpu [EPISODES.jsonl...]`: the GPU tests and then the benchmark, on a card and with no network."""

import os
import subprocess
import sys
from pathlib import Path

import torch

if not torch.cuda.is_available():
    sys.exit(f"torch {torch.__version__} finds no NVIDIA card. Without one, `make test` runs these tests on the CPU.")
offline = os.environ | {"HF_HUB_OFFLINE": "1"}
commands = [
    ["pytest", "-q", "-m", "slow or not slow", Path(__file__).parent],
    ["agentspec", "bench", "gpu", *sys.argv[1:]],
]
statuses = [subprocess.run([sys.executable, "-m", *command], env=offline).returncode for command in commands]
sys.exit(any(statuses))
