import json
import os
import re
import shutil
import socket
import subprocess

import pytest

from agentspec.bench.calls import ToolCallBenchCase
from agentspec.core.events import Finish, Usage
from agentspec.core.messages import ToolCall
from agentspec.core.reply import fold, whole_part
from agentspec.engine.hub import find_checkpoint
from tests.support.models import SHAPE, SMALL_MODEL, save_tiny_model
from tests.support.providers import PROTOCOLS
from tests.support.proxy import COMMAND, serving

TOOLS = [{"type": "function", "function": {"name": name}} for name in ("look", "book")]


def bench(*arguments):
    env = os.environ | {"COLUMNS": "200"}
    return subprocess.run([COMMAND[0], "bench", *arguments], capture_output=True, text=True, timeout=600, env=env)


def rows(result):
    assert result.returncode == 0, result.stderr
    return [re.split(r"\s*│\s*", line)[1:-1] for line in result.stdout.splitlines() if line.startswith("│")]


def saved(folder, *lines):
    (folder / "input.jsonl").write_text("\n".join(map(json.dumps, lines)))
    return folder / "input.jsonl"


def test_the_overhead_benchmark_measures_every_case():
    result = bench("overhead", "--rounds", "1")
    cases = [[size, client] for size in ("2 KB", "200 KB", "500-chunk stream") for client in PROTOCOLS]
    assert sorted(row[:2] for row in rows(result)) == sorted(cases)
    assert all(float(direct) > 0 and float(direct) + float(added) > 0 for *_, direct, added in rows(result))
    assert 20 < int(re.search(r"(\d+) MB resident", result.stdout)[1]) < 2000


def test_a_peer_that_is_not_there_is_named():
    assert "./absent is not a program" in bench("overhead", "--litellm", "./absent").stderr


def test_a_replay_uses_every_right_draft_and_no_wrong_write(tmp_path):
    messages = [{"role": "user", "content": "Book it."}]
    for name in ("look", "book"):
        calls = [{"id": name, "type": "function", "function": {"name": name, "arguments": "{}"}}]
        messages += [
            {"role": "assistant", "tool_calls": calls},
            {"role": "tool", "tool_call_id": name, "content": "ok"},
        ]
    episodes = saved(tmp_path, *[{"tools": TOOLS, "read_only": ["look"], "messages": messages}] * 2)
    never, always = rows(bench("review", episodes, "--agreement", "0", "1", "--verdict-tokens", "1"))
    assert (int(never[-2]) > 0, never[-1], always[-3:]) == (True, "0", ["100%", "0", "0"])


def test_a_replay_through_the_decorator_finds_a_pattern(tmp_path):
    def episode(order):
        messages = [{"role": "user", "content": f"Book {order}."}]
        for number, name in enumerate(("look", "book", "look")):
            function = {"name": name, "arguments": json.dumps({"id": order})}
            messages += [
                {"role": "assistant", "tool_calls": [{"id": str(number), "type": "function", "function": function}]},
                {"role": "tool", "tool_call_id": str(number), "content": "booked" if number else "free"},
            ]
        return {"tools": TOOLS, "read_only": ["look"], "messages": messages}

    episodes = saved(tmp_path, *map(episode, ("A-1", "A-2", "A-3", "A-4")))
    hits, _, _, differing, early_writes = (row[1] for row in rows(bench("prefetch", episodes, "--at-once", "1")))
    assert (hits, differing, early_writes) == ("6 (75.0%)", "0", "0")


def test_a_replay_with_run_ahead_counts_the_call_that_is_dropped(tmp_path):
    def episode(order, *tools):
        messages = [{"role": "user", "content": f"Book {order}."}]
        for name in tools:
            function = {"name": name, "arguments": json.dumps({"id": order})}
            messages += [
                {"role": "assistant", "tool_calls": [{"id": name, "type": "function", "function": function}]},
                {"role": "tool", "tool_call_id": name, "content": "free"},
            ]
        messages.append({"role": "assistant", "content": "Done."})
        return {"tools": TOOLS, "read_only": ["look"], "messages": messages}

    episodes = saved(tmp_path, episode("A-1", "look"), episode("A-2", "look"), episode("A-3"))
    result = bench("prefetch", episodes, "--at-once", "1", "--run-ahead", "1", "--turn-ms", "250", "--tool-ms", "1")
    _, calls, _, differing, early_writes = (row[1] for row in rows(result))
    assert (calls, differing, early_writes) == ("1.20x (6, against 5)", "0", "0")


@pytest.mark.slow
def test_the_fork_benchmark_runs_both_sides(tmp_path):
    cases = saved(tmp_path, {"tools": TOOLS, "messages": [{"role": "user", "content": "Say hello."}]})
    result = bench("fork", cases, "--model", SMALL_MODEL, "--tool-ms", "1", "--no-reasoning")
    assert (rows(result)[-1][0], "Its replies differed in 0." in result.stdout) == ("all", True)


@pytest.fixture
def engine_bench(tmp_path):
    """Run `bench engine` on a tiny model, and give its rows by their first words. No time is asserted."""
    model = tmp_path / "model"
    save_tiny_model(model, shape=SHAPE | {"vocab_size": 49_152, "max_position_embeddings": 2048})
    for name in ("tokenizer.json", "tokenizer_config.json"):
        shutil.copy(find_checkpoint(SMALL_MODEL).folder / name, model)
    call = {"id": "1", "type": "function", "function": {"name": "look", "arguments": "{}"}}
    said = {"role": "assistant", "content": "The room by the garden is free from Monday to Friday."}
    messages = [{"role": "user", "content": "Look."}, {"role": "assistant", "tool_calls": [call]}]
    messages += [{"role": "tool", "tool_call_id": "1", "content": said["content"]}, said]
    episodes = saved(tmp_path, {"tools": TOOLS, "messages": messages}, {"messages": [messages[0], said]})

    def run(*options):
        printed = bench("engine", episodes, "--model", model, "--quick", *options)
        return {row[0].split(",")[0]: row[1:] for row in rows(printed)}

    return run


@pytest.mark.slow
def test_the_engine_benchmark_takes_every_measure_beside_a_peer(tmp_path, engine_bench):
    model = tmp_path / "model"
    with serving(tmp_path, "", str(model)) as peer:
        table = engine_bench("--draft-model", model, "--peer", f"twin={peer.url}/v1")
    assert len(table) >= 12
    ours, name, theirs, _ = table["Episodes"]
    assert (name, ours.split(", ")[1]) == ("twin", theirs.split(", ")[1])


@pytest.mark.slow
def test_the_engine_benchmark_measures_episodes_drafts_and_precisions(tmp_path, engine_bench):
    cases = tmp_path / "cases.jsonl"
    asked = [{"role": "user", "content": "Look."}]
    cases.write_text(json.dumps({"tools": TOOLS[:1], "messages": asked, "accepted": [{"absent": {}}]}))
    table = engine_bench("--only", "episodes", "follow", "perplexity", "int4-step", "--calls", cases)
    assert table["Episodes"][0].endswith("tokens")
    assert float(table["Tokens a step"][0]) > 1
    assert table["Perplexity in int4"][0] != table["Perplexity in int8"][0]
    assert table["Perplexity in int4"][2] == table["Perplexity in int8"][2]
    assert table["One-token step in int4"][1] == "int8"
    assert table["Right calls in int8"][:3] == ["0.0%", "float32", "0.0%"]


def test_an_engine_peer_that_does_not_answer_is_named(tmp_path):
    episodes = saved(
        tmp_path, {"messages": [{"role": "user", "content": "Hi"}, {"role": "assistant", "content": "Hi"}]}
    )
    with socket.socket() as unused:
        unused.bind(("127.0.0.1", 0))
        url = f"http://127.0.0.1:{unused.getsockname()[1]}/v1"
        assert f"Cannot reach {url}" in bench("engine", episodes, "--model", SMALL_MODEL, "--peer", url).stderr


PAIRS = [
    {"prompt": "Name a colour.", "weak": "Red", "strong": "Red", "weak_correct": True, "strong_correct": True},
    {"prompt": "Prove this one.", "weak": "Yes", "strong": "No.", "weak_correct": False, "strong_correct": True},
]


@pytest.mark.parametrize(
    "text",
    [
        "\n".join(map(json.dumps, PAIRS)),
        "\ufeff" + "\r\n\r\n".join(map(json.dumps, PAIRS)),
        json.dumps(PAIRS, indent=1),
    ],
    ids=["clean", "BOM, CRLF and blank lines", "an array"],
)
def test_the_router_is_set_beside_random_routing(tmp_path, text):
    (tmp_path / "pairs").write_bytes(text.encode())
    assert rows(bench("router", tmp_path / "pairs"))[-2][:4] == ["1500", "50%", "55%", "100.0%"]


def test_a_bad_line_is_named(tmp_path):
    assert "line 2: weak_correct is required" in bench("router", saved(tmp_path, PAIRS[0], {"prompt": "x"})).stderr


@pytest.mark.slow
def test_the_live_benchmark_marks_both_models_and_both_judges(tmp_path):
    """With one tool and a plain request, even this model calls it. Only the first case accepts that call."""
    case = {"tools": TOOLS[:1], "messages": [{"role": "user", "content": "Call the look tool now."}]}
    cases = saved(tmp_path, case | {"accepted": [{"look": {}}]}, case | {"accepted": [{"absent": {}}]})
    table = {row[0]: row[1:] for row in rows(bench("calls", cases, "--weak", SMALL_MODEL, "--strong", SMALL_MODEL))}
    assert [table[name][0] for name in ("weak alone", "strong alone")] == ["50%", "50%"]
    right, judged, accepted, wrong_and_accepted, replaced, _ = table["review by score"]
    assert (right, judged, int(accepted) + int(replaced)) == ("50%", "2", 2)
    assert int(accepted) == 2 * int(wrong_and_accepted)
    assert table["review by verdict"][1] == "2"


@pytest.mark.parametrize(
    ("calls", "right"),
    [
        ([{"city": "new york"}, {"city": "Oslo", "days": 2.0}], True),
        ([{"city": "Oslo", "days": 2}, {"city": "NYC", "unit": "C"}], True),
        ([{"city": "Oslo", "days": 2}], False),
        ([{"city": "Oslo"}, {"city": "NYC"}], False),
        ([{"city": "Oslo", "days": 2, "more": 1}, {"city": "NYC"}], False),
    ],
)
def test_calls_are_marked_against_the_accepted_values(calls, right):
    accepted = [{"f": {"city": ["Oslo"], "days": [2]}}, {"f": {"city": ["New York", "NYC"], "unit": ["C", ""]}}]
    events = [event for arguments in calls for event in whole_part(ToolCall("1", "f", json.dumps(arguments)))]
    assert ToolCallBenchCase(None, accepted).is_met_by(fold([*events, Finish("tool_calls", Usage())])) == right
