"""What the examples here share: a slow tool, some questions, and where the model is.

Start the proxy with `agentspec serve HuggingFaceTB/SmolLM3-3B`, which downloads 6.2 GB the first time. Or set
OPENAI_BASE_URL, OPENAI_API_KEY and MODEL to go straight to a provider.
The first question teaches the pattern. From then on the look-up runs while the model is still writing.
"""

import os
import sys
import time
from collections.abc import Iterator

BASE_URL = os.environ.get("OPENAI_BASE_URL", "http://127.0.0.1:8000/v1")
API_KEY = os.environ.get("OPENAI_API_KEY", "unused")
MODEL = os.environ.get("MODEL", "any")


def get_order(id: str) -> str:
    """Looks up where an order is."""
    print(f"  looking up {id}", file=sys.stderr)
    time.sleep(1)
    return f"Order {id} has shipped."


def questions() -> Iterator[str]:
    for order in ("A-1", "A-2"):
        began = time.perf_counter()
        yield f"Where is order {order}?"
        print(f"  that took {time.perf_counter() - began:.1f} s")
