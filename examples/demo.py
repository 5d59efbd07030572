"""Runs file_agent.py to its answer twice through the proxy: as it comes, then with reuse and drafting off."""

import argparse
import json
import os
import re
import subprocess
import sys
import tempfile
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from file_agent import Folder, Turn, run
from openai import APIError, OpenAI
from rich.console import Console
from rich.text import Text

MODEL = "HuggingFaceTB/SmolLM3-3B"
HANDBOOK = Path(__file__).with_name("handbook")
QUESTION = "How do I restore the database?"
ANSWER_FILE = HANDBOOK / "backups.md"
ROW = "{:>4} {:>6} {:>6} {:>5} {:>7} {:>8} {:>5}  "

console = Console(highlight=False, markup=False, emoji=False)


@contextmanager
def proxy(model: str, state: Path, accelerated: bool) -> Iterator[str]:
    """Starts `agentspec serve`, and gives the base_url that it prints."""
    switch = json.dumps(accelerated)
    config = state / "agentspec.toml"
    config.write_text(
        f'state_dir = "."\n[models.agent]\nkind = "local"\nmodel = {json.dumps(model, ensure_ascii=False)}\n'
        f"speculate = {switch}\nprefix_cache = {switch}\n",
        encoding="utf-8",
    )
    command = [sys.executable, "-m", "agentspec", "serve", "--config", str(config), "--port", "0"]
    # Download and load progress are on stderr, which stays on the terminal.
    env = os.environ | {"AGENTSPEC_API_KEYS": ""}
    with subprocess.Popen(command, stdout=subprocess.PIPE, text=True, env=env) as server:
        assert server.stdout is not None
        try:
            announced = next((line for line in server.stdout if line.startswith("base_url")), None)
            if announced is None:
                sys.exit("The proxy did not start.")
            threading.Thread(target=server.stdout.read, daemon=True).start()
            yield announced.split()[-1]
        finally:
            server.terminate()
            server.wait()


def show_run(base_url: str, folder: Path, question: str) -> list[Turn]:
    """Runs the agent, and prints a line for each turn."""
    client = OpenAI(base_url=base_url, api_key="unused", max_retries=0)
    console.print("\n" + ROW.format("turn", "prompt", "reused", "wrote", "drafted", "accepted", "time"), style="bold")
    turns = []
    for turn in run(client, "agent", Folder(folder), question):
        turns.append(turn)
        action = " ".join(turn.calls) or "(answers)"
        console.print(Text.assemble(figures(len(turns), turn), (action, "cyan")), soft_wrap=True)
    console.print()
    return turns


def figures(number: int, turn: Turn) -> str:
    usage = turn.usage.model_dump()
    accepted = usage["completion_tokens_details"]["accepted_prediction_tokens"]
    drafted = accepted + usage["completion_tokens_details"]["rejected_prediction_tokens"]
    counts = usage["prompt_tokens"], usage["prompt_tokens_details"]["cached_tokens"], usage["completion_tokens"]
    return ROW.format(number, *counts, drafted, accepted, f"{turn.seconds:.1f}s")


def show_comparison(fast: list[Turn], plain: list[Turn]) -> None:
    on = sum(turn.seconds for turn in fast)
    off = sum(turn.seconds for turn in plain)
    console.print(f"On: {on:.1f} s. Off: {off:.1f} s. That is {off / on:.1f} times as fast.", style="bold")
    if [(turn.text, turn.calls) for turn in fast] == [(turn.text, turn.calls) for turn in plain]:
        console.print("The two runs wrote the same text.", style="green")
    else:
        console.print("The two runs wrote different text.", style="red")


def check_answer(answer: str) -> None:
    """The answer to the demo's own question is right if it has the handbook's commands, whole and in order."""
    commands = re.findall(r"`(.+?)`", ANSWER_FILE.read_text())
    if not re.search(".*".join(map(re.escape, commands)), answer, re.DOTALL):
        sys.exit(f"The answer is wrong: it should have the {len(commands)} commands of {ANSWER_FILE.name}, in order.")
    console.print(
        f"The answer is right: it has the {len(commands)} commands of {ANSWER_FILE.name}, in order.", style="green"
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--folder", type=Path, help="your own files, in place of the bundled handbook")
    parser.add_argument("--question", help="what to ask about them")
    parser.add_argument("--model", default=MODEL, help="a Hugging Face id or a folder")
    arguments = parser.parse_args()
    if arguments.folder and not arguments.folder.expanduser().is_dir():
        parser.error(f"{arguments.folder} is not a folder")
    folder = (arguments.folder or HANDBOOK).expanduser()
    files = Folder(folder).list_files().splitlines()
    if not files:
        parser.error(f"{folder} holds no files")
    question = arguments.question or (f"What does the file {files[0]} say?" if arguments.folder else QUESTION)
    model = str(Path(arguments.model).resolve()) if Path(arguments.model).is_dir() else arguments.model

    console.print(f"Question: {question}\n", style="bold")
    if model == MODEL:
        console.print(f"The first run downloads {MODEL}: 6.2 GB, or about a minute at 100 MB a second.\n")
    # The state is new, so that no earlier demo's KV flatters this one. The two runs share its packed weights.
    with tempfile.TemporaryDirectory() as state:
        try:
            console.rule("Reuse and drafting on")
            with proxy(model, Path(state), accelerated=True) as base_url:
                fast = show_run(base_url, folder, question)
            console.rule("Reuse and drafting off")
            with proxy(model, Path(state), accelerated=False) as base_url:
                plain = show_run(base_url, folder, question)
        except APIError as error:
            sys.exit(f"The agent's request failed: {error.message}")

    console.rule("The answer")
    console.print(f"{fast[-1].text}\n")
    show_comparison(fast, plain)
    if folder == HANDBOOK and question == QUESTION:
        check_answer(fast[-1].text)


if __name__ == "__main__":
    main()
