"""The thread that runs the model. Requests that came while it was busy make its next batch."""

import asyncio
import contextlib
import threading
import time
from collections.abc import Callable
from http import HTTPStatus
from typing import NamedTuple

from elasticdl.engine.interface import Outputs
from elasticdl.serving.server.current import Current, Version
from elasticdl.serving.server.limits import RefusedError
from elasticdl.serving.server.metrics import Metrics
from elasticdl.serving.server.model import ServedModel
from elasticdl.serving.server.records import Records

BATCH_RECORDS = 512  # beyond this, reading requests beside a run gains more than joining them
HOLD_SECS = 0.005  # for which answers may wait until the next run computes
STUCK_SECS = 120.0
_TURNS = 5  # of the event loop, in which a request that has arrived gets from its socket to here


class Answer(NamedTuple):
    key: str  # under which the request had its records
    outputs: Outputs
    step: int


class Waiting(NamedTuple):
    model: ServedModel  # that has read the records
    records: Records
    step: int | None  # the version that was asked for


Batch = dict[asyncio.Future[Answer], Waiting]  # oldest first
Results = dict[asyncio.Future[Answer], Answer | Exception]


def require_version(version: Version, step: int | None) -> None:
    if step not in (None, version.step):
        raise RefusedError(
            HTTPStatus.NOT_FOUND,
            f"Version {step} is not being served, but {version.step} is. Leave the version out of "
            "the URL, or pin one with `elasticdl serve JOB@STEP`.",
        )


class Batcher:
    """A run begins once the requests that have arrived are read. None waits for later ones.

    The framework computes without the GIL, so that is when the event loop should work. If requests
    are waiting, a run's answers therefore go out as the next run begins to compute.
    """

    def __init__(self, current: Current, metrics: Metrics) -> None:
        self._current, self._metrics = current, metrics
        self._queue: Batch = {}
        self._changed, self._is_stopped = threading.Condition(), False
        self._may_run = False
        self._is_scheduled, self._turns_left = False, 0  # only for the event loop
        self._held: tuple[Results, asyncio.TimerHandle] | None = None  # only the loop writes
        self._busy_since: float | None = None

    @property
    def is_stuck(self) -> bool:
        since = self._busy_since
        return since is not None and time.monotonic() - since > STUCK_SECS

    async def answer(self, model: ServedModel, records: Records, step: int | None) -> Answer:
        """If it is cancelled, as when its client has gone, the request leaves the queue."""
        answer: asyncio.Future[Answer] = asyncio.get_running_loop().create_future()
        with self._changed:
            self._queue[answer] = Waiting(model, records, step)
        self._schedule()
        try:
            return await answer
        except asyncio.CancelledError:
            with self._changed:
                self._queue.pop(answer, None)
            raise

    def stop(self) -> None:
        with self._changed:
            self._is_stopped = True
            self._changed.notify()

    def run(self, loop: asyncio.AbstractEventLoop) -> None:
        def tell_loop(callback: Callable[..., None], *arguments: object) -> None:
            with contextlib.suppress(RuntimeError):  # the server has ended meanwhile
                loop.call_soon_threadsafe(callback, *arguments)

        def on_compute(records: int) -> None:
            self._metrics.batch_records.observe(records)
            if self._held:
                tell_loop(self._release)

        while self._await_turn():
            with self._current:
                self._busy_since = time.monotonic()
                results = self._answer(self._take(), on_compute)
                self._busy_since = None
            tell_loop(self._end_run, results)

    def _schedule(self) -> None:
        self._turns_left = _TURNS
        if not self._is_scheduled:
            self._is_scheduled = True
            self._begin_run()

    def _begin_run(self) -> None:
        """Each run has a fixed cost, and one that began now would vie with reading for the GIL."""
        self._turns_left -= 1
        with self._changed:
            records = sum(one.records.question.count for one in self._queue.values())
            if self._turns_left and records < BATCH_RECORDS:
                asyncio.get_running_loop().call_soon(self._begin_run)
            else:
                self._may_run = True
                self._changed.notify()

    def _end_run(self, results: Results) -> None:
        self._release()
        self._is_scheduled = False
        if self._queue:
            self._held = results, asyncio.get_running_loop().call_later(HOLD_SECS, self._release)
            self._schedule()
        else:
            _settle(results)

    def _release(self) -> None:
        if self._held:
            (results, timer), self._held = self._held, None
            timer.cancel()
            _settle(results)

    def _await_turn(self) -> bool:
        with self._changed:
            self._changed.wait_for(lambda: self._may_run or self._is_stopped)
            self._may_run = False
            return not self._is_stopped

    def _take(self) -> Batch:
        batch, records = {}, 0
        with self._changed:
            while self._queue and records < BATCH_RECORDS:
                answer = next(iter(self._queue))
                batch[answer] = waiting = self._queue.pop(answer)
                records += waiting.records.question.count
        return batch

    def _answer(self, batch: Batch, on_compute: Callable[[int], None]) -> Results:
        version, results, taken = self._current.version, Results(), {}
        assert version
        for answer, (model, records, step) in batch.items():
            try:
                require_version(version, step)
                is_read = model is version.model
                taken[answer] = records if is_read else version.model.read(records.question.body)
            except Exception as error:
                results[answer] = error
        outputs = version.model.answer(list(taken.values()), version.weights, on_compute)
        for (answer, records), its in zip(taken.items(), outputs, strict=True):
            key = records.question.key
            results[answer] = its if isinstance(its, Exception) else Answer(key, its, version.step)
        return results


def _settle(results: Results) -> None:
    for answer, result in results.items():
        if answer.cancelled():
            continue
        if isinstance(result, Exception):
            answer.set_exception(result)
        else:
            answer.set_result(result)
