"""A worker's streams to the shards of one view: it splits requests, and joins the replies."""

import queue
from collections.abc import Iterable
from dataclasses import dataclass

import grpc
import numpy as np

from elasticdl.job.layout import Layout
from elasticdl.job.tensors import Gradients, Weights
from elasticdl.rpc import chunks, mailbox
from elasticdl.rpc import elasticdl_pb2 as pb
from elasticdl.rpc.credentials import Credentials
from elasticdl.rpc.exchange import Codec, Pull, Push
from elasticdl.worker.inbox import Inbox, OvertakenError

BUSY_SECS = 0.02

Part = tuple[Push | None, Pull | None]  # what one shard is asked
Positions = dict[str, np.ndarray]  # by table: which of a pull's ids went to one shard


class _Stream:
    def __init__(self, address: str, credentials: Credentials) -> None:
        self._channel = credentials.channel(address)
        self._outbox: queue.SimpleQueue[Iterable[bytes] | None] = queue.SimpleQueue()
        requests = (chunk for message in iter(self._outbox.get, None) for chunk in message)
        method = self._channel.stream_stream(chunks.EXCHANGE_METHOD)
        self._replies = method(requests, metadata=credentials.metadata)
        self._mailbox: mailbox.Mailbox | None = None
        self._has_answered = False

    def send(self, message: chunks.Message, *, may_borrow: bool) -> None:
        box = self._mailbox if may_borrow else None
        self._outbox.put(box.put(message) if box else chunks.encode(message))

    def receive(self) -> chunks.Payload:
        try:
            payload = mailbox.receive(self._replies, self._mailbox)
        except grpc.RpcError as error:
            error.__traceback__ = None  # the call is its own error, so this would keep the mailbox
            raise OvertakenError(f"a shard is out of reach ({error.code().name})") from None
        if payload is None:
            raise OvertakenError("a shard has closed the connection")
        if not self._has_answered:
            self._has_answered = True
            if address := dict(self._replies.initial_metadata()).get(mailbox.METADATA_KEY):
                self._mailbox = mailbox.accept(address)
        return payload

    def close(self) -> None:
        self._outbox.put(None)
        self._channel.close()


@dataclass(frozen=True)
class Request:
    """One that has been sent. Its reply must be taken before the next is sent."""

    pull: Pull | None
    parts: list[Part]  # by shard
    positions: list[Positions]
    may_borrow: bool


@dataclass(frozen=True)
class Reply:
    weights: Weights | None
    push_ignored: bool  # by every shard


class Shards:
    def __init__(self, view: pb.View, layout: Layout, credentials: Credentials, inbox: Inbox):
        self.view = view
        self.is_closed = False
        self._layout, self._inbox = layout, inbox
        self._codecs = [Codec(layout, shard) for shard in range(layout.shards)]
        self._streams = [_Stream(address, credentials) for address in view.addresses]

    def close(self) -> None:
        """From any thread. A call that is waiting raises OvertakenError."""
        self.is_closed = True
        for stream in self._streams:
            stream.close()

    def pull(self, pull: Pull) -> Weights:
        """These are the caller's to keep, and borrowed weights stay as they are."""
        weights = self.receive(self.send(None, pull, may_borrow=False)).weights
        assert weights
        return weights

    def send(self, push: Push | None, pull: Pull | None, *, may_borrow: bool = True) -> Request:
        """Weights that are borrowed last only until the next request that may borrow."""
        request = Request(pull, *self._split(push, pull), may_borrow)
        for shard in range(self._layout.shards):
            self._send(shard, request)
        return request

    def receive(self, request: Request) -> Reply:
        replies = [self._receive(shard, request) for shard in range(self._layout.shards)]
        parts = [reply.weights for reply in replies if reply.weights]
        is_ignored = all(reply.push_ignored for reply in replies)
        return Reply(self._join(request, parts) if parts else None, is_ignored)

    def _send(self, shard: int, request: Request) -> None:
        era, generation = self.view.era, self.view.generations[shard]
        message = self._codecs[shard].encode_request(era, generation, *request.parts[shard])
        self._streams[shard].send(message, may_borrow=request.may_borrow)

    def _receive(self, shard: int, request: Request) -> Reply:
        (_, pull), is_repeat = request.parts[shard], False
        try:
            while True:
                payload = self._streams[shard].receive()
                header = payload.header(pb.ShardReply)
                if header.refusal:
                    raise OvertakenError(f"shard {shard} refused: {header.refusal}")
                if not header.busy:
                    weights = self._codecs[shard].decode_weights(pull, payload) if pull else None
                    return Reply(weights, header.push_ignored and not is_repeat)
                self._inbox.waiting_for, is_repeat = f"shard {shard}: {header.busy}", True
                self._inbox.pause(BUSY_SECS)
                if self._inbox.me.leaving:
                    raise OvertakenError("this worker is leaving")
                self._send(shard, request)
        finally:
            self._inbox.waiting_for = None

    def _split(self, push: Push | None, pull: Pull | None) -> tuple[list[Part], list[Positions]]:
        layout = self._layout
        if layout.shards == 1:
            return [(push, pull)], []
        pushed = self._group({k: r.ids for k, r in push.gradients.tables.items()} if push else {})
        pulled = self._group(pull.ids if pull else {})
        parts: list[Part] = []
        for shard in range(layout.shards):
            push_part = pull_part = None
            if push:
                whole = push.gradients
                gradients = Gradients(
                    whole.records,
                    whole.learning_rate,
                    whole.dense[layout.dense_slice(shard)],
                    whole.state[layout.state_slice(shard)],
                    {key: whole.tables[key].take(at) for key, at in pushed[shard].items()},
                )
                push_part = Push(push.batch, gradients, push.loss)
            if pull:
                ids = {key: pull.ids[key][at] for key, at in pulled[shard].items()}
                pull_part = Pull(ids, pull.dense, pull.batch, pull.barrier)
            parts.append((push_part, pull_part))
        return parts, pulled

    def _group(self, ids: dict[str, np.ndarray]) -> list[Positions]:
        shards = self._layout.shards
        groups: list[Positions] = [{} for _ in range(shards)]
        for key, each in ids.items():
            homes = self._layout.shard_of(each).astype(np.uint16)  # which NumPy sorts by radix
            ends = np.cumsum(np.bincount(homes, minlength=shards))
            for group, at in zip(
                groups, np.split(homes.argsort(kind="stable"), ends), strict=False
            ):
                group[key] = at
        return groups

    def _join(self, request: Request, parts: list[Weights]) -> Weights:
        if len(parts) == 1:
            return parts[0]
        assert request.pull
        rows = {}
        for key, ids in request.pull.ids.items():
            rows[key] = np.empty((len(ids), parts[0].rows[key].shape[1]), np.float32)
            for part, positions in zip(parts, request.positions, strict=True):
                rows[key][positions[key]] = part.rows[key]
        dense = np.concatenate([part.dense for part in parts])
        return Weights(dense, np.concatenate([part.state for part in parts]), rows)
