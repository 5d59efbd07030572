"""Finds which fast paths work on this device.

Their self-tests run in a process of their own: a bad kernel can crash the compiler or leave CUDA unusable until exit.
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
    "int4": "Triton's 4-bit matmul",
    "graphs": "CUDA graphs",
    "sampling": "sampling on the device",
    "host_cache": "KV in pinned host memory",
}
_SELF_TEST_SECONDS = 300


class GpuFastPathStatus(NamedTuple):
    on: bool
    why: str


def check_paths(
    geometry: ModelDimensions,
    device: torch.device,
    precision: str,
    wanted: Collection[str] = tuple(PATHS),
    *,
    int4: bool = False,
) -> dict[str, GpuFastPathStatus]:
    """Return the status of each fast path, and log any that was wanted and is off.

    `precision` is that of the activations. The path for 4-bit weights is listed only with `int4`.
    """
    names = [name for name in PATHS if int4 or name != "int4"]
    wanted = set(wanted) & set(names)
    problems: dict[str, str | None] = {name: "fast_paths leaves it out" for name in PATHS if name not in wanted}
    while len(problems) < len(PATHS):
        problems |= _test_in_subprocess(self_tests.GpuSelfTestConfig(geometry, str(device), precision, problems, int4))
    for name in names:
        problem = problems[name]
        if name in wanted and problem:
            warn_off(name, problem)
    return {
        name: GpuFastPathStatus(not problems[name], problems[name] or "it matches the torch reference")
        for name in names
    }


def warn_off(name: str, problem: str) -> None:
    log.warning("Going on without %s: %s", PATHS[name], problem)


def _test_in_subprocess(config: self_tests.GpuSelfTestConfig) -> dict[str, str | None]:
    """Run the self-tests in a child process as far as it gets, which decides at least one more path."""
    command = [sys.executable, "-P", "-m", self_tests.__name__, json.dumps(asdict(config))]
    environment = os.environ | {"PYTHONPATH": os.pathsep.join(map(os.path.abspath, sys.path))}
    try:
        ended = subprocess.run(command, capture_output=True, env=environment, timeout=_SELF_TEST_SECONDS, check=False)
        output = ended.stdout
        errors = ended.stderr
        failure = f"its trial crashed with status {ended.returncode}"
        orderly = ended.returncode >= 0
    except subprocess.TimeoutExpired as expired:
        output = expired.stdout or b""
        errors = expired.stderr or b""
        failure = f"its trial did not end within {_SELF_TEST_SECONDS} s"
        orderly = False
    except OSError:
        return _test_in_process(config)
    reports = [
        line.removeprefix(self_tests.MARK)
        for line in output.decode(errors="replace").split("\n")
        if line.startswith(self_tests.MARK)
    ]
    if not reports:  # a card in exclusive mode admits one process
        if orderly:
            return _test_in_process(config)
        return {name: failure for name in PATHS if name not in config.problems}
    # A self-test is reported as begun, and again with its result.
    problems = {}
    for report in reports:
        name, *result = json.loads(report)
        problems[name] = result[0] if result else failure
    # Only the last can have raised or crashed, and a compiler explains itself on standard error.
    last = next(reversed(problems))
    printed = " ".join(errors.decode(errors="replace").split())[-300:]
    if problems[last] and printed:
        problems[last] += f" (it printed: {printed})"
    return problems


def _test_in_process(config: self_tests.GpuSelfTestConfig) -> dict[str, str | None]:
    try:
        return dict(self_tests.run(config))
    except RuntimeError as error:
        raise SetupError(f"{config.device} cannot be used ({self_tests.problem_in(error)}).") from None
