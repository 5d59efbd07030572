"""Opens a GGUF model on the Hugging Face Hub from its headers, so that it can be refused before it is fetched."""

import re
import tempfile
from functools import partial
from pathlib import Path

import numpy as np
from gguf import dequantize
from huggingface_hub import HfApi, constants, get_session, hf_hub_url, hf_raise_for_status
from huggingface_hub.errors import GatedRepoError, HFValidationError, RepositoryNotFoundError
from huggingface_hub.file_download import repo_folder_name
from huggingface_hub.utils import build_hf_headers  # type: ignore[attr-defined]

from agentspec.core.errors import SetupError
from agentspec.engine.arrays import Floats
from agentspec.engine.gguf.checkpoint import GgufCheckpoint
from agentspec.engine.gguf.files import matching, models_among, parts_of
from agentspec.engine.gguf.header import GgufHeader, parse_header, read_header
from agentspec.engine.gguf.tensor import GgufTensor

_REFERENCE = re.compile(r"(?P<repository>[^/:]+/[^/:]+)(?::(?P<label>.+)|/(?P<file>.+\.gguf))")
_HEADER_SIZES = (1 << 20, 1 << 24, 1 << 27)
"""How much of a file is fetched in the hope that its header ends there. A large vocabulary takes about 10 MB."""
_TIMEOUT_SECONDS = 30


def split_reference(model: str) -> tuple[str, str]:
    """Split owner/repo:QUANT or owner/repo/FILE.gguf into the repository and the rest, which may be empty."""
    parts = _REFERENCE.fullmatch(model)
    if parts is None:
        return model, ""
    return parts["repository"], parts["label"] or parts["file"]


def open_on_hub(model: str) -> GgufCheckpoint:
    """Open a model whose `folder` is its snapshot in the Hub's cache, where its files are or will be."""
    repository, wanted = split_reference(model)
    folder, files = _listing(repository, wanted)
    found = matching(files, wanted)
    if len(found) != 1:
        raise _no_single_model(repository, wanted, found or models_among(files))
    headers = [_header(repository, folder, folder / part) for part in parts_of(found[0])]
    return GgufCheckpoint.from_headers(model, folder, headers, partial(_floats, repository, folder))


def _listing(repository: str, wanted: str) -> tuple[Path, list[str]]:
    """Return a snapshot's folder and the names of its files. A model that is in the cache needs no network."""
    snapshots = Path(constants.HF_HUB_CACHE, repo_folder_name(repo_id=repository, repo_type="model"), "snapshots")
    try:
        info = HfApi().model_info(repository, timeout=_TIMEOUT_SECONDS)
    except (GatedRepoError, RepositoryNotFoundError, HFValidationError):
        raise
    except Exception:  # the HTTP client's errors share no base with the Hub's
        for folder in sorted(snapshots.glob("*"), key=lambda folder: -folder.stat().st_mtime):
            cached = [path.relative_to(folder).as_posix() for path in folder.rglob("*.gguf")]
            if matching(cached, wanted):
                return folder, cached
        raise
    return snapshots / str(info.sha), [file.rfilename for file in info.siblings or []]


def _no_single_model(repository: str, wanted: str, choices: list[str]) -> SetupError:
    if not choices:
        return SetupError(f"{repository} has no config.json and no GGUF file.")
    problem = f"has no single GGUF model that matches {wanted}" if wanted else "has several GGUF models"
    return SetupError(f"{repository} {problem}. Write {repository}:QUANT or :FILE, for one of {', '.join(choices)}.")


def _header(repository: str, folder: Path, path: Path) -> GgufHeader:
    if path.exists():
        return read_header(path)
    with tempfile.TemporaryDirectory() as scratch:
        for size in _HEADER_SIZES:
            start = Path(scratch, str(size))
            start.write_bytes(_fetch_range(repository, folder, path, 0, size))
            try:
                return parse_header(start, path)
            except EOFError:
                if start.stat().st_size < size:
                    break
    raise SetupError(f"{path.name} of {repository} is damaged: its header has no end.")


def _floats(repository: str, folder: Path, tensor: GgufTensor) -> Floats:
    if tensor.path.exists():
        return tensor.floats().float().numpy()
    data = _fetch_range(repository, folder, tensor.path, tensor.offset, tensor.size)
    return dequantize(np.frombuffer(data, np.uint8), tensor.kind)


def _fetch_range(repository: str, folder: Path, path: Path, offset: int, size: int) -> bytes:
    url = hf_hub_url(repository, path.relative_to(folder).as_posix(), revision=folder.name)
    headers = build_hf_headers() | {"Range": f"bytes={offset}-{offset + size - 1}"}
    data = bytearray()
    with get_session().stream("GET", url, headers=headers, follow_redirects=True, timeout=_TIMEOUT_SECONDS) as response:
        hf_raise_for_status(response)
        # A mirror may ignore the range, and send the file from its start.
        skipped = 0 if response.status_code == 206 else offset
        for piece in response.iter_bytes():
            data += piece[skipped:]
            skipped = max(0, skipped - len(piece))
            if len(data) >= size:
                break
    return bytes(data[:size])
