import signal
import socket
import subprocess
import sys
from pathlib import Path

import openai
import pytest

from tests.support.models import SMALL_MODEL
from tests.support.proxy import COMMAND, serving

REMOTE = '[models.big]\nkind = "openai"\nbase_url = "http://127.0.0.1:1"\n'
# Runs in the proxy's process. A file makes the next pass, or the scheduler itself, raise once.
FAULTY_STEP = """
import os
from agentspec.engine.runners.tuned import TunedCpuRunner
from agentspec.engine.scheduler import Scheduler

def sabotage(owner, name):
    usual = getattr(owner, name)
    def faulty(*arguments):
        if os.path.exists(f"fail-{name}"):
            os.remove(f"fail-{name}")
            1 / 0
        return usual(*arguments)
    setattr(owner, name, faulty)

sabotage(TunedCpuRunner, "forward")
sabotage(Scheduler, "schedule")
"""


def refusal(folder, *arguments):
    result = subprocess.run([*COMMAND, *arguments], cwd=folder, capture_output=True, text=True, timeout=120)
    assert result.returncode == 1
    (line,) = result.stderr.splitlines()
    return line


def test_a_port_in_use_is_reported_before_any_model_loads(tmp_path):
    with socket.create_server(("127.0.0.1", 0)) as taken:
        port = str(taken.getsockname()[1])
        assert f"Port {port} is in use" in refusal(tmp_path, "./absent", "--port", port)


@pytest.mark.parametrize(
    ("arguments", "config", "message"),
    [
        ([], None, "Name a model"),
        (["./absent", "--config", "agentspec.toml"], "", "./absent is not a folder"),
        (["--config", "absent.toml"], None, "Cannot read the config file absent.toml"),
        ([], "", "agentspec.toml names no models"),
        ([], REMOTE + 'api_key_env = "NO_SUCH_KEY"', "NO_SUCH_KEY, which is not set"),
    ],
)
def test_a_bad_start_gets_one_line(tmp_path, arguments, config, message):
    if config is not None:
        (tmp_path / "agentspec.toml").write_text(f'state_dir = "state"\n{config}')
    assert message in refusal(tmp_path, *arguments, "--port", "0")


def test_a_model_on_the_command_line_answers_every_name_outlives_a_failed_step_and_stops_on_a_signal(tmp_path):
    (tmp_path / "sitecustomize.py").write_text(FAULTY_STEP)
    with serving(tmp_path, "", SMALL_MODEL, env={"PYTHONPATH": str(tmp_path)}) as proxy:
        client = proxy.openai()
        question = [{"role": "user", "content": "What is the capital of France?"}]
        reply = client.chat.completions.create(model="gpt-4o", messages=question, temperature=0, max_tokens=12)
        assert "Paris" in reply.choices[0].message.content
        assert [model.id for model in client.models.list()] == [SMALL_MODEL]
        for place in ("forward", "schedule"):
            stream = client.chat.completions.create(model="m", messages=question, logit_bias={"2": -100}, stream=True)
            (tmp_path / f"fail-{place}").touch()
            with pytest.raises(openai.APIError, match="engine failed: division by zero"):
                list(stream)
            again = client.chat.completions.create(model="gpt-4o", messages=question, temperature=0, max_tokens=12)
            assert again.choices == reply.choices
        tracebacks = proxy.log.read_text().count("Traceback")
        endless = client.chat.completions.create(model="m", messages=question, logit_bias={"2": -100}, stream=True)
        proxy.process.send_signal(signal.SIGINT)
        with pytest.raises(openai.APIError, match="shutting down"):
            list(endless)
        proxy.process.wait(30)
    assert proxy.log.read_text().count("Traceback") == tracebacks


def test_a_remote_only_proxy_never_imports_torch(tmp_path):
    with serving(tmp_path, REMOTE, env={"PYTHONPROFILEIMPORTTIME": "1"}) as proxy:
        imported = {line.split()[-1] for line in proxy.log.read_text().splitlines()}
    assert "starlette" in imported
    assert not imported & {"torch", "transformers", "numpy"}


@pytest.mark.slow
def test_the_demo_runs_on_a_folder_of_ones_own(tmp_path):
    (tmp_path / "notes.txt").write_text("The spare key is under the blue pot.")
    demo = [
        sys.executable,
        Path(__file__).parents[1] / "examples/demo.py",
        "--model",
        SMALL_MODEL,
        "--folder",
        tmp_path,
    ]
    output = subprocess.run(demo, capture_output=True, text=True, timeout=600, check=True).stdout
    assert "What does the file notes.txt say?" in output
    assert "The two runs wrote the same text." in output
