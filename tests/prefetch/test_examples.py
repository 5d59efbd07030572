"""Each example, as a process, must answer both questions and use a guess for the second."""

import json
import os
import re
import subprocess
import sys
from contextlib import ExitStack
from pathlib import Path

import pytest

from tests.policies.conftest import calling
from tests.support.providers import Say
from tests.support.proxy import COMMAND, eventually, serving

EXAMPLES = Path(__file__).parents[2] / "examples/prefetch"
SLOW_TO_START = ("with_langchain", "with_agents_sdk", "with_pydantic_ai", "with_mcp")


@pytest.mark.parametrize(
    "name", ["own_loop", "with_langgraph", *(pytest.param(name, marks=pytest.mark.slow) for name in SLOW_TO_START)]
)
def test_example(tmp_path, model, name):
    def script(call):
        said = json.dumps(call.body.get("messages") or call.body["input"])
        if result := re.search(r"Order A-\d has shipped", said):
            return Say(result[0])(call)
        if (order := re.search(r"A-\d", said)[0]) == "A-2":
            eventually(lambda: "looking up A-2" in output.read_text(), 20)
        return calling(("get_order", {"id": order}))(call)

    model.server.script, url, output = script, model.url, tmp_path / "proxy.log"
    env = {"HOME": str(tmp_path), "PATH": f"{Path(sys.executable).parent}:{os.environ['PATH']}"}
    with ExitStack() as running:
        if name == "with_mcp":
            config = f'{(EXAMPLES / "mcp.toml").read_text()}cwd = "{EXAMPLES}"\n'
            config = config.replace('api_key_env = "OPENAI_API_KEY"', f'base_url = "{model.url}"')
            url = running.enter_context(serving(tmp_path, config, env=env)).url
        errors = running.enter_context(output.open("a"))
        command, env = [sys.executable, EXAMPLES / f"{name}.py"], env | {"OPENAI_BASE_URL": f"{url}/v1"}
        done = subprocess.run(command, env=env, stdout=subprocess.PIPE, stderr=errors, text=True, timeout=120)
        assert re.findall(r"Order (.*) has shipped", done.stdout) == ["A-1", "A-2"], output.read_text()
        report = eventually(
            lambda: json.loads(subprocess.check_output([COMMAND[0], "report", "--json"], env=env, cwd=tmp_path))
        )
        # Before the proxy is killed, which breaks its MCP server's pipe.
        assert "Traceback" not in output.read_text()
    assert (done.returncode, report[0]["all"]["agreement"]["value"]) == (0, 1)
    assert name == "with_mcp" or " of 2 calls were faster" in output.read_text()
