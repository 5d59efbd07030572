"""The real `agentspec serve`, as a process on a real socket."""

import os
import re
import socket
import subprocess
import sys
import threading
import time
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path

import anthropic
import openai
import uvicorn

from agentspec.server.app import create_app

COMMAND = [str(Path(sys.executable).with_name("agentspec")), "serve"]


@dataclass
class Proxy:
    url: str
    log: Path | None = None
    process: subprocess.Popen | None = None

    def anthropic(self, key="client-key"):
        return anthropic.Anthropic(base_url=self.url, api_key=key, max_retries=0, timeout=120)

    def openai(self, key="client-key"):
        return openai.OpenAI(base_url=f"{self.url}/v1", api_key=key, max_retries=0, timeout=120)


def eventually(condition, seconds=30):
    deadline = time.monotonic() + seconds
    while not (result := condition()):
        assert time.monotonic() < deadline, "it never happened"
        time.sleep(0.02)
    return result


@contextmanager
def serving(folder, config, *arguments, env=None):
    (folder / "agentspec.toml").write_text(f'state_dir = "state"\n{config}')
    log = folder / "proxy.log"
    with log.open("w") as output:
        process = subprocess.Popen(
            [*COMMAND, *arguments, "--config", "agentspec.toml", "--port", "0"],
            cwd=folder,
            stdout=output,
            stderr=output,
            env=os.environ | (env or {}),
        )

    def announced():
        assert process.poll() is None, log.read_text()
        return re.findall(r"base_url = (http://[^/]+)/v1", log.read_text())

    try:
        yield Proxy(eventually(announced, 600)[0], log, process)
    finally:
        process.kill()
        process.wait()


@contextmanager
def serving_here(catalog, store, timings=None, tools=None):
    """The same app on a thread of this process, for tests that reach inside or cannot wait 15 seconds."""
    app = create_app(catalog, store, timings=timings, tools=tools)
    server = uvicorn.Server(uvicorn.Config(app, log_config=None, ws="none"))
    with socket.create_server(("127.0.0.1", 0)) as listener:
        thread = threading.Thread(target=server.run, args=[[listener]], daemon=True)
        thread.start()
        try:
            yield Proxy(f"http://127.0.0.1:{listener.getsockname()[1]}")
        finally:
            server.should_exit = True
            thread.join()
