"""The start of a GGUF file: its metadata, and where each tensor lies."""

import struct
from dataclasses import dataclass
from math import prod
from pathlib import Path
from typing import Any

import numpy as np
from gguf import GGML_QUANT_SIZES, GGMLQuantizationType, GGUFReader, GGUFValueType, ReaderField, dequantize
from numpy.typing import NDArray

from agentspec.core.errors import SetupError
from agentspec.engine.gguf.tensor import GgufTensor

_MAGIC = b"GGUF"
_LENGTH = struct.Struct("<Q")
_ARRAY_START = struct.Struct("<IQ")


@dataclass(frozen=True, slots=True)
class GgufHeader:
    path: Path
    metadata: dict[str, Any]
    tensors: dict[str, GgufTensor]
    """By their names in the file."""


def read_header(path: Path) -> GgufHeader:
    """Read the header of a file on disk, and check that the file holds all its tensors."""
    try:
        header = parse_header(path, path)
    except EOFError:
        raise SetupError(f"{path} is cut short, within its header. Fetch it again.") from None
    except OSError as error:
        raise SetupError(f"{path} cannot be read ({error.strerror}).") from None
    size = path.stat().st_size
    needed = max((tensor.offset + tensor.size for tensor in header.tensors.values()), default=0)
    if size < needed:
        raise SetupError(f"{path} is cut short: it has {size:,} of its {needed:,} bytes. Fetch it again.")
    return header


def parse_header(start: Path, path: Path) -> GgufHeader:
    """Parse the header of the file at `path` from `start`, which is that file or a copy of its first bytes.

    Raises `EOFError` if the header goes on past them.
    """
    with start.open("rb") as file:
        if file.read(len(_MAGIC)) != _MAGIC:
            raise SetupError(f"{path} is not a GGUF file. Give a GGUF file, or the folder of a Hugging Face model.")
    try:
        reader = _HeaderReader(start)
        metadata = {key: _value(field) for key, field in reader.fields.items()}
    except (ValueError, KeyError, IndexError, OverflowError) as error:
        raise SetupError(f"{path} has a GGUF header that cannot be read ({error}). Fetch it again.") from error
    tensors = {field.name: _tensor(path, field, int(reader.data_offset)) for field in reader.tensor_fields}
    return GgufHeader(path, metadata, tensors)


class _HeaderReader(GGUFReader):
    """gguf's reader, changed to leave the tensors unread and to read each array in one piece.

    The original makes two numpy views of every string, which for a large vocabulary takes most of a gigabyte.
    """

    tensor_fields: list[ReaderField]

    def _build_tensors(self, start_offs: int, fields: list[ReaderField]) -> None:
        self.tensor_fields = fields

    def _get(self, offset: int, dtype: Any, count: int = 1, override_order: Any = None) -> NDArray[Any]:
        if self.byte_order == "S":
            raise ValueError("it is big-endian")
        if int(offset) + int(count) * np.dtype(dtype).itemsize > len(self.data):
            raise EOFError
        return super()._get(offset, dtype, count, override_order)

    def _get_field_parts(
        self, orig_offs: int, raw_type: int
    ) -> tuple[int, list[NDArray[Any]], list[int], list[GGUFValueType]]:
        if raw_type != GGUFValueType.ARRAY:
            return super()._get_field_parts(orig_offs, raw_type)
        item_type, count = _ARRAY_START.unpack(self._get(orig_offs, np.uint8, _ARRAY_START.size).data)
        first = int(orig_offs) + _ARRAY_START.size
        if item_type == GGUFValueType.STRING:
            items, size = _strings(self.data.data[first:], count)
        else:
            items = self._get(first, self.gguf_scalar_to_np[item_type], count)
            size = items.nbytes
        return _ARRAY_START.size + size, [items], [0], [GGUFValueType.ARRAY]


def _strings(data: memoryview, count: int) -> tuple[NDArray[Any], int]:
    """Read this many strings, and return them with the number of bytes that they took."""
    strings = []
    end = 0
    for _ in range(count):
        start = end + _LENGTH.size
        if start > len(data):
            raise EOFError
        end = start + _LENGTH.unpack_from(data, end)[0]
        if end > len(data):
            raise EOFError
        strings.append(str(data[start:end], "utf-8", "replace"))
    return np.array(strings, dtype=object), end


def _value(field: ReaderField) -> Any:
    if field.types == [GGUFValueType.ARRAY]:
        return field.parts[-1].tolist()
    return field.contents()


def _tensor(path: Path, field: ReaderField, data_offset: int) -> GgufTensor:
    *_, dimensions, type_number, offset = (part.tolist() for part in field.parts)
    try:
        kind = GGMLQuantizationType(type_number[0])
    except ValueError:
        raise _unreadable_type(path, field.name, f"number {type_number[0]}") from None
    block_numbers, block_bytes = GGML_QUANT_SIZES[kind]
    try:
        dequantize(np.zeros((1, block_bytes), np.uint8), kind)
    except NotImplementedError:
        raise _unreadable_type(path, field.name, kind.name) from None
    if not dimensions or not prod(dimensions) or dimensions[0] % block_numbers:
        raise SetupError(f"{path} is damaged: its tensor {field.name} has the shape {dimensions}. Fetch it again.")
    return GgufTensor(path, data_offset + offset[0], kind, tuple(reversed(dimensions)))


def _unreadable_type(path: Path, tensor: str, kind: str) -> SetupError:
    return SetupError(
        f"{path.name} has its tensor {tensor} in type {kind}, which cannot be read. "
        "Choose another quantization, such as Q4_K_M or Q8_0."
    )
