"""Runs file_agent.py through the proxy twice: as it comes, then with reuse and drafting off."""

import argparse
import json
import os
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

MODEL = "HuggingFaceTB/SmolLM2-1.7B-Instruct"
QUESTION = "How do I restore the database?"
ROW = "{:>4} {:>6} {:>6} {:>5} {:>7} {:>8} {:>5}  "

console = Console(highlight=False, markup=False, emoji=False)


@contextmanager
def proxy(model: str, accelerated: bool) -> Iterator[str]:
    """Starts `agentspec serve`, and gives the base_url that it prints."""
    switch = json.dumps(accelerated)
    with tempfile.TemporaryDirectory() as folder:
        config = Path(folder, "agentspec.toml")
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


def show_run(title: str, model: str, accelerated: bool, folder: Path, question: str) -> list[Turn]:
    console.rule(title)
    turns = []
    with proxy(model, accelerated) as base_url:
        client = OpenAI(base_url=base_url, api_key="unused", max_retries=0)
        console.print(
            "\n" + ROW.format("turn", "prompt", "reused", "wrote", "drafted", "accepted", "time"), style="bold"
        )
        for turn in run(client, "agent", Folder(folder), question):
            turns.append(turn)
            console.print(
                Text.assemble(figures(len(turns), turn), (" ".join(turn.calls) or "(answers)", "cyan")), soft_wrap=True
            )
    console.print(f"\n{turns[-1].text}\n")
    return turns


def figures(number: int, turn: Turn) -> str:
    usage = turn.usage.model_dump()
    accepted = usage["completion_tokens_details"]["accepted_prediction_tokens"]
    drafted = accepted + usage["completion_tokens_details"]["rejected_prediction_tokens"]
    counts = usage["prompt_tokens"], usage["prompt_tokens_details"]["cached_tokens"], usage["completion_tokens"]
    return ROW.format(number, *counts, drafted, accepted, f"{turn.seconds:.1f}s")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--folder", type=Path, help="your own files, in place of the bundled handbook")
    parser.add_argument("--question", help="what to ask about them")
    parser.add_argument("--model", default=MODEL, help="a Hugging Face id or a folder")
    arguments = parser.parse_args()
    if arguments.folder and not arguments.folder.expanduser().is_dir():
        parser.error(f"{arguments.folder} is not a folder")
    folder = (arguments.folder or Path(__file__).with_name("handbook")).expanduser()
    files = Folder(folder).list_files().splitlines()
    if not files:
        parser.error(f"{folder} holds no files")
    question = arguments.question or (f"What does the file {files[0]} say?" if arguments.folder else QUESTION)
    model = str(Path(arguments.model).resolve()) if Path(arguments.model).is_dir() else arguments.model

    console.print(f"Question: {question}\n", style="bold")
    try:
        fast = show_run("Reuse and drafting on", model, True, folder, question)
        plain = show_run("Reuse and drafting off", model, False, folder, question)
    except APIError as error:
        sys.exit(f"The agent's request failed: {error.message}")
    same = [(turn.text, turn.calls) for turn in fast] == [(turn.text, turn.calls) for turn in plain]
    on, off = (sum(turn.seconds for turn in turns) for turns in (fast, plain))
    console.rule()
    console.print(f"On: {on:.1f} s. Off: {off:.1f} s. That is {off / on:.1f} times as fast.", style="bold")
    console.print(f"The two runs wrote {'the same' if same else 'different'} text.", style="green" if same else "red")


if __name__ == "__main__":
    main()
