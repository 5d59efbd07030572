"""The demo's agent, and the check of its answer."""

import importlib
from pathlib import Path

import pytest

from tests.policies.conftest import calling
from tests.support.providers import Say
from tests.support.upstream import Upstream


@pytest.fixture
def demo(monkeypatch):
    monkeypatch.syspath_prepend(Path(__file__).parents[1] / "examples")
    return importlib.import_module("demo")


def test_the_agents_tools_lead_to_the_right_answer(demo, capsys):
    def script(call):
        last = call.body["messages"][-1]["content"]
        if last == demo.QUESTION:
            calling(("search_files", {"word": "restore"}))(call)
        elif last == '{"files": ["backups.md"]}':
            calling(("read_file", {"name": "backups.md"}))(call)
        else:
            Say(last)(call)

    with Upstream() as server, demo.OpenAI(base_url=f"{server.url}/v1", api_key="unused") as client:
        server.script = script
        turns = list(demo.run(client, "agent", demo.Folder(demo.HANDBOOK), demo.QUESTION))
    assert [call.body["tool_choice"] for call in server.calls] == ["required", "auto", "auto"]
    demo.check_answer(turns[-1].text)
    assert "The answer is right" in capsys.readouterr().out


@pytest.mark.parametrize("steps", [[1, 2, 3, 4], [1, 3, 2, 4, 5], []], ids=["one short", "out of order", "none"])
def test_a_wrong_answer_fails_the_demo(demo, steps):
    lines = demo.ANSWER_FILE.read_text().splitlines()
    answer = "\n".join(line for step in steps for line in lines if line.startswith(f"{step}."))
    with pytest.raises(SystemExit, match="The answer is wrong"):
        demo.check_answer(answer)
