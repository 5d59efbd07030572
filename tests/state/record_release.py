"""Records what a release stores, for test_released_stores.py. Run it with that release's checkout installed:

cd CHECKOUT && PYTHONPATH=. python PATH/record_release.py FOLDER
"""

import json
import sqlite3
import subprocess
import sys
import tempfile
import time
from contextlib import closing
from pathlib import Path

import redis

from tests.policies.conftest import Models, calling, post, reject
from tests.support.proxy import COMMAND, serving
from tests.support.redis_server import RedisServer
from tests.support.upstream import Upstream

CONFIG = """
[models]
weak = { kind = "openai", model = "weak", base_url = "URL", price = { input = 1, output = 5 } }
strong = { kind = "openai", model = "strong", base_url = "URL", price = { input = 10, output = 50 } }
[models.agent]
kind = "review"
weak = "weak"
strong = "strong"
read_only = ["cat"]
max_steps = 2
sample = 0
optimize = "cost"
"""
TOOLS = [{"type": "function", "function": {"name": name}} for name in ("cat", "rm")]


def use(folder, top):
    """Store a response, a conversation whose last step was reviewed, and a kind of turn on which drafting loses."""
    with Upstream() as server, serving(folder, top + CONFIG.replace("URL", server.url)) as proxy:
        models = Models(server)
        response = proxy.openai().responses.create(model="strong", input="Remember 41.").id
        history = [{"role": "user", "content": "Go."}]
        models.weak = calling(("cat", {}))
        for _ in range(3):
            reply = post(proxy, messages=history, tools=TOOLS).json()["choices"][0]["message"]
            history += [reply, {"role": "tool", "tool_call_id": reply["tool_calls"][0]["id"], "content": "text"}]
        models.judge = reject("No.")
        models.weak = calling(("rm", {}))
        for _ in range(20):
            post(proxy, tools=TOOLS)
        proxy.process.terminate()
        proxy.process.wait()
    report = subprocess.check_output([COMMAND[0], "report", "--json"], cwd=folder)
    return {"at": time.time(), "config": CONFIG, "response": response, "history": history, "report": json.loads(report)}


def main(output):
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        in_sqlite = use(folder, "")
        with closing(sqlite3.connect(folder / "state/state.sqlite")) as database:
            (version,) = database.execute("PRAGMA user_version").fetchone()
            in_sqlite["dump"] = [*database.iterdump(), f"PRAGMA user_version = {version};"]
        server = RedisServer(folder)
        server.start()
        in_redis = use(folder, f'redis_url = "{server.url}"')
        with redis.Redis.from_url(server.url, decode_responses=True) as client:
            readers = {"hash": client.hgetall, "string": client.get}
            readers["zset"] = lambda key: dict(client.zrange(key, 0, -1, withscores=True))
            in_redis["dump"] = {key: [client.type(key), readers[client.type(key)](key)] for key in client.scan_iter()}
        server.stop()
    for store, recorded in (("sqlite", in_sqlite), ("redis", in_redis)):
        (output / f"{store}.json").write_text(json.dumps(recorded, indent=1) + "\n")


if __name__ == "__main__":
    main(Path(sys.argv[1]))
