"""Ten times the input may take about ten times the work, counted in instructions so that no clock is involved."""

import json
import re
import subprocess
import sys
from collections import defaultdict

import pytest

MOST_GROWTH = 15


@pytest.mark.skipif(sys.platform != "linux", reason="valgrind runs only on Linux")
@pytest.mark.slow
def test_every_parser_and_learner_grows_in_proportion(tmp_path):
    counter = ["valgrind", "--quiet", "--tool=cachegrind", "--cache-sim=no", f"--cachegrind-out-file={tmp_path}/%p"]
    jobs = subprocess.run([*counter, sys.executable, "-m", "tests.growth.jobs", "1", "10"], capture_output=True)
    assert jobs.returncode == 0, jobs.stderr.decode()

    def instructions(process):
        return int(re.search(rb"summary: (\d+)", (tmp_path / str(process)).read_bytes()[-100:])[1])

    work = defaultdict(list)
    for line in map(json.loads, jobs.stdout.splitlines()):
        work[line["job"]].append(instructions(line["after"]) - instructions(line["before"]))
    growth = {job: round(large / small, 1) for job, (small, large) in work.items()}
    assert growth.pop("quadratic_control") > MOST_GROWTH
    assert {job: times for job, times in growth.items() if times > MOST_GROWTH} == {}
