"""The task benchmark's tasks, scoring and report, and its harness on a real model."""

import json
import re

import pytest
from openai import OpenAI

from tests.policies.conftest import calling
from tests.support.models import SMALL_MODEL
from tests.support.providers import Say
from tests.support.upstream import Upstream
from tests.tasks import agent
from tests.tasks.__main__ import all_tasks, main
from tests.tasks.files import files_tasks
from tests.tasks.maths import MathsTask, calculate
from tests.tasks.results import Results, Row, Variant


@pytest.fixture
def pairs(tmp_path):
    problems = [{"prompt": f"What is {number} times 500?", "answer": f"{number * 500:,}"} for number in range(1, 7)]
    (tmp_path / "pairs.jsonl").write_text("\n".join(map(json.dumps, problems)))
    return tmp_path / "pairs.jsonl"


def test_tasks_are_chosen_by_position_and_seed(pairs):
    tasks = all_tasks(pairs, 5, 0)
    assert [task.id for task in tasks] == ["maths 1", "files 1", "maths 3", "files 2", "maths 5"]
    assert tasks[2].expected == 1500
    assert tasks == all_tasks(pairs, 5, 0)
    assert tasks[1].files != all_tasks(pairs, 5, 1)[1].files


@pytest.mark.parametrize(
    ("expression", "result"),
    [("(16 - 3 - 4) * 2", "18"), ("0.1 + 0.2", "0.3"), ("1 / 0", "Error"), ("9**9**9", "Error"), ("id(1)", "Error")],
)
def test_the_calculator(expression, result):
    assert re.search(r"^Error|[\d.]+(?=\.$)", calculate(expression))[0] == result


@pytest.mark.parametrize(
    ("answer", "solved"),
    [("It is $1,500.", True), ("2000-1500", True), ("1500.00", True), ("-1500", False), ("1500 or 3", False)],
)
def test_the_last_number_of_an_answer_is_scored(tmp_path, answer, solved):
    assert MathsTask("maths 1", "", 1500).is_solved(answer, tmp_path) == solved


def test_a_files_task_is_solved_by_saving_its_numbers_and_no_others(tmp_path):
    task = files_tasks(0, 1)[0]
    tools = task.set_up(tmp_path)
    one, other = task.expected
    stray = min(task.codes - task.expected)
    assert not task.is_solved(f"{one} and {other}", tmp_path)
    for saved, solved in [(f"{one}", False), (f"{one} {other} {stray}", False), (f"{one}, {other}", True)]:
        tools["save_answer"](saved)
        assert task.is_solved("Done.", tmp_path) == solved


@pytest.mark.parametrize("task", files_tasks(0, 2), ids=lambda task: task.id)
def test_the_agent_can_solve_a_files_task_from_its_tools_results(tmp_path, task):
    def script(call):
        replies = sum(message["role"] == "assistant" for message in call.body["messages"])
        results = [message["content"] for message in call.body["messages"] if message["role"] == "tool"][-2:]
        names = task.question.partition(" of ")[2].rstrip("?").split(" and ")
        steps = [
            calling(("read_file", {"path": "../secret"}), ("read_file", {"path": "none"}), ("delete", {})),
            calling(*(("search", {"name": name}) for name in names)),
            calling(*(("read_file", {"path": path}) for path in re.findall(r"\w+/\d+\.txt", " ".join(results)))),
            Say("I have found them."),
            calling(("save_answer", {"text": " ".join(results)})),
        ]
        steps[replies](call)

    with Upstream() as server, OpenAI(base_url=f"{server.url}/v1", api_key="unused") as client:
        server.script = script
        episode = agent.run_agent(client, task, task.set_up(tmp_path))
    assert episode.turns[0].results == [
        "Error: ../secret is outside the folder.",
        "Error: No such file or directory.",
        "Error: there is no tool named delete.",
    ]
    assert server.calls[-1].body["messages"][-1] == {"role": "user", "content": "Now call save_answer."}
    assert task.is_solved(episode.answer, tmp_path)


def save_row(folder, name, seconds, texts, tool_seconds=0):
    turn = {"reasoning": "", "calls": [], "results": [], "prompt_tokens": 100, "cached_tokens": 30, "output_tokens": 7}
    tasks = [
        {"id": f"maths {at}", "kind": "maths", "digest": str(at), "solved": text == "right", "seconds": seconds}
        | {"turns": [turn | {"text": text}]}
        for at, text in enumerate(texts, 1)
    ]
    Results(Row(name, Variant("model", 0, tool_seconds)), tasks, [{"ledger": [], "stops": []}]).save(folder)


def test_the_report_compares_rows_on_the_tasks_that_they_share(tmp_path, capsys):
    save_row(tmp_path, "off", 12, ["right", "wrong"])
    save_row(tmp_path, "cache", 6, ["right"])
    save_row(tmp_path, "review", 4, ["right", "right"])
    main(["report", "--results", str(tmp_path)])
    printed = capsys.readouterr().out.replace("\N{MULTIPLICATION SIGN}", "x")
    assert "all levels | 2 of 2 | 2 of 2 | 0 of 0 | 8.0 | 0.0 | 3.00x | 3.00x | 2 | 140 | 60 | 14 | 1 of 2 |" in printed
    assert "all levels | 1 of 1 | 1 of 1 | 0 of 0 | 4.0 | 0.0 | 3.00x | 1.50x | 1 | 70 | 30 | 7 | 1 of 1 |" in printed
    assert "1 of 1 repeated transcripts" in printed


def test_a_transcript_that_a_lossless_row_changed_fails_the_report(tmp_path):
    save_row(tmp_path, "off", 12, ["right", "wrong"])
    save_row(tmp_path, "fork", 6, ["right", "other"], tool_seconds=1)
    with pytest.raises(SystemExit, match=r"^maths 2 differs between .*-off\.json and .*-fork\.json\.$"):
        main(["report", "--results", str(tmp_path)])


def test_a_row_runs_on_a_real_model_and_is_kept(tmp_path, pairs, monkeypatch, capsys):
    monkeypatch.setattr(agent, "MAX_TURNS", 2)
    monkeypatch.setattr(agent, "MAX_TOKENS", 40)
    folder = tmp_path / "results"
    command = ["run", str(pairs), "--results", str(folder), "--model", SMALL_MODEL, "--weak", SMALL_MODEL]
    command += ["--threads", "1", "--tasks", "2", "--rows", "review"]
    main(command)
    assert "Turns with no usable draft: " in capsys.readouterr().out
    (path,) = folder.iterdir()
    results = Results.load(path)
    assert [task["id"] for task in results.tasks] == ["maths 1", "files 1"]
    turns = [turn for task in results.tasks for turn in task["turns"]]
    assert all(turn["output_tokens"] for turn in turns)
    assert sum(entry["turns"] for entry in results.starts[0]["ledger"] if entry["policy"] == "reviewed") == len(turns)

    main(command)
    assert Results.load(path) == results
    with pytest.raises(SystemExit, match="was run with other tasks or settings"):
        main([*command, "--seed", "1"])


@pytest.mark.slow
def test_a_resumed_lossless_row_writes_what_the_plain_one_does(tmp_path, pairs, capsys):
    command = ["run", str(pairs), "--results", str(tmp_path), "--model", SMALL_MODEL, "--tasks", "2"]
    main([*command, "--rows", "fork", "--first", "1"])
    main([*command, "--rows", "off", "fork"])
    printed = capsys.readouterr().out
    assert "It ran in 2 parts" in printed
    assert "2 of 2 repeated transcripts are the same" in printed
