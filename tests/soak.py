"""`python -m tests.soak [WORKERS]`: 20,000 streams, 500 at once, of which a third are abandoned and a tenth fail."""

import asyncio
import json
import random
import re
import resource
import signal
import sys
import tempfile
from collections import Counter
from contextlib import suppress
from pathlib import Path

import aiohttp
import psutil
from aiohttp import web

from agentspec.bench.simulation import answering
from tests.gateway.conftest import PATHS
from tests.production.conftest import body_for, reviewing
from tests.support.providers import Say
from tests.support.proxy import eventually, serving
from tests.support.upstream import sse

REQUESTS, AT_ONCE, ROUNDS = 20_000, 500, 10
# Runs in the proxy: on a signal, it prints how many tasks it has.
COUNTING_TASKS = """
import asyncio, signal
signal.signal(signal.SIGUSR1, lambda *_: print("tasks", len(asyncio.all_tasks()), flush=True))
"""


class Models:
    def __init__(self):
        self.open, self.most, self.crowd = 0, 0, asyncio.Event()

    async def answer(self, http):
        body = await http.json()
        number, fate = re.search(r"request (\d+) (\w+)", said := json.dumps(body)).groups()
        code = re.findall(r"say only OK-(\d+)", said)
        failing = fate == "fails" and body["model"] == "strong"
        if failing and int(number) % 2:
            return web.json_response({"error": {"message": "It broke."}}, status=500)
        text = f"OK-{code[0]}" if code else f"The answer to {number} is this."
        events = [one if isinstance(one, bytes) else sse(one) for one in Say(text, piece=99).events("chat")]
        reply, self.open = web.StreamResponse(), self.open + 1
        try:
            self.most = max(self.most, self.open)
            if self.open >= AT_ONCE:
                self.crowd.set()
            await self.crowd.wait()
            await reply.prepare(http)
            for event in events[: 1 if failing else None]:
                await reply.write(event)
                await asyncio.sleep(0.1)
        except ConnectionError:
            pass
        finally:
            self.open -= 1
        return reply


async def client(http, url, numbers, outcomes):
    for number in numbers:
        dice = random.Random(number)
        fate = dice.choices(["leaves", "fails", "stays"], [10, 3, 17])[0] if number >= AT_ONCE else "stays"
        protocol, asked = (
            dice.choice(list(PATHS)),
            [{"role": "user", "content": f"request {number} {fate} {'word ' * 400}"}],
        )
        body = body_for(protocol, dice.choice(["strong", "agent"]), stream=True)
        body["input" if protocol == "responses" else "messages"] = asked
        text, headers = "", {"x-api-key": str(number % 50)}
        # Half of those who leave do so on a timer, and the rest once the reply has begun.
        with suppress(TimeoutError):
            async with (
                asyncio.timeout(dice.uniform(0.05, 1) if fate == "leaves" and number % 2 else 120),
                http.post(url + PATHS[protocol], json=body, headers=headers) as reply,
            ):
                text = "" if fate == "leaves" else await reply.text()
        answered = set(re.findall(r"answer to (\d+) is this", text))
        right = answered == {str(number)} if fate == "stays" else not answered and (fate == "leaves" or "error" in text)
        outcomes[fate if right else "WRONG"] += 1


def counted(proxy, workers):
    """Resident MB, sockets and tasks."""
    processes = psutil.Process(proxy.process.pid).children() if workers > 1 else [psutil.Process(proxy.process.pid)]
    before = len(re.findall(r"tasks (\d+)", proxy.log.read_text()))
    for one in processes:
        one.send_signal(signal.SIGUSR1)
    tasks = eventually(
        lambda: len(found := re.findall(r"tasks (\d+)", proxy.log.read_text())[before:]) == workers and found
    )
    sockets = sum(len(one.net_connections()) for one in processes)
    return round(sum(one.memory_info().rss for one in processes) / 1e6), sockets, sum(map(int, tasks))


async def main(folder, workers):
    models, outcomes, rounds = Models(), Counter(), []
    (folder / "sitecustomize.py").write_text(COUNTING_TASKS)
    async with answering(models.answer) as url:
        config = reviewing(url).replace("base_url", "retries = 0\nbase_url")
        with serving(folder, config, "--workers", str(workers), env={"PYTHONPATH": str(folder)}) as proxy:
            for first in range(0, REQUESTS, REQUESTS // ROUNDS):
                numbers = iter(range(first, first + REQUESTS // ROUNDS))
                async with aiohttp.ClientSession(connector=aiohttp.TCPConnector(limit=0)) as http:
                    await asyncio.gather(*(client(http, proxy.url, numbers, outcomes) for _ in range(AT_ONCE)))
                await asyncio.sleep(3)
                rounds.append(counted(proxy, workers))
                print("After {:,}: {} MB, {} sockets, {} tasks".format(outcomes.total(), *rounds[-1]), flush=True)
            await asyncio.sleep(35)  # idle connections to an upstream are kept for up to 30 s
            idle = counted(proxy, workers)
            print("Idle: {} MB, {} sockets, {} tasks".format(*idle))
    print(f"{dict(outcomes)}; at most {models.most} streams were open upstream")
    half = ROUNDS // 2
    assert "WRONG" not in outcomes and models.most >= AT_ONCE
    assert "Traceback" not in proxy.log.read_text(), proxy.log.read_text().partition("Traceback")[2][:3000]
    assert rounds[-1][0] <= 1.1 * max(one[0] for one in rounds[:half]), "memory is still growing"
    assert idle[1] <= 3 * workers and idle[2] <= 10 * workers, "sockets or tasks are left"


if __name__ == "__main__":
    resource.setrlimit(resource.RLIMIT_NOFILE, (4096, resource.getrlimit(resource.RLIMIT_NOFILE)[1]))
    with tempfile.TemporaryDirectory() as name:
        asyncio.run(main(Path(name), int(sys.argv[1]) if sys.argv[1:] else 1))
