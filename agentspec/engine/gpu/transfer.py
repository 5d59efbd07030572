"""Between the host and the device."""

from contextlib import AbstractContextManager, nullcontext
from typing import Any

import torch
from numpy.typing import NDArray


def staged(array: NDArray[Any], device: torch.device) -> torch.Tensor:
    """Pinned, so that a copy to the device does not wait. torch keeps the memory until the copy is done."""
    tensor = torch.from_numpy(array)
    return tensor.pin_memory() if device.type == "cuda" else tensor


def upload(array: NDArray[Any], device: torch.device) -> torch.Tensor:
    return staged(array, device).to(device, non_blocking=True)


def wait_for(device: torch.device) -> None:
    if device.type == "cuda":
        torch.cuda.current_stream(device).synchronize()


def using(device: torch.device) -> AbstractContextManager[object]:
    """Triton and graphs launch on the thread's current card, whichever holds the tensors."""
    return torch.cuda.device(device) if device.type == "cuda" else nullcontext()
