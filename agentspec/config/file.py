"""Reads a config file, and names the line of whatever is wrong in it."""

import re
import tomllib
from pathlib import Path
from typing import Any

from pydantic import ValidationError

from agentspec.config.explain import explain
from agentspec.config.models import LocalModelSettings, model_path
from agentspec.config.text import read_text
from agentspec.config.variables import with_variables
from agentspec.config.whole import Config, Key, Problem, cross_check
from agentspec.core.errors import SetupError


def load_config(path: Path) -> Config:
    text = read_text(path, "config file")
    problems: list[Problem] = []
    try:
        config = Config.model_validate(with_variables(tomllib.loads(text), problems))
    except tomllib.TOMLDecodeError as error:
        raise SetupError(f"{path} is not valid TOML: {error}{_toml_hint(text, error)}") from None
    except ValidationError as error:
        problems = problems or explain(error.errors())
    else:
        problems = problems or cross_check(config)
    if problems:
        found = sorted((_line_of(text, key), problem) for key, problem in problems)
        raise SetupError("\n".join(f"{path}, line {line}: {problem}" for line, problem in found))
    return _relative_to(path.parent, config)


def _toml_hint(text: str, error: tomllib.TOMLDecodeError) -> str:
    place = re.search(r"line (\d+)", str(error))
    line = text.split("\n")[int(place[1]) - 1] if place else ""
    if re.search("[“”‘’]", line):  # noqa: RUF001
        return '. Use straight quotes (").'
    if "\N{NO-BREAK SPACE}" in line:
        return ". The line has a no-break space: type it again."
    if "\\" in line:
        return ". Put a path with backslashes in single quotes."
    if "Invalid value" in str(error):
        return ". Text needs quotes, and true and false are in lower case."
    return ""


def _relative_to(folder: Path, config: Config) -> Config:
    """Resolve the config's relative paths from the folder that holds the file."""
    models = dict(config.models)
    for name, entry in models.items():
        if isinstance(entry, LocalModelSettings):
            models[name] = entry.model_copy(update={"model": model_path(entry.model, folder)})
    state_dir = str(folder / Path(config.state_dir).expanduser())
    servers = {
        name: server.model_copy(update={"cwd": str((folder / Path(server.cwd or ".").expanduser()).resolve())})
        for name, server in config.mcp.items()
    }
    return config.model_copy(update={"models": models, "state_dir": state_dir, "mcp": servers})


def _line_of(text: str, key: Key) -> int:
    """Find the line that sets a key. tomllib keeps no positions, so this parses more and more lines until it shows."""
    lines = text.split("\n")
    statement = 1
    for end in range(1, len(lines) + 1):
        try:
            table: Any = tomllib.loads("\n".join(lines[:end]))
        except tomllib.TOMLDecodeError:
            continue
        for name in key:
            if isinstance(table, dict):
                table = table.get(name)
        if table is not None:
            break
        statement = end + 1
    return statement
