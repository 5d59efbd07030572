"""`serve --record` and `agentspec bench`."""

import io
import json
from xml.etree import ElementTree

import pytest

from agentspec.bench.episodes import read_episodes
from agentspec.cli import main
from agentspec.core.errors import SetupError
from agentspec.server.recorder import EpisodeRecorder
from tests.policies.conftest import PRICES, calling, failing
from tests.support.agents import AGENTS
from tests.support.providers import PROTOCOLS, Say
from tests.support.proxy import serving
from tests.telemetry.test_figures import STRONG, WEAK

USER, REPLY = {"role": "user", "content": "Hi"}, {"role": "assistant", "content": "Hello."}


def config_of(models):
    def entry(role):
        price = ", ".join(f"{name} = {rate}" for name, rate in PRICES[role].items())
        named = f'[models.{role}]\nkind = "openai"\nmodel = "{role}"'
        return f'{named}\nbase_url = "{models.server.url}"\nretries = 0\nprice = {{{price}}}\n'

    review = 'kind = "review"\nweak = "weak"\nstrong = "strong"\nread_only = ["cat"]\nmode = "shadow"\nsample = 0'
    return f'default = "agent"\n{entry("weak")}{entry("strong")}[models.agent]\n{review}'


def read_then_answer(call):
    done = any(message["role"] == "tool" for message in call.body["messages"])
    (Say("Done.") if done else calling(("cat", {"p": "a"})))(call)


@pytest.fixture
def bench(tmp_path, models, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr("agentspec.cli._set_up_logging", lambda: None)
    (tmp_path / "agentspec.toml").write_text(f'state_dir = "state"\n{config_of(models)}')
    (tmp_path / "talk.jsonl").write_text(json.dumps({"messages": [USER, REPLY] * 8}))

    def run(*arguments, typed=""):
        monkeypatch.setattr("sys.stdin", io.StringIO(typed))
        status, printed = main(["bench", *arguments]), capsys.readouterr()
        return status, " ".join((printed.out + printed.err).split())

    return run


def test_what_any_client_did_is_recorded_and_replayed(tmp_path, models, bench):
    models.weak = models.strong = read_then_answer
    with serving(tmp_path, config_of(models), "--record", "own.jsonl") as proxy:
        for protocol in PROTOCOLS:
            agent = AGENTS[protocol](proxy, protocol != "chat", key=protocol)
            agent.ask("agent")
            agent.answer()
            agent.ask("agent")
        proxy.process.terminate()
        proxy.process.wait(30)
    assert (tmp_path / "own.jsonl").stat().st_mode & 0o777 == 0o600
    episodes = read_episodes(tmp_path / "own.jsonl")
    assert [[step.action for step in one.steps] for one in episodes] == [[("cat {'p': 'a'}",), ("Done.",)]] * 3
    models.take()

    status, said = bench("own.jsonl", "--output", "result", typed="y\n")
    assert (status, sorted(models.take())) == (0, ["judge"] * 3 + ["strong"] * 6 + ["weak"] * 6)
    totals = json.loads((tmp_path / "result.json").read_text())["totals"]
    assert (totals["agentspec"]["cost"], totals["baseline"]["cost"]) == pytest.approx(
        (6 * WEAK + 3 * STRONG, 6 * STRONG)
    )
    assert (totals["agentspec"]["paths"], totals["agentspec"]["as_recorded"]) == ({"read": 3, "accepted": 3}, 6)
    assert "cost -28.6%" in said
    assert len(ElementTree.parse(tmp_path / "result.svg").findall(".//{*}polyline")) == 4


def test_a_turn_is_replayed_with_its_output_format_and_a_torn_last_line_is_left_out(bench, models, tmp_path):
    models.strong = Say(ending="limit")
    line = json.dumps(TURNS[0] | {"response_format": {"type": "json_object"}})
    (tmp_path / "talk.jsonl").write_text(f"{line}\n{line[:60]}")
    bench("talk.jsonl", "--yes", "--output", "result")
    tried = json.loads((tmp_path / "result.json").read_text())["totals"]["agentspec"]
    assert (tried["paths"], tried["cut_off"], tried["as_recorded"]) == ({"strong": 1}, 1, 0)


@pytest.mark.parametrize("typed", ["", "\n", "no\n"])
def test_nothing_is_paid_for_without_a_yes(bench, models, typed):
    status, said = bench("talk.jsonl", typed=typed)
    assert (status, models.asked) == (1, [])
    assert "The likely spend is about $" in said


def test_a_run_that_breaks_down_keeps_what_it_has(bench, models, tmp_path):
    models.strong = lambda call: (Say("Hello.") if len(call.body["messages"]) < 5 else failing(401, "Revoked."))(call)
    status, said = bench("talk.jsonl", "--yes", "--output", "part.json")
    result = json.loads((tmp_path / "part.json").read_text())
    assert (status, result["whole"], result["totals"]["baseline"]["turns"], len(result["turns"])) == (1, False, 2, 7)
    assert "5 failures in a row. The last: 'Revoked.'" in said


def test_the_output_never_replaces_the_episodes(bench, tmp_path):
    (tmp_path / "talk.jsonl").rename(tmp_path / "talk.json")
    assert "would write over talk.json" in bench("talk.json", "--yes", "--output", "talk")[1]


TURNS = [
    {"id": "a", "follows": None, "messages": [USER, REPLY, USER, REPLY]},
    {"id": "b", "follows": "a", "messages": [REPLY, USER, REPLY]},
    {"id": "twin", "follows": "a", "messages": [REPLY, USER | {"content": "Bye"}, REPLY]},
    {"id": "c", "follows": "b", "messages": [REPLY, USER, REPLY]},
]
LINES = "\n".join(map(json.dumps, TURNS))


@pytest.mark.parametrize(
    "saved",
    [
        LINES.encode(),
        b"\xef\xbb\xbf" + LINES.replace("\n", "\r\n\r\n").encode(),
        LINES.encode("utf-16"),
        json.dumps(TURNS, indent=2).encode(),
    ],
    ids=["clean", "BOM, CRLF and blank lines", "UTF-16", "one array"],
)
def test_turns_are_joined_however_the_file_was_saved(tmp_path, saved):
    (tmp_path / "own").write_bytes(saved)
    main_line, twin = read_episodes(tmp_path / "own")
    assert (main_line.messages, len(main_line.steps)) == ([USER, REPLY] * 4, 3)
    assert (twin.opening, len(twin.steps)) == ([USER, REPLY, USER, REPLY, USER | {"content": "Bye"}], 1)


@pytest.mark.parametrize(
    ("line", "words"),
    [("{", "line 5: this is not JSON"), (json.dumps(TURNS[1] | {"follows": "z"}), "line 5: follows is 'z'")],
)
def test_a_bad_line_is_named(tmp_path, line, words):
    (tmp_path / "own").write_text(f"{LINES}\n{line}")
    with pytest.raises(SetupError, match=words):
        read_episodes(tmp_path / "own")


def test_another_kind_of_file_is_not_recorded_into(tmp_path):
    (tmp_path / "notes").write_text("Dear diary")
    with pytest.raises(SetupError, match="Record to another file"):
        EpisodeRecorder(tmp_path / "notes")
