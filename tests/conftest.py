import gc
import logging
import os
import ssl
import tempfile
from functools import cache
from pathlib import Path

import pytest
import torch
from hypothesis import HealthCheck, settings

settings.register_profile(
    "seeded", derandomize=True, deadline=None, database=None, max_examples=100, suppress_health_check=list(HealthCheck)
)
settings.load_profile("seeded")
pytest.register_assert_rewrite("tests.support")
gc.set_threshold(200_000)
os.environ.pop("AGENTSPEC_API_KEYS", None)
# Every HTTP client would read the system's certificates again, which takes longer than most tests.
ssl.create_default_context = cache(ssl.create_default_context)
torch.set_num_threads(1)  # the tests run in several processes, and torch's idle threads spin
os.environ["OMP_NUM_THREADS"] = "1"
if not torch.cuda.is_available():
    os.environ["TRITON_INTERPRET"] = "1"  # read when Triton is first imported

LONGEST_FILES = ("test_bench", "test_local_model", "test_kernels", "test_requests", "test_runner", "test_keep_warm")
CORES = sorted(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else []


def pytest_collection_modifyitems(items):
    """Start the longest files first, so that no worker is left with one at the end."""
    items.sort(key=lambda item: item.path.stem not in LONGEST_FILES)


def pytest_collection_finish():
    """Otherwise a full collection walks all that the tests import, and stalls the servers on this process's threads."""
    gc.freeze()


@pytest.fixture(scope="module", autouse=True)
def own_core(request):
    """Hold a worker and its servers to one core. Otherwise their kernels' threads spin while they wait for another's.

    The tests of the kernels and the runners keep every core, since they are about what threads do at once.
    """
    worker = os.environ.get("PYTEST_XDIST_WORKER")
    if worker and CORES:
        needs_all = request.path.stem in ("test_kernels", "test_runners") and request.path.parent.name == "engine"
        os.sched_setaffinity(0, CORES if needs_all else [CORES[int(worker.removeprefix("gw")) % len(CORES)]])


@pytest.fixture(autouse=True)
def request_log_is_restored():
    """A test that calls the command's `main` gives this logger a handler on that test's own output."""
    log = logging.getLogger("agentspec.requests")
    handlers, propagate = list(log.handlers), log.propagate
    yield
    log.handlers, log.propagate = handlers, propagate


@pytest.fixture
def redis_server():
    from tests.support.redis_server import RedisServer

    # Not under tmp_path, which can be too long for a socket's name.
    with tempfile.TemporaryDirectory() as folder:
        server = RedisServer(Path(folder))
        server.start()
        yield server
        server.stop()
