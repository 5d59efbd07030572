import io
import json
import socket
from dataclasses import replace

import pytest

from agentspec.bench.pair.choice import pair_in
from agentspec.bench.pair.projection import project
from agentspec.bench.pair.run import _projections
from agentspec.bench.pair.timing import ModelSpeed, TimedCall
from agentspec.cli import main
from agentspec.config import Config
from agentspec.core.events import Usage
from agentspec.engine import plan
from tests.support.models import SMALL_MODEL
from tests.support.providers import Say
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
        return status, (printed.out + printed.err if "--measure" in arguments else printed.out).splitlines()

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


@pytest.mark.slow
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


def pair(url, strong='kind = "anthropic"', review='presets = ["claude-code"]\ndraft_history = 500'):
    return (
        f'[models.weak]\nkind = "openai"\nmodel = "small"\nbase_url = "{url}"\nprice = {{ input = 1, output = 1 }}\n'
        f'[models.strong]\n{strong}\nbase_url = "{url}"\n'
        f'[models.steps]\nkind = "review"\nweak = "weak"\nstrong = "strong"\ndraft_effort = "low"\n{review}\n'
    )


@pytest.fixture
def one_session(monkeypatch):
    monkeypatch.setattr("agentspec.bench.pair.typical_sessions._SESSIONS", 1)


@pytest.fixture
def timed(one_session):
    """Models whose replies are long when that is asked for."""

    def script(call):
        if call.command == "GET":
            return call.answer({"data": [{"id": "small"}]})
        tokens = 400 if "300 words" in json.dumps(call.body) else 2
        reply = json.dumps(Say("Words.").whole("messages" if "/messages" in call.path else "chat"))
        return call.answer(reply.replace('_tokens": 7', f'_tokens": {tokens}').encode())

    with Upstream() as server:
        server.script = script
        yield server


def posted(server):
    return [call.body for call in server.calls if call.command == "POST"]


def test_measure_says_what_it_will_spend_and_sends_nothing_unless_told_to(doctor, timed, monkeypatch):
    monkeypatch.setattr("sys.stdin", io.StringIO(""))
    status, lines = doctor(pair(timed.url), "--measure")
    text = "\n".join(lines)
    assert (status, posted(timed)) == (1, [])
    assert "90,000 tokens to claude-opus-5-5" in text
    assert "should cost about $0." in text
    assert "not among the models" not in text


def test_measure_times_both_models_at_the_size_that_each_would_get(doctor, timed):
    arguments = ["--measure", "--yes", "--prompt-tokens", "2000", "--strong-model", "claude-sonnet-5-5"]
    status, lines = doctor(pair(timed.url), *arguments)
    sent = {(body["model"], len(json.dumps(body)) // 2000, body.get("reasoning_effort")) for body in posted(timed)}
    assert (status, sent) == (0, {("small", 1, "low"), ("claude-sonnet-5-5", 4, None)})
    cases = {line.split(":")[0] for line in lines if "this pair can give" in line}
    assert {"Step review", "Claude Code's auto mode"} <= cases


@pytest.mark.parametrize(
    ("strong", "arguments", "message"),
    [
        ('kind = "openai"', [], "with --strong-model"),
        ('kind = "openai"\nmodel = "big"', ["--strong-model", "other"], "always uses big"),
        ('kind = "anthropic"\napi_key_from_caller = true', [], "uses each caller's sign-in"),
        ('kind = "anthropic"', ["--prompt-tokens", "9999999999"], "at most"),
    ],
)
def test_measure_names_what_it_lacks(doctor, timed, monkeypatch, strong, arguments, message):
    monkeypatch.setenv("ANTHROPIC_API_KEY", KEY)
    status, lines = doctor(pair(timed.url, strong), "--measure", "--yes", *arguments)
    assert (status, message in lines[-1], posted(timed)) == (1, True, [])


def test_measure_names_the_model_that_refuses(doctor, timed):
    usual = timed.script
    timed.script = lambda call: usual(call) if call.command == "GET" else call.answer({"error": "Too many."}, 429)
    status, lines = doctor(pair(timed.url), "--measure", "--yes")
    assert (status, len(posted(timed))) == (1, 1)
    assert "small in [models.weak] could not be timed" in lines[-1]
    assert "Too many." in lines[-1]


def test_a_speed_is_a_start_and_a_rate():
    speed = ModelSpeed.of([TimedCall(2 + tokens / 50, Usage(9, tokens)) for tokens in (3, 400, 5, 380)])
    assert (speed.start_seconds, speed.seconds_per_token) == pytest.approx((2, 1 / 50))


def test_only_a_faster_drafter_is_said_to_gain(one_session):
    model = {"kind": "openai", "model": "of-unknown-price"}
    config = Config(models={"w": model, "s": model, "r": {"kind": "review", "weak": "w", "strong": "s"}})
    chosen = pair_in(config, None, None)
    strong = ModelSpeed(2.7, 1 / 73, is_cached=True)
    fast = project(chosen, ModelSpeed(0.3, 1 / 1000, is_cached=True), strong, calls_are_checked=False)
    slow_to_start = project(chosen, ModelSpeed(9, 1 / 1000, is_cached=True), strong, calls_are_checked=False)
    assert 1.2 < fast[0].speedup < fast[1].speedup < fast[2].speedup
    assert max(one.speedup for one in slow_to_start) < 1.05
    assert {one.cost for one in fast} == {None}


def test_a_drafter_that_the_bound_on_cost_holds_back_is_shown_without_it(one_session):
    models = {
        "w": {"kind": "openai", "model": "w", "price": {"input": 2, "output": 2}},
        "s": {"kind": "openai", "model": "s", "price": {"input": 4, "output": 20, "cache_read": 0.2}},
        "r": {"kind": "review", "weak": "w", "strong": "s"},
    }
    speeds = ModelSpeed(0.3, 1 / 1000, is_cached=False), ModelSpeed(2.7, 1 / 73, is_cached=True)
    cases = dict(_projections(pair_in(Config(models=models), 30_000, None), *speeds))
    bounded, unbounded = cases["Step review"][-1], cases["Step review with max_extra_cost = inf"][-1]
    assert unbounded.speedup > 1.5 * bounded.speedup
    assert unbounded.cost > 1.5 * bounded.cost


def test_an_entry_that_turns_the_check_of_calls_off_is_pointed_out(doctor, timed):
    config = pair(timed.url, 'kind = "anthropic"\ndrop = ["safeguards"]')
    assert any(line.startswith("note  models.strong: it has") for line in doctor(config)[1])
