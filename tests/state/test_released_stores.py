"""Stores that commit 5c76b81 wrote, as record_release.py dumped them. Today's code must find all that is in them."""

import json
import sqlite3
import subprocess
import time
from contextlib import closing
from pathlib import Path
from types import SimpleNamespace

import pytest
import redis

from agentspec.assembly import open_store
from agentspec.config import load_config
from tests.policies.conftest import calling, models, post  # noqa: F401
from tests.support.proxy import COMMAND, serving

TOOLS = [{"type": "function", "function": {"name": name}} for name in ("cat", "rm")]
DAYS = 3650


def restore_sqlite(dump, folder):
    (folder / "state").mkdir()
    with closing(sqlite3.connect(folder / "state/state.sqlite")) as database:
        database.executescript("\n".join(dump))
        return dict(database.execute("SELECT name, value FROM contents"))


def restore_redis(dump, url):
    with redis.Redis.from_url(url) as client:
        writers = {
            "hash": lambda key, value: client.hset(key, mapping=value),
            "zset": client.zadd,
            "string": client.set,
        }
        for key, (kind, value) in dump.items():
            writers[kind](key, value)
    return {name: value.encode() for name, value in dump["agentspec:{v1}:values"][1].items()}


@pytest.fixture(params=["sqlite", "redis"])
def released(request, tmp_path, models):  # noqa: F811
    recorded = json.loads(Path(__file__).with_name("5c76b81").joinpath(f"{request.param}.json").read_text())
    config = f"state_days = {DAYS}\n"
    if request.param == "redis":
        url = request.getfixturevalue("redis_server").url
        config += f'redis_url = "{url}"\n'
        entries = restore_redis(recorded["dump"], url)
    else:
        entries = restore_sqlite(recorded["dump"], tmp_path)
    config += recorded["config"].replace("URL", models.server.url)
    (tmp_path / "agentspec.toml").write_text(f'state_dir = "state"\n{config}')
    return SimpleNamespace(**recorded | {"config": config, "entries": entries})


async def test_every_entry_is_there(released, tmp_path):
    assert {name.partition(":")[0] for name in released.entries} >= {"response", "author", "estimates", "ledger"}
    store = open_store(load_config(tmp_path / "agentspec.toml"))
    for _ in range(2):  # the first read may move them
        assert await store._read(list(released.entries)) == list(released.entries.values())
    await store.aclose()


def test_the_entries_mean_what_they_did(released, tmp_path, models):  # noqa: F811
    if time.time() > released.at:  # the ledger is kept by day, and read back from today
        report = subprocess.check_output([COMMAND[0], "report", "--json", "--days", str(DAYS)], cwd=tmp_path)
        assert json.loads(report) == released.report
    with serving(tmp_path, released.config) as proxy:
        proxy.openai().responses.create(model="strong", input="And?", previous_response_id=released.response)
        assert models.body("strong")["messages"][0]["content"] == "Remember 41."
        assert post(proxy, tools=TOOLS).headers["x-agentspec-reason"] == "drafting loses here"
    # Without the record of its last step's review, this conversation's window would be full.
    with serving(tmp_path, released.config + "governor = false") as proxy:
        models.weak = calling(("cat", {}))
        assert post(proxy, messages=released.history, tools=TOOLS).headers["x-agentspec-path"] == "read"
