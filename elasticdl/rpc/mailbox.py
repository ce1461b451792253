"""Memory that a worker's stream shares with a server on the same machine.

gRPC copies a message over and over on its way. A message in the mailbox is written once and read in
place, and the stream carries only the word that it is there. Each stream has a mailbox of its own,
which goes with the last process that has it open.
"""

import contextlib
import itertools
import mmap
import os
import secrets
import sys
from collections.abc import Callable, Iterable, Iterator

import grpc

from elasticdl.rpc import chunks
from elasticdl.rpc import elasticdl_pb2 as pb

METADATA_KEY = "mailbox"  # its address, in the server's initial metadata
CAPACITY_BYTES = 32 << 20  # each way; pages that are never written take no memory

_ALIGNMENT = 64  # at which TensorFlow takes an array without a copy
_NOTICE = pb.Chunk(in_mailbox=True).SerializeToString()


class Mailbox:
    """Each side writes one half. What it has taken stays whole until it next puts a message."""

    def __init__(self, descriptor: int, address: str, *, is_server: bool) -> None:
        self.address = address
        memory = memoryview(mmap.mmap(descriptor, 2 * CAPACITY_BYTES))
        halves = memory[:CAPACITY_BYTES], memory[CAPACITY_BYTES:]
        self._out, self._in = halves[is_server], halves[not is_server]

    def put(self, message: chunks.Message) -> Iterable[bytes]:
        """The chunks to send, which hold the message itself if it does not fit."""
        buffers = chunks.buffers_of(message)
        sizes = (len(buffer) + -len(buffer) % _ALIGNMENT for buffer in buffers)
        *starts, end = itertools.accumulate(sizes, initial=0)
        if end > CAPACITY_BYTES:
            return chunks.encode(message)
        for start, buffer in zip(starts, buffers, strict=True):
            self._out[start : start + len(buffer)] = buffer
        return [_NOTICE]

    def take(self) -> chunks.Payload:
        return chunks.Payload(self._in, _ALIGNMENT, is_borrowed=True)


def receive(stream: Iterator[bytes], mailbox: Mailbox | None) -> chunks.Payload | None:
    """The next message, whichever way it came. None if the stream ends first."""
    first = next(stream, None)
    if first is None:
        return None
    if mailbox and first == _NOTICE:
        return mailbox.take()
    return chunks.Payload.receive(itertools.chain([first], stream))


def converse(
    requests: Iterator[bytes],
    call: grpc.ServicerContext,
    answer: Callable[[chunks.Payload], chunks.Message],
    *,
    may_share: bool,
) -> Iterator[bytes]:
    """A server's side of a stream. Tensors go back the way that the request came.

    A bare reply stays out of the mailbox, since a request that is sent again may be made of the
    weights that are in it.
    """
    with offered() if may_share else contextlib.nullcontext() as mailbox:
        call.send_initial_metadata(((METADATA_KEY, mailbox.address),) if mailbox else ())
        while request := receive(requests, mailbox):
            reply = answer(request)
            if mailbox and request.is_borrowed and reply.tensors:
                yield from mailbox.put(reply)
            else:
                yield from chunks.encode(reply)


@contextlib.contextmanager
def offered() -> Iterator[Mailbox | None]:
    """A new one, which a worker can open while the block lasts. None if the system has none."""
    with contextlib.ExitStack() as stack:
        mailbox = None
        if sys.platform == "linux":
            name = f"elasticdl-{secrets.token_hex(16)}"
            with contextlib.suppress(OSError):
                descriptor = os.memfd_create(name)
                stack.callback(os.close, descriptor)
                os.ftruncate(descriptor, 2 * CAPACITY_BYTES)
                address = f"/proc/{os.getpid()}/fd/{descriptor} {name}"
                mailbox = Mailbox(descriptor, address, is_server=True)
        yield mailbox


def accept(address: str) -> Mailbox | None:
    """None if it is out of this process's reach."""
    path, _, name = address.partition(" ")
    with contextlib.suppress(OSError), open(path, "r+b", buffering=0) as file:
        # The server may have gone, and its process id or descriptor have been used again.
        if os.readlink(f"/proc/self/fd/{file.fileno()}") == f"/memfd:{name} (deleted)":
            return Mailbox(file.fileno(), address, is_server=False)
    return None
