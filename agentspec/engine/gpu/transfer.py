"""Copies data between the host and the device."""

from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
from typing import Any

import torch
from numpy.typing import NDArray

from agentspec.core.errors import DeviceLostError
from agentspec.engine.arrays import Ints


def staged(array: NDArray[Any], device: torch.device) -> torch.Tensor:
    """Return the array as a tensor in pinned memory, so that a copy to the device does not wait.

    torch keeps the memory until the copy is done.
    """
    tensor = torch.from_numpy(array)
    return tensor.pin_memory() if device.type == "cuda" else tensor


def upload(array: NDArray[Any], device: torch.device) -> torch.Tensor:
    return staged(array, device).to(device, non_blocking=True)


def read_slots(pool: torch.Tensor, slots: Ints) -> torch.Tensor:
    return pool.index_select(2, upload(slots.astype("int64"), pool.device))


def write_slots(pool: torch.Tensor, slots: Ints, block: torch.Tensor, first: int) -> None:
    """Fill these slots with the block's tokens, from its `first` on."""
    pool.index_copy_(2, upload(slots.astype("int64"), pool.device), block[:, :, first : first + len(slots)])


def wait_for(device: torch.device) -> None:
    if device.type == "cuda":
        torch.cuda.current_stream(device).synchronize()


@contextmanager
def using(device: torch.device) -> Iterator[None]:
    """Make this the thread's current card, and raise `DeviceLostError` if an error leaves it unusable.

    Triton and graphs launch on the current card, whichever holds the tensors.
    """
    try:
        with torch.cuda.device(device) if device.type == "cuda" else nullcontext():
            yield
    except Exception:
        try:
            wait_for(device)
        except RuntimeError as error:  # some of CUDA's errors last until the process ends
            cause = str(error).strip().partition("\n")[0]
            raise DeviceLostError(
                f"{device} cannot be used until agentspec restarts ({cause}). If it happens again, shorten fast_paths."
            ) from error
        raise
