"""Generated commands that are taken for reads are run in a scratch folder. They must end, and change nothing."""

import os
import random
import signal
import subprocess

import pytest

from agentspec.core.effects.programs import FIND_SWITCHES, PROGRAMS
from agentspec.core.effects.shell import only_reads
from agentspec.core.effects.words import commands_in

FILES = ["f", "g", "sub/f", "-delete", "-i", "-f", "-onew", "--output=new", "+1f"]
OPERANDS = ["f", "f", "g", "sub", ".", "1", "1p", "new", "*", "./*", "sub/*", "'f'", '"g"', "HEAD", "--", "-"]
TRAPS = ["-o", "-i", "-f", "-cf", "+1f", "-delete", "--output=f", "--output", "-onew", "'w new'", "'repeat(1)'", "-C"]
SYNTAX = [
    ">new",
    "2>new",
    ">/dev/null",
    "2>&1",
    "&>/dev/null",
    ">&new",
    "'",
    '"',
    "\\",
    "\\\n",
    "$",
    "#",
    "{",
    "(",
    "&",
]
OPERATORS = [" | ", " | ", " && ", " || ", "; ", "\n", "|"]


def command(rng):
    name = rng.choice([*PROGRAMS, "find", "cd", "echo", "true"])
    options = sorted(FIND_SWITCHES) if name == "find" else ["--"]
    if name in PROGRAMS:
        program = PROGRAMS[name]
        options += [f"-{letter}" for letter in program.switches + program.valued]
        options += [f"--{option.rstrip('=')}" for option in program.long.split()]
    kinds = rng.choices([OPERANDS, options, TRAPS, SYNTAX], [5, 2, 2, 1], k=rng.randrange(5))
    return name + "".join(rng.choice([" "] * 9 + [""]) + rng.choice(kind) for kind in kinds)


def reads(seed, count):
    rng = random.Random(seed)
    found = {}
    while len(found) < count:
        line = command(rng) + "".join(rng.choice(OPERATORS) + command(rng) for _ in range(rng.choice([0, 0, 1, 2])))
        if only_reads(line, None):
            found[line] = None
    return list(found)


def contents(folder):
    # Even `git status` refreshes the index, which is only a cache of the files' times.
    return {path: path.is_file() and path.read_bytes() for path in folder.rglob("*") if path.name != "index"}


@pytest.fixture
def shell(tmp_path):
    """Runs a line with an input that stays open and silent, as an agent's terminal does. Says whether it ended."""
    folder = tmp_path / "workspace"
    (folder / "sub").mkdir(parents=True)
    for name in FILES:
        (folder / name).write_text("2\n1\n")
    env = {"PATH": os.environ["PATH"], "HOME": str(tmp_path), "GIT_CONFIG_NOSYSTEM": "1"}
    set_up = "git init -q --template= && git add . && git -c user.name=test -c user.email=test@localhost commit -qm one"
    subprocess.run(["bash", "-c", set_up], cwd=folder, env=env, check=True)
    keyboard, terminal = os.openpty()

    def ends(line, seconds=10):
        output = subprocess.DEVNULL
        options = {"stdin": terminal, "stdout": output, "stderr": output, "start_new_session": True}
        with subprocess.Popen(["bash", "-c", line], cwd=folder, env=env, **options) as process:
            try:
                process.wait(seconds)
            except subprocess.TimeoutExpired:
                os.killpg(process.pid, signal.SIGKILL)
                return False
        return True

    yield ends
    os.close(keyboard)
    os.close(terminal)


def test_what_is_taken_for_a_read_ends_and_changes_nothing(shell, tmp_path):
    before = contents(tmp_path)
    for line in reads(int(os.environ.get("SEED", 0)), int(os.environ.get("LINES_TO_RUN", 600))):
        assert shell(line), line
        assert contents(tmp_path) == before, line


def test_the_scratch_folder_shows_a_write_and_a_wait(shell, tmp_path):
    before = contents(tmp_path)
    assert shell("sort -o new f")
    assert contents(tmp_path) != before
    assert not shell("cat", seconds=0.2)


def test_bash_finds_the_same_commands_and_words(tmp_path):
    """With no programs to be found, bash reports each command to a handler."""
    handler = 'command_not_found_handle() { printf "%s\\0" "$@" >> "$LOG.$BASHPID"; return $STATUS; }'
    for number, line in enumerate(reads(1, 300)):
        (folder := tmp_path / str(number)).mkdir()
        for status in "01":  # between them, these run most of a list
            env = {"LOG": str(folder / "log"), "STATUS": status}
            script = f"set -f; PATH=/nowhere; enable -n cd echo true pwd test; {handler}\n{line}"
            subprocess.run(["/bin/bash", "--norc", "-c", script], cwd=folder, env=env, stdin=subprocess.DEVNULL)
        ran = {tuple(path.read_text().split("\0")[:-1]) for path in folder.iterdir()}
        assert ran == {tuple(word.text for word in one.words) for one in commands_in(line)}, line
