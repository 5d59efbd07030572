"""Whether a path stays in the workspace, by its spelling alone: the files are on the agent's machine."""

import re
from fnmatch import fnmatchcase
from urllib.parse import unquote

# Home folders, variables, drives, backslashes, URLs and braces each lead somewhere that the spelling does not show.
_UNCLEAR = re.compile(r"^[~\s]|^\w+:/|^[A-Za-z]:|[\\$`\x00-\x1f]|%\w+%|\{.*(\.\.|[/~])")
# Windows also separates by backslashes, URLs end a step at ? and #, and Java's servers at a semicolon.
_STEP_UP = re.compile(r"(?:^|[/\\])\s*\.\.\s*(?=$|[/\\;?#])")
_ORIGIN = re.compile(r"[^/]*://[^/]*")
_ORIGIN_IN_URL = re.compile(r"[^/]*://[^/\\?#]*")
_DEVICES = (["dev"], ["proc"], ["sys"])


def is_absolute(path: str) -> bool:
    return path.startswith("/")


def stays_inside(path: str, workspace: str | None) -> bool:
    """A relative path is taken to start somewhere in the workspace, and may not go up."""
    steps = _steps(path)
    if len(path) > 4096 or _UNCLEAR.search(path) or any(step.strip() == ".." for step in steps):
        return False
    if workspace is not None and not _steps(workspace) and steps[:1] in _DEVICES:
        return False  # such files may have no end
    if not is_absolute(path):
        return True
    return workspace is not None and steps[: len(root := _steps(workspace))] == root


def matches_glob(text: str, glob: str) -> bool:
    """Match a text that may be a path or a URL. A wildcard neither goes up by `..`, nor leaves a URL's host."""
    if not fnmatchcase(text, glob):
        return False
    # Readers of URLs drop tabs and line ends, and some servers decode twice.
    decoded = re.sub(r"[\t\r\n]", "", unquote(unquote(text)))
    if len(_STEP_UP.findall(decoded)) > len(_STEP_UP.findall(glob)):
        return False
    wanted_origin = _ORIGIN.match(glob)
    if wanted_origin is None:
        return True
    origin = _ORIGIN_IN_URL.match(text)
    if origin is None or origin[0].count("@") > wanted_origin[0].count("@"):
        return False  # what comes before an @ is a user's name, and not the host
    return fnmatchcase(origin[0], wanted_origin[0])


def _steps(path: str) -> list[str]:
    return [step for step in path.split("/") if step not in ("", ".")]
