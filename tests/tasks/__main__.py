"""The task benchmark: a real agent, on real models and tools, runs each task to its end and is scored.

    python -m tests.tasks run PAIRS.jsonl --rows off fork review
    python -m tests.tasks report

Each row is saved after every task, so rows may be run at different times, and a row that was stopped resumes.
The exit status is 1 if a lossless level changed a transcript. docs/tasks.md has the method.
"""

import argparse
import math
import sys
from itertools import chain, zip_longest
from pathlib import Path

from openai import APIError

from agentspec.core.errors import SetupError
from tests.tasks.files import files_tasks
from tests.tasks.maths import maths_tasks
from tests.tasks.report import changed_transcripts, load_rows, report
from tests.tasks.results import LEVELS, Row, Variant
from tests.tasks.run import run_row
from tests.tasks.task import Task

STRONG = "HuggingFaceTB/SmolLM3-3B"
WEAK = "HuggingFaceTB/SmolLM2-360M-Instruct"


def all_tasks(pairs: Path, count: int, seed: int) -> list[Task]:
    """The two kinds take turns, so that the first few tasks are a fair sample."""
    maths = maths_tasks(pairs, math.ceil(count / 2))
    files = files_tasks(seed, count // 2)
    return [task for task in chain(*zip_longest(maths, files)) if task]


def _count(text: str) -> int:
    if int(text) < 1:
        raise argparse.ArgumentTypeError("it must be 1 or more")
    return int(text)


def _seconds(text: str) -> float:
    if not 0 <= float(text) < math.inf:
        raise argparse.ArgumentTypeError("it must be 0 or more")
    return float(text)


def _model(text: str) -> str:
    """The proxy runs in another folder, so a model's folder needs its whole path."""
    return str(Path(text).resolve()) if Path(text).is_dir() else text


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        "python -m tests.tasks", description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    commands = parser.add_subparsers(dest="command", required=True)
    run = commands.add_parser("run", help="run rows, and then print the report")
    run.add_argument("pairs", type=Path, help="GSM8K problems: JSON lines with a prompt and an answer")
    run.add_argument("--rows", nargs="+", choices=LEVELS, default=list(LEVELS), help="each adds a level to the last")
    run.add_argument("--tasks", type=_count, default=20, help="how many there are, half of each kind (20)")
    run.add_argument("--first", type=_count, help="run only this many of them")
    run.add_argument("--seed", type=int, default=0, help="for the files and their questions")
    run.add_argument("--tool-seconds", type=_seconds, default=0.0, help="a delay for every tool call")
    run.add_argument("--thinking", type=_count, default=0, metavar="TOKENS", help="think, with this budget a turn")
    run.add_argument("--model", type=_model, default=STRONG, help=f"the strong model ({STRONG})")
    run.add_argument("--weak", type=_model, default=WEAK, help=f"the model that drafts for review ({WEAK})")
    run.add_argument("--threads", type=_count, help="for each model's kernels")
    merge = commands.add_parser("report", help="print the report of the rows that are saved")
    for command in (run, merge):
        command.add_argument("--results", type=Path, default=Path("build/tasks"), help="their folder (build/tasks)")
    return parser


def _run(arguments: argparse.Namespace) -> None:
    tasks = all_tasks(arguments.pairs, arguments.tasks, arguments.seed)[: arguments.first]
    variant = Variant(arguments.model, arguments.thinking, arguments.tool_seconds)
    for name in arguments.rows:
        weak = arguments.weak if name == "review" else None
        run_row(Row(name, variant, weak, arguments.threads), tasks, arguments.results)


def main(words: list[str] | None = None) -> None:
    arguments = _parser().parse_args(words)
    try:
        if arguments.command == "run":
            _run(arguments)
        rows = load_rows(arguments.results)
    except SetupError as error:
        sys.exit(str(error))
    except APIError as error:
        sys.exit(f"A request failed, and the finished tasks are saved: {error.message}")
    except KeyboardInterrupt:
        sys.exit("Stopped. The finished tasks are saved, and the same command resumes.")
    print(report(rows))
    compared, changes = changed_transcripts(rows)
    print(f"Lossless rows: {compared - len(changes)} of {compared} repeated transcripts are the same as the first.")
    if changes:
        sys.exit("\n".join(changes))


if __name__ == "__main__":
    main()
