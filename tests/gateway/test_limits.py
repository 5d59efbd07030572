import asyncio
import threading
import time
from concurrent.futures import ThreadPoolExecutor, as_completed

import pytest

from agentspec.adapters.backends.remote.limits import QueueFullError, UpstreamRateLimiter
from tests.support.providers import Say


async def test_requests_start_in_order_within_both_limits():
    limits, started, running = (
        UpstreamRateLimiter("m", per_minute=5, concurrency=2, max_queue=99, minute=0.2),
        [],
        set(),
    )

    async def request(number):
        async with limits.turn():
            started.append((number, time.monotonic()))
            running.add(number)
            assert len(running) <= 2
            await asyncio.sleep(0.002 * (number % 3))
            running.remove(number)

    await asyncio.gather(*map(request, range(18)))
    assert [number for number, _ in started] == list(range(18))
    assert all(later - earlier > 0.15 for (_, earlier), (_, later) in zip(started, started[5:], strict=False))


@pytest.mark.parametrize(("per_minute", "concurrency"), [(None, 1), (1, 2)])
async def test_the_queue_is_bounded_and_those_who_leave_it_hold_nothing(per_minute, concurrency):
    limits = UpstreamRateLimiter("m", per_minute, concurrency, max_queue=2, minute=0.3)

    async def request():
        async with limits.turn():
            return "served"

    async with limits.turn():
        waiting = [asyncio.create_task(request()) for _ in range(2)]
        await asyncio.sleep(0)
        with pytest.raises(QueueFullError):
            await request()
        for task in waiting:
            task.cancel()
        await asyncio.wait(waiting)
    async with asyncio.timeout(10), limits.turn():
        assert concurrency == 1 or await request() == "served"


def test_past_the_queue_a_client_is_told_to_come_back(start, post, upstream):
    via, release = start(max_concurrency=1, max_queue=1, retries=2), threading.Event()
    upstream.script = lambda call: release.wait(20) and Say("ok")(call)
    with ThreadPoolExecutor(3) as threads:
        answers = as_completed([threads.submit(post, "messages", "chat", via=via) for _ in range(3)])
        refusal = next(answers).result()
        release.set()
        assert [answer.result().status_code for answer in answers] == [200, 200]
    assert (refusal.status_code, refusal.headers["retry-after"]) == (429, "1")
    assert refusal.json()["error"]["type"] == "rate_limit_error"
