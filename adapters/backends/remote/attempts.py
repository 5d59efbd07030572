"""Records each attempt at a request that is sent more than once, and the waits between them."""

import asyncio
import time
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Self

from agentspec.core.errors import ApiError
from agentspec.core.spans import Span


class AttemptTracer:
    """Encloses all attempts at one request. A request that is sent only once gets no span from it."""

    def __init__(self, call: Span) -> None:
        self._call = call
        self._number = 1
        self._began = time.time()
        self._is_retry_open = False

    def __enter__(self) -> Self:
        return self

    def __exit__(self, kind: object, error: BaseException | None, traceback: object) -> None:
        if self._is_retry_open:
            self._end_attempt(time.time(), error)

    @contextmanager
    def retrying(self, error: ApiError) -> Iterator[None]:
        """Enclose the wait after a failed attempt. If the block raises an ApiError, that attempt was the last."""
        failed_at = time.time()
        try:
            yield
        except asyncio.CancelledError:  # the client left during the wait
            self._end_with_wait(failed_at, error)
            raise
        self._end_with_wait(failed_at, error)
        self._number += 1
        self._began = time.time()
        self._is_retry_open = True

    def _end_with_wait(self, failed_at: float, error: ApiError) -> None:
        self._end_attempt(failed_at, error)
        self._call.add_wait("backoff", "", failed_at)
        self._is_retry_open = False

    def _end_attempt(self, ended: float, error: BaseException | None) -> None:
        span = self._call.child("attempt", str(self._number), began=self._began)
        if isinstance(error, ApiError):
            span.note_failed_call(error)
        span.end(ended)
