"""Finds the GGUF files of one model: by path, in a folder, or among the files of a repository."""

import re
from collections.abc import Iterable
from pathlib import Path, PurePosixPath

from agentspec.core.errors import SetupError
from agentspec.engine.gguf.checkpoint import GgufCheckpoint
from agentspec.engine.gguf.header import read_header

_PART = re.compile(r"-\d{5}-of-(?P<count>\d{5})(?=\.gguf$)")


def open_gguf(name: str, path: Path) -> GgufCheckpoint:
    """Open the model that this file holds, or holds a part of."""
    paths = [path.with_name(part) for part in parts_of(path.name)]
    for part in paths:
        if not part.is_file():
            raise SetupError(f"{name} is in {len(paths)} parts, and {part} is missing.")
    return GgufCheckpoint.from_headers(name, path.parent, [read_header(part) for part in paths])


def parts_of(file: str) -> list[str]:
    """Name all the files of a split model, given any one of them."""
    part = _PART.search(file)
    if part is None or not int(part["count"]):
        return [file]
    return [_PART.sub(f"-{number + 1:05}-of-{part['count']}", file) for number in range(int(part["count"]))]


def models_among(files: Iterable[str]) -> list[str]:
    """List the first file of each model. A vision projector or an importance matrix is not one."""
    firsts = {parts_of(file)[0] for file in files if file.endswith(".gguf")}
    return sorted(file for file in firsts if not re.search(r"mmproj|(^|[./])imatrix[^-/]*$", file.lower()))


def matching(files: Iterable[str], wanted: str) -> list[str]:
    """List the models that have this file's name or this quantization. An empty string matches all."""
    models = models_among(files)
    if wanted.endswith(".gguf"):
        return [model for model in models if parts_of(wanted)[0] in (model, PurePosixPath(model).name)]
    if not wanted:
        return models
    # Q4_K must not match Q4_K_M, nor F16 match BF16.
    label = re.compile(rf"(^|[-._/]){re.escape(wanted)}[-./]", re.IGNORECASE)
    return [model for model in models if label.search(model)]
