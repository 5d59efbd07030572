"""Chooses the torch device that a setting means, and finds its free memory."""

import logging
import shutil
from typing import NamedTuple

import torch

from agentspec.core.errors import SetupError
from agentspec.engine import machine

log = logging.getLogger(__name__)

_OUT_OF_MEMORY = ("CUDA error: out of memory", "CUBLAS_STATUS_ALLOC_FAILED")


class DeviceChoice(NamedTuple):
    device: torch.device
    why: str


def choose_device(name: str) -> DeviceChoice:
    if name != "auto":
        return DeviceChoice(_named_device(name), f'device = "{name}"')
    if torch.cuda.is_available():
        card = torch.device("cuda", torch.cuda.current_device())
        problem = _problem(card)
        if problem is None:
            return DeviceChoice(card, "torch finds it")
        log.warning("Going on with the CPU: %s", problem)
        return DeviceChoice(torch.device("cpu"), problem)
    if torch.mps.is_available():
        return DeviceChoice(torch.device("mps"), "torch finds it")
    return DeviceChoice(torch.device("cpu"), _why_no_card())


def free_memory(device: torch.device) -> int:
    if device.type != "cuda":
        return machine.available_memory()
    torch.cuda.empty_cache()
    return torch.cuda.mem_get_info(device)[0]


def has_bfloat16(device: torch.device) -> bool:
    return device.type != "cuda" or torch.cuda.get_device_capability(device) >= (8, 0)


def triton_uses_tensor_cores(device: torch.device) -> bool:
    """Return False for a card before Ampere, such as a T4: since version 3.3, Triton leaves its tensor cores idle."""
    return device.type != "cuda" or torch.cuda.get_device_capability(device) >= (8, 0)


def is_out_of_memory(error: BaseException | None) -> bool:
    """Return whether a card's lack of memory led to this error. CUDA and cuBLAS say so only in their messages."""
    while error is not None:
        if isinstance(error, torch.OutOfMemoryError) or any(words in str(error) for words in _OUT_OF_MEMORY):
            return True
        error = error.__cause__ or error.__context__
    return False


def described(device: torch.device) -> str:
    if device.type != "cuda":
        return str(device)
    card = torch.cuda.get_device_properties(device)
    return f"{device} ({card.name}, sm_{card.major}{card.minor}, {card.total_memory / 1e9:.0f} GB)"


def _named_device(name: str) -> torch.device:
    device = torch.device(name)
    if device.type != "cpu" and (device.index or 0) >= getattr(torch, device.type).device_count():
        why = ""
        if device.type == "cuda" and not torch.cuda.is_available():
            why = f": {_why_no_card()}"
        raise SetupError(f'torch {torch.__version__} finds no {name} device{why}. Set device = "auto" or "cpu".')
    if device.type != "cuda":
        return device
    device = torch.device("cuda", device.index or 0)
    problem = _problem(device)
    if problem:
        remedy = "Stop what else is using it"
        if "kernel image" in problem:
            remedy = "Install a torch that supports the card"
        raise SetupError(f'{problem}. {remedy}, or set device = "cpu".')
    return device


def _problem(card: torch.device) -> str | None:
    """Return why torch cannot run on this card, or None if it can.

    torch also lists a card that it has no kernels for, or that another process holds.
    """
    try:
        torch.ones(1, device=card).add(1).item()
    except RuntimeError as error:
        return f"torch {torch.__version__} cannot run on {card} ({str(error).strip().splitlines()[0]})"
    return None


def _why_no_card() -> str:
    if torch.version.cuda is not None:
        return f"there is no NVIDIA card with a driver for CUDA {torch.version.cuda}"
    if shutil.which("nvidia-smi"):
        return "this build of torch has no CUDA, though there is an NVIDIA driver"
    return "this build of torch has no CUDA"
