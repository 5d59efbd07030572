import pytest

from agentspec.engine.gpu import fixed_passes, layout
from tests.gpu.support import ON_CARD
from tests.support.models import save_tiny_model

pytest.importorskip("triton", reason="Triton runs only on Linux")


@pytest.fixture(scope="module")
def tiny(tmp_path_factory):
    """It has grouped heads, biases, and a window on one of its two layers."""
    return save_tiny_model(tmp_path_factory.mktemp("tiny"), "qwen2")


@pytest.fixture
def few_buckets(monkeypatch):
    """The interpreter takes milliseconds for each row of padding."""
    for module in () if ON_CARD else (layout, fixed_passes):
        monkeypatch.setattr(module, "BUCKETS", (1, 4, 8))
