import gc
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
torch.set_num_threads(1)  # the tests run in two processes, and torch's idle threads spin
os.environ["OMP_NUM_THREADS"] = "1"
if not torch.cuda.is_available():
    os.environ["TRITON_INTERPRET"] = "1"  # read when Triton is first imported


@pytest.fixture
def redis_server():
    from tests.support.redis_server import RedisServer

    # Not under tmp_path, which can be too long for a socket's name.
    with tempfile.TemporaryDirectory() as folder:
        server = RedisServer(Path(folder))
        server.start()
        yield server
        server.stop()
