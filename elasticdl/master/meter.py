"""Progress, speed, events and the accounting. No I/O, and no decision depends on it."""

from collections import Counter, deque
from collections.abc import Sequence
from typing import Any

import numpy as np

from elasticdl.job.batch_set import BatchSet
from elasticdl.job.record import Tally
from elasticdl.job.status import Event
from elasticdl.rpc import elasticdl_pb2 as pb

KEPT_EVENTS = 200
RECENT_SECS = 5.0

_COUNTERS = [field.name for field in pb.WorkerCounters.DESCRIPTOR.fields]


class Meter:
    def __init__(self, tally: Tally, events: Sequence[Event], now: float, run: str = "") -> None:
        self.events = deque(events, KEPT_EVENTS)
        self.applied: BatchSet | None = None  # by every shard, when all of them last served
        self.progress = 0  # rises whenever the job gets further than it has been

        self._earlier, self._started_at, self._run = tally, now, run
        self._failures: Counter[str] = Counter(tally.failures)
        self._counted: dict[str, tuple[int, np.ndarray]] = {}  # by worker: sequence, counters
        self._totals = np.zeros(len(_COUNTERS))
        self._samples = deque([(now, self._totals)])
        self._ever_anywhere, self._ever_everywhere = BatchSet(), BatchSet()
        self._redoing = BatchSet()
        self._redone = 0
        self._progress_at = now
        self._is_stalled = False
        self._seconds_lost = tally.seconds_lost

    def count(self, report: pb.WorkerReport) -> None:
        """A worker's first report is its baseline: it may have worked for an earlier master."""
        key, sequence = report.sender.incarnation, report.sender.sequence
        counters = np.array([getattr(report.counters, name) for name in _COUNTERS])
        last_sequence, last = self._counted.get(key, (0, counters))
        if sequence > last_sequence:
            self._counted[key] = sequence, counters
            self._totals = self._totals + (counters - last)

    def see_ledgers(self, everywhere: BatchSet, anywhere: BatchSet, now: float) -> None:
        if everywhere - self._ever_everywhere:
            self._ever_everywhere |= everywhere
            self.see_progress(now)
        self._ever_anywhere |= anywhere
        self._redoing -= everywhere
        self.applied = everywhere

    def see_progress(self, now: float) -> None:
        self._seconds_lost += (now - self._progress_at) * self._is_stalled
        self._progress_at, self._is_stalled = now, False
        self.progress += 1

    def seconds_since_progress(self, now: float) -> float:
        return now - self._progress_at

    def hand_out(self, batches: BatchSet) -> None:
        again = (batches & self._ever_anywhere) - self._redoing
        self._redone += len(again)
        self._redoing |= again

    def lose(self, role: str, instance_id: int | None, reason: str, now: float) -> None:
        """Time counts as lost from the last progress before a loss to the first after it."""
        self._failures[role] += 1
        self._is_stalled = True
        name = role if instance_id is None else f"{role} {instance_id}"
        self._add("lost", f"{name} was lost: {reason}", now, role=role, id=instance_id)

    def note(self, kind: str, text: str, now: float, **details: Any) -> None:
        """A text that was the last of its kind is not noted again."""
        last = next((event for event in reversed(self.events) if event.kind == kind), None)
        if last is None or (last.text, last.run) != (text, self._run):
            self._add(kind, text, now, **details)

    def recent(self, now: float) -> tuple[float, dict[str, float]]:
        """A span of about RECENT_SECS, and what the workers' counters gained in it."""
        samples = self._samples
        samples.append((now, self._totals))
        while now - samples[1][0] > RECENT_SECS or (
            len(samples) > 2 and np.array_equal(samples[0][1], samples[2][1])  # idle, not slow
        ):
            samples.popleft()
        return now - samples[0][0], _named(self._totals - samples[0][1])

    def tally(self, now: float) -> Tally:
        earlier, totals = self._earlier, _named(self._totals)
        repeated = self._redone + int(totals["batches_ignored"])
        return Tally(
            batches_repeated=earlier.batches_repeated + repeated,
            failures=dict(self._failures),
            seconds_lost=self._seconds_lost,
            seconds_run=earlier.seconds_run + now - self._started_at,
        )

    def _add(self, kind: str, text: str, now: float, **details: Any) -> None:
        number = self.events[-1].number + 1 if self.events else 1
        self.events.append(
            Event(number=number, run=self._run, time=now, kind=kind, text=text, **details)
        )


def mean_loss(counters: dict[str, float]) -> float | None:
    kept = counters["records"] - counters["records_dropped"]
    return counters["loss_sum"] / kept if kept > 0 else None


def _named(counters: np.ndarray) -> dict[str, float]:
    return dict(zip(_COUNTERS, counters.tolist(), strict=True))
