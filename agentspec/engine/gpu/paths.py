"""Which fast paths work on this device.

Their trials run in a process of their own: a bad kernel can crash the compiler or leave CUDA unusable until exit.
"""

import json
import logging
import os
import subprocess
import sys
from collections.abc import Collection
from dataclasses import asdict
from typing import NamedTuple

import torch

from agentspec.core.errors import SetupError
from agentspec.engine.gpu import self_tests
from agentspec.engine.gpu.geometry import ModelDimensions

log = logging.getLogger(__name__)

PATHS = {
    "attention": "Triton attention",
    "fused": "fused norms, rotation and gate",
    "graphs": "CUDA graphs",
    "sampling": "sampling on the device",
    "host_cache": "KV in pinned host memory",
}
_TRIAL_SECONDS = 300


class FastPathStatus(NamedTuple):
    on: bool
    why: str


def check_paths(
    geometry: ModelDimensions, device: torch.device, precision: str, wanted: Collection[str] = tuple(PATHS)
) -> dict[str, FastPathStatus]:
    """A verdict on each path. One that was wanted and is off is logged."""
    problems: dict[str, str | None] = {name: "fast_paths leaves it out" for name in PATHS if name not in wanted}
    while len(problems) < len(PATHS):
        problems |= _tried_apart(self_tests.SelfTestConfig(geometry, str(device), precision, problems))
    for name in PATHS:
        if name in wanted and (problem := problems[name]):
            warn_off(name, problem)
    return {
        name: FastPathStatus(not problems[name], problems[name] or "it matches the torch reference") for name in PATHS
    }


def warn_off(name: str, problem: str) -> None:
    log.warning("Going on without %s: %s", PATHS[name], problem)


def _tried_apart(order: self_tests.SelfTestConfig) -> dict[str, str | None]:
    """As far as one process gets, which is at least one verdict further."""
    command = [sys.executable, "-P", "-m", self_tests.__name__, json.dumps(asdict(order))]
    environment = os.environ | {"PYTHONPATH": os.pathsep.join(map(os.path.abspath, sys.path))}
    try:
        ended = subprocess.run(command, capture_output=True, env=environment, timeout=_TRIAL_SECONDS, check=False)
        output = ended.stdout
        errors = ended.stderr
        fate = f"its trial crashed with status {ended.returncode}"
        orderly = ended.returncode >= 0
    except subprocess.TimeoutExpired as expired:
        output = expired.stdout or b""
        errors = expired.stderr or b""
        fate = f"its trial did not end within {_TRIAL_SECONDS} s"
        orderly = False
    except OSError:
        return _tried_here(order)
    reports = [
        line.removeprefix(self_tests.MARK)
        for line in output.decode(errors="replace").split("\n")
        if line.startswith(self_tests.MARK)
    ]
    if not reports:  # a card in exclusive mode admits one process
        return _tried_here(order) if orderly else {name: fate for name in PATHS if name not in order.problems}
    # A trial is reported as begun, and again with its result.
    problems = {name: fate if not result else result[0] for name, *result in map(json.loads, reports)}
    # Only the last can have raised or crashed, and a compiler explains itself on standard error.
    last = next(reversed(problems))
    said = " ".join(errors.decode(errors="replace").split())[-300:]
    if problems[last] and said:
        problems[last] += f" (it printed: {said})"
    return problems


def _tried_here(order: self_tests.SelfTestConfig) -> dict[str, str | None]:
    try:
        return dict(self_tests.run(order))
    except RuntimeError as error:
        raise SetupError(f"{order.device} cannot be used ({self_tests.problem_in(error)}).") from None
