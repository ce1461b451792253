"""A header and raw tensors as a stream of bounded `Chunk` messages.

Chunks are encoded by hand, because protobuf would copy every tensor twice more each way.
"""

from collections.abc import Iterator, Sequence
from typing import NamedTuple, TypeVar

import numpy as np
from google.protobuf import message as protobuf

CHUNK_BYTES = 4 << 20
EXCHANGE_METHOD = "/elasticdl.Shard/Exchange"

_PREFIX_BYTES = 8  # which keeps the tensors behind it aligned
Header = TypeVar("Header", bound=protobuf.Message)


class Message(NamedTuple):
    header: protobuf.Message
    tensors: Sequence[np.ndarray] = ()


def buffers_of(message: Message) -> list[memoryview]:
    head = message.header.SerializeToString()
    tensors = (np.ascontiguousarray(each).reshape(-1).view(np.uint8) for each in message.tensors)
    return [
        memoryview(len(head).to_bytes(8, "little")),
        memoryview(head),
        *(t.data for t in tensors),
    ]


def encode(message: Message) -> Iterator[bytes]:
    pieces: list[memoryview | bytes] = []
    size = 0
    for buffer in buffers_of(message):
        while size + len(buffer) > CHUNK_BYTES:
            room = CHUNK_BYTES - size
            yield b"".join([_prefix(CHUNK_BYTES, last=False), *pieces, buffer[:room]])
            buffer, pieces, size = buffer[room:], [], 0
        padding = bytes(-len(buffer) % 8)
        pieces += [buffer, padding]
        size += len(buffer) + len(padding)
    yield b"".join([_prefix(size, last=True), *pieces])


def _prefix(size: int, last: bool) -> bytes:
    length = [size >> shift & 0x7F | 0x80 for shift in (0, 7, 14, 21)]  # a varint, padded
    return bytes([0x08, last, 0x12, *length, 0])


class Payload:
    """One received message. Tensors are views of it, taken in the order that they were sent."""

    def __init__(self, data: memoryview, alignment: int = 8, *, is_borrowed: bool = False) -> None:
        self.is_borrowed = is_borrowed  # a later message will be written over it
        self._data, self._offset, self._alignment = data, 0, alignment

    @classmethod
    def receive(cls, chunks: Iterator[bytes]) -> "Payload | None":
        """None if the stream ends first."""
        joined = bytearray()
        for chunk in chunks:
            data, last = memoryview(chunk)[_PREFIX_BYTES:], chunk[1]
            if last and not joined:
                return cls(data)
            joined += data
            if last:
                return cls(memoryview(joined).toreadonly())
        return None

    def header(self, header_type: type[Header]) -> Header:
        size = int.from_bytes(self._take(8), "little")
        return header_type.FromString(bytes(self._take(size)))

    def tensor(self, dtype: type[np.generic], count: int, *, keep: bool = False) -> np.ndarray:
        """With `keep`, it outlasts later messages."""
        tensor = np.frombuffer(self._take(count * np.dtype(dtype).itemsize), dtype, count)
        return tensor.copy() if keep and self.is_borrowed else tensor

    def _take(self, size: int) -> memoryview:
        start = self._offset
        self._offset += size + -size % self._alignment
        return self._data[start : start + size]
