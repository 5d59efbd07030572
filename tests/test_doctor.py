import socket
from dataclasses import replace

import pytest

from agentspec.cli import main
from agentspec.engine import plan
from tests.support.models import SMALL_MODEL
from tests.support.upstream import Upstream

KEY = "sk-a-secret-of-some-length"


@pytest.fixture
def doctor(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("GOOD", KEY)
    monkeypatch.setenv("BAD", f"{KEY}-revoked")
    monkeypatch.setattr("agentspec.cli._set_up_logging", lambda: None)

    def run(config, *arguments):
        (tmp_path / "agentspec.toml").write_text(f'state_dir = "state"\n{config}')
        status, printed = main(["doctor", *arguments]), capsys.readouterr()
        assert KEY not in printed.out + printed.err
        return status, printed.out.splitlines()

    return run


@pytest.fixture
def provider():
    def script(call):
        key = call.headers.get("x-api-key") or call.headers.get("authorization", "").removeprefix("Bearer ")
        if call.path != "/v1/models":
            call.answer(b"Not found", 404)
        elif key == KEY:
            call.answer({"data": [{"id": "large-2"}]})
        else:
            call.answer({"error": {"message": f"Wrong key\x1b[2J: {key}"}}, 401)

    with Upstream() as server:
        server.script = script
        yield server


def entry(name, url, key="GOOD", kind="openai", model="large-2"):
    return f'[models.{name}]\nkind = "{kind}"\nmodel = "{model}"\nbase_url = "{url}"\napi_key_env = "{key}"\n'


def test_a_sound_config_passes_and_no_model_is_asked(doctor, provider, redis_server):
    entries = entry("a", provider.url) + entry("b", provider.url, kind="anthropic")
    status, lines = doctor(f'redis_url = "{redis_server.url}"\n{entries}')
    assert (status, [line.split(":")[0] for line in lines]) == (
        0,
        ["ok    state_dir", "ok    store", "ok    models.a", "ok    models.b"],
    )
    assert "Redis" in lines[1]
    assert [call.command for call in provider.calls] == ["GET", "GET"]


def test_every_fault_is_named_in_one_run(doctor, provider):
    with socket.socket() as unused:
        unused.bind(("127.0.0.1", 0))
        closed = f"127.0.0.1:{unused.getsockname()[1]}"
        entries = [
            entry("unset", provider.url, "NO_SUCH_VARIABLE"),
            entry("revoked", provider.url, "BAD"),
            entry("down", f"http://{closed}"),
            entry("misspelt", provider.url, model="lrage-2"),
            entry("elsewhere", f"{provider.url}/other"),
            '[models.local]\nkind = "local"\nmodel = "./absent"\n',
            '[mcp.files]\ncommand = "no-such-program"\n',
        ]
        status, lines = doctor(f'redis_url = "redis://:{KEY}@{closed}"\n' + "".join(entries))
    found = {line[6:].split(":")[0]: line for line in lines}
    for subject, state, words in [
        ("store", "FAIL", "Redis failed"),
        ("models.local", "FAIL", "absent is not a folder"),
        ("mcp.files", "FAIL", "no-such-program"),
        ("models.unset", "FAIL", "NO_SUCH_VARIABLE, which is not set"),
        ("models.revoked", "FAIL", "refuses a request with the key in BAD: Wrong key [2J: [key]"),
        ("models.down", "FAIL", "Cannot connect"),
        ("models.misspelt", "note", "Did you mean 'large-2'?"),
        ("models.elsewhere", "note", "unchecked"),
    ]:
        assert found[subject].startswith(state)
        assert words in found[subject]
    assert status == 1


def test_a_local_model_shows_its_device_and_paths(doctor, monkeypatch):
    config = f'[models.m]\nkind = "local"\nmodel = "{SMALL_MODEL}"\ndevice = "cpu"\nfast_paths = ["sampling"]\n'
    status, lines = doctor(config)
    assert status == 0
    assert any('in int8 on cpu (device = "cpu")' in line for line in lines)
    assert any("on the tuned runner" in line for line in lines)
    assert any("kernels, the widest" in line for line in lines)
    general = "\n".join(doctor(config + 'precision = "bfloat16"\n')[1])
    assert "on the general runner" in general
    assert "there are no kernels for bfloat16 on cpu" in general

    placed = plan._placed
    monkeypatch.setattr(plan, "_placed", lambda *given: replace(placed(*given), runner="gpu", precision="float32"))
    lines = doctor(config)[1]
    assert "ok    models.m: with sampling on the device: it matches the torch reference" in lines
    assert "note  models.m: without CUDA graphs: fast_paths leaves it out" in lines
