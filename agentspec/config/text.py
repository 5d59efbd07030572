"""Reads a user's text file, in whichever Unicode encoding their editor saved it."""

import io
import json
from pathlib import Path

from agentspec.core.errors import SetupError


def read_text(path: Path, what: str) -> str:
    try:
        data = path.read_bytes()
        return io.TextIOWrapper(io.BytesIO(data), json.detect_encoding(data)).read()
    except OSError as error:
        raise SetupError(f"Cannot read the {what} {path}: {error.strerror}.") from None
    except UnicodeDecodeError as error:
        line = data[: error.start].count(b"\n") + 1
        raise SetupError(f"{path}, line {line}: this is not UTF-8. Save the file as UTF-8.") from None
