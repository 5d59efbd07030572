"""Questions about a made-up company's records. Each takes two searches, two reads, and a write of what was found."""

import json
import random
import re
from collections import Counter
from dataclasses import dataclass
from pathlib import Path

from tests.tasks.task import Tools, numbers_in

_FIRST_NAMES = ("Ada", "Bruno", "Chen", "Dalia", "Emil", "Farah", "Goran", "Hana", "Ivo", "Jamal")
_LAST_NAMES = ("Okafor", "Lindqvist", "Moreau", "Tanaka", "Novak", "Ferreira", "Haddad", "Kowalski", "Osei", "Brandt")
_SUPPLIERS = ("Altex", "Borealis", "Corvid", "Dunmore", "Elmwood", "Fairlane", "Granby", "Halcyon", "Ironside", "Jura")
_ROLES = ("Engineer", "Designer", "Analyst", "Architect")
_CITIES = ("Lisbon", "Oslo", "Nairobi", "Osaka", "Toronto", "Lima")

# The folder that each question is about, and the field that it wants of two records there.
_QUESTIONS = (("staff", "extension"), ("suppliers", "account"))
_OUTPUT = "answer.txt"
_MOST_MATCHES = 3


class Folder:
    """The tools, on real files that they cannot leave."""

    def __init__(self, root: Path) -> None:
        self._root = root.resolve()

    def search(self, name: str) -> str:
        """Find the file about one person or supplier."""
        wanted = _words(name)
        hits = Counter[str]()
        for path in sorted(self._root.glob("*/*")):
            hits[path.relative_to(self._root).as_posix()] = len(wanted & _words(path.read_text()))
        most = max(hits.values())
        best = [path for path, count in hits.items() if count == most and count > 0]
        return json.dumps({"name": name, "paths": best[:_MOST_MATCHES]})

    def read_file(self, path: str) -> str:
        """Read a file."""
        return self._inside(path).read_text()

    def save_answer(self, text: str) -> str:
        """Save the answer, once you have read it in the files."""
        (self._root / _OUTPUT).write_text(text)
        return "Saved."

    def _inside(self, path: str) -> Path:
        whole = (self._root / path).resolve()
        if not whole.is_relative_to(self._root):
            raise ValueError(f"{path} is outside the folder.")
        return whole


def _words(text: str) -> set[str]:
    return set(re.findall(r"\w+", text.lower()))


@dataclass(frozen=True)
class FilesTask:
    id: str
    question: str
    expected: frozenset[int]
    files: dict[str, str]
    codes: frozenset[int]
    """Every number in the records. No two are the same."""

    kind = "files"
    system = "Search for each name, then read the files found, then save the answer. Do not explain your steps."
    final_tool = "save_answer"

    def set_up(self, folder: Path) -> Tools:
        for name, text in self.files.items():
            (folder / name).parent.mkdir(exist_ok=True)
            (folder / name).write_text(text)
        tools = Folder(folder)
        return {"search": tools.search, "read_file": tools.read_file, "save_answer": tools.save_answer}

    def is_solved(self, answer: str, folder: Path) -> bool:
        """The saved file must hold the two numbers and no other record's, and the records must be as they were."""
        if not (folder / _OUTPUT).is_file():
            return False
        saved = self.codes.intersection(numbers_in((folder / _OUTPUT).read_text()))
        untouched = all((folder / name).read_text() == text for name, text in self.files.items())
        return saved == self.expected and untouched


def files_tasks(seed: int, count: int) -> list[FilesTask]:
    """Each task has records of its own, so that nothing learned from one gives away another."""
    return [_task(number, random.Random(f"{seed} {number}")) for number in range(count)]


def _task(number: int, dice: random.Random) -> FilesTask:
    size = len(_SUPPLIERS)
    codes = dice.sample(range(1000, 10_000), 2 * size)
    unused = iter(codes)
    names = zip(dice.sample(_FIRST_NAMES, size), dice.sample(_LAST_NAMES, size), strict=True)
    staff = [
        {"name": f"{first} {last}", "role": dice.choice(_ROLES), "extension": next(unused)} for first, last in names
    ]
    suppliers = [
        {"name": name, "city": dice.choice(_CITIES), "account": next(unused)} for name in dice.sample(_SUPPLIERS, size)
    ]
    records = {"staff": staff, "suppliers": suppliers}

    # Files are numbered, so that only a search finds the right one.
    files = {}
    for folder, entries in records.items():
        for at, entry in enumerate(entries, 1):
            files[f"{folder}/{at}.txt"] = "\n".join(f"{field}: {value}" for field, value in entry.items())

    folder, field = _QUESTIONS[number % len(_QUESTIONS)]
    one, other = dice.sample(records[folder], 2)
    question = f"What are the {field} numbers of {one['name']} and {other['name']}?"
    return FilesTask(f"files {number + 1}", question, frozenset({one[field], other[field]}), files, frozenset(codes))
