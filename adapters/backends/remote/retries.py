"""When a failed request is worth sending again."""

import asyncio
import math
import random
import time
from collections.abc import Mapping
from contextlib import suppress
from email.utils import parsedate_to_datetime

from agentspec.core.errors import ApiError, OversizedReplyError, QueueFullError

# Under the time for which response headers are held, so that the error can still go out with its status.
_LONGEST_HIDDEN = 10
_FIRST_PAUSE = 0.25


class RetryBackoff:
    """For one request."""

    def __init__(self, allowed: int) -> None:
        self._allowed = allowed
        self._made = 0
        self._started = time.monotonic()

    async def wait_or_raise(self, error: ApiError) -> None:
        asked = _retry_after(error.headers)
        pause = _FIRST_PAUSE * 2**self._made * random.uniform(0.75, 1.25) if asked is None else asked
        too_late = time.monotonic() + pause - self._started > _LONGEST_HIDDEN
        if self._made >= self._allowed or too_late or not _may_pass(error):
            raise error
        self._made += 1
        await asyncio.sleep(pause)


def _may_pass(error: ApiError) -> bool:
    hopeless = error.code == "insufficient_quota" or error.headers.get("x-should-retry") == "false"
    if hopeless or isinstance(error, QueueFullError | OversizedReplyError):
        return False
    return error.status in (408, 409, 429) or (error.status >= 500 and error.status != 501)


def _retry_after(headers: Mapping[str, str]) -> float | None:
    for name, unit in (("retry-after-ms", 0.001), ("retry-after", 1)):
        with suppress(KeyError, ValueError):
            if not math.isnan(seconds := float(headers[name]) * unit):
                return max(0.0, seconds)
    with suppress(KeyError, ValueError):
        return max(0.0, parsedate_to_datetime(headers["retry-after"]).timestamp() - time.time())
    return None
