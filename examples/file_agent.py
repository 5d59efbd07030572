"""An ordinary tool agent on the openai SDK. It knows nothing of agentspec: only `base_url` points there.

agentspec serve HuggingFaceTB/SmolLM3-3B
python examples/file_agent.py "How do I restore the database?" --folder examples/handbook
"""

import argparse
import json
import time
from collections.abc import Iterator
from dataclasses import dataclass
from itertools import islice
from pathlib import Path
from typing import Any

from openai import OpenAI
from openai.types import CompletionUsage

MAX_TURNS = 5
MAX_RESULT_CHARACTERS = 1200
# By turn: the model must look before it answers, and must answer at the last.
TOOL_CHOICES: dict[int, Any] = {1: "required", MAX_TURNS: "none"}
SYSTEM = "Search for the question's key word, then read the file found, then answer from its text."


def tool(name: str, description: str, /, **parameters: str) -> Any:
    properties = {key: {"type": "string", "description": meaning} for key, meaning in parameters.items()}
    schema = {"type": "object", "properties": properties, "required": list(parameters)}
    return {"type": "function", "function": {"name": name, "description": description, "parameters": schema}}


TOOLS = [
    tool("search_files", "Find the names of the files that contain a word.", word="One word to look for."),
    tool("read_file", "Read the text of a file.", name="A file name, exactly as listed."),
    tool("list_files", "List the names of all files."),
]


class Folder:
    """Read-only tools that stay inside one folder."""

    def __init__(self, root: Path) -> None:
        self.root = root.resolve()

    def list_files(self) -> str:
        return "\n".join(islice(self._names(), 60))

    def search_files(self, word: str) -> str:
        hits = {}
        for name in self._names():
            text = f"{name} {_text(self.root / name)}".lower()
            hits[name] = sum(part in text for part in word.lower().split())
        most = max(hits.values(), default=0)
        best = [name for name, count in hits.items() if count == most > 0]
        return json.dumps({"files": best[:10]}, ensure_ascii=False)

    def read_file(self, name: str) -> str:
        if name not in self._names():
            return f"There is no file {name!r}."
        return f"The file {name} says:\n\n{_text(self.root / name)}"

    def call(self, name: str, arguments: str) -> str:
        if name not in [tool["function"]["name"] for tool in TOOLS]:
            return f"There is no function {name!r}."
        try:
            result: str = getattr(self, name)(**json.loads(arguments))
        except (ValueError, TypeError, AttributeError, OSError) as error:
            return f"The call failed: {error}"
        return result if len(result) <= MAX_RESULT_CHARACTERS else result[:MAX_RESULT_CHARACTERS] + "\n[cut]"

    def _names(self) -> Iterator[str]:
        for path in sorted(self.root.rglob("*")):
            name = path.relative_to(self.root)
            if path.is_file() and not path.is_symlink() and not any(part.startswith(".") for part in name.parts):
                yield name.as_posix()


def _text(file: Path) -> str:
    with file.open(encoding="utf-8-sig", errors="replace") as text:
        return text.read(1_000_000)


@dataclass
class Turn:
    text: str
    calls: list[str]
    usage: CompletionUsage
    seconds: float


def run(client: OpenAI, model: str, folder: Folder, question: str) -> Iterator[Turn]:
    """Asks the model and runs its calls, until it answers."""
    messages: list[Any] = [{"role": "system", "content": SYSTEM}, {"role": "user", "content": question}]
    for number in range(1, MAX_TURNS + 1):
        started = time.perf_counter()
        reply = client.chat.completions.create(
            model=model,
            messages=messages,
            tools=TOOLS,
            tool_choice=TOOL_CHOICES.get(number, "auto"),
            parallel_tool_calls=False,
            reasoning_effort="none",
            temperature=0,
            max_tokens=400,
        )
        message = reply.choices[0].message
        calls = [call for call in message.tool_calls or [] if call.type == "function"]
        shown = [f"{call.function.name}({call.function.arguments})" for call in calls]
        assert reply.usage is not None
        yield Turn(message.content or "", shown, reply.usage, time.perf_counter() - started)
        if not calls:
            return
        messages.append(message)
        for call in calls:
            result = folder.call(call.function.name, call.function.arguments)
            messages.append({"role": "tool", "tool_call_id": call.id, "content": result})


def main() -> None:
    parser = argparse.ArgumentParser(description="Answer a question from the files in a folder.")
    parser.add_argument("question")
    parser.add_argument("--folder", type=Path, default=Path(__file__).with_name("handbook"))
    parser.add_argument("--base-url", default="http://127.0.0.1:8000/v1")
    parser.add_argument("--model", default="agent")
    arguments = parser.parse_args()
    client = OpenAI(base_url=arguments.base_url, api_key="unused")
    for turn in run(client, arguments.model, Folder(arguments.folder), arguments.question):
        print(*turn.calls, turn.text, sep="\n")


if __name__ == "__main__":
    main()
