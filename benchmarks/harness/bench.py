"""What a measure is given: room for files, contenders that are cleared away, and turns."""

import contextlib
import os
import tempfile
import time
from collections.abc import Sequence
from pathlib import Path
from typing import TypeVar

import numpy as np

from benchmarks.harness.contender import ROOT, BenchmarkError, Contender, module
from benchmarks.harness.job import Job
from benchmarks.harness.results import Speed
from benchmarks.workloads import ctr_data, fields_data
from benchmarks.workloads.ctr_shape import BATCH_SIZE, ROWS
from elasticdl.worker.hangs.watchdog import DUMP_SECS

TURN_SECS = 3.0
UNTIMED_SECS = 2.0
EARLIER = ROOT / ".tools" / "releases" / "aa1ca27"

Turn = tuple[float, float, float, float]  # start, end, CPU time, and the trainers' part of that
T = TypeVar("T")
C = TypeVar("C", bound=Contender)


class Bench(contextlib.ExitStack):
    def __init__(self, data_folder: Path, rounds: int, smoke: bool) -> None:
        super().__init__()
        self.data_folder, self.rounds, self.smoke = data_folder, rounds, smoke
        self.cores = len(os.sched_getaffinity(0))
        self.records = self.size(2000, 200) * BATCH_SIZE  # of a workload's file

    def size(self, full: T, smoke: T) -> T:
        return smoke if self.smoke else full

    def ctr_file(self, rows: int = ROWS) -> Path:
        """Long enough that no contender sees a record twice."""
        return ctr_data.write(self.data_folder, self.records, rows)

    def fields_file(self, **options: bool) -> Path:
        return fields_data.write(self.data_folder, self.records, **options)

    def folder(self) -> Path:
        return Path(self.enter_context(tempfile.TemporaryDirectory(dir=self.data_folder)))

    def job(self, name: str, model: Path, **flags: object) -> Job:
        return self.own(Job(name, self.folder(), model, **flags))

    def earlier_job(self, model: Path, **flags: object) -> Job:
        """A job that the code of commit aa1ca27 runs."""
        if not (EARLIER / "ready").exists():
            raise BenchmarkError(f"There is no earlier release in {EARLIER}. Run `make tools`.")
        return self.job("Commit aa1ca27", model, code=EARLIER, **flags)

    def peer(self, name: str, script: str, *arguments: object, trainers: int = 1) -> Contender:
        command = module(f"benchmarks.peers.{script}", *arguments)
        return self.own(Contender(name, self.folder(), command, trainers))

    def own(self, contender: C) -> C:
        self.callback(contender.close)
        return contender

    def race(self, contenders: Sequence[Contender]) -> list[Speed]:
        """Takes paused contenders. Each in turn has all the cores, in an order that rotates."""
        _untimed_round(contenders)
        turns: list[list[Turn]] = [[] for _ in contenders]
        for number in range(self.rounds):
            for index in np.roll(range(len(contenders)), -number):
                contender = contenders[index]
                cpu_before = _cpu(contender)
                contender.resume()
                start = time.monotonic()
                time.sleep(TURN_SECS)
                end = time.monotonic()
                contender.pause()
                turns[index].append((start, end, *(_cpu(contender) - cpu_before)))
        for contender in contenders:  # the last turn needs a stamp to interpolate towards
            contender.resume()
            contender.warm_up(1)
            contender.pause()
        seen = [contender.stamps()["records"].sum() for contender in contenders]
        common = min(*seen, self.records)  # A record that comes again has a lower loss.
        return [_speed(*pair, common) for pair in zip(contenders, turns, strict=True)]


def warmed(*contenders: C, stamps_each: int = 5, records: int = 0) -> list[C]:
    """They start up together, and each is paused for its turn once all its processes train."""
    waiting = list(contenders)
    while waiting:
        for contender in list(waiting):
            contender.require_alive("it trained")
            if (
                contender.is_warm(0.0, stamps_each)
                and contender.stamps()["records"].sum() >= records
            ):
                contender.pause()
                waiting.remove(contender)
        time.sleep(0.1)
    return list(contenders)


def _untimed_round(contenders: Sequence[Contender]) -> None:
    """A worker's first long pause starts its hang witness, whose imports must not be timed."""
    longest_pause = 2 * (len(contenders) - 1) * TURN_SECS
    pause = DUMP_SECS + 1 if longest_pause >= DUMP_SECS else 0
    for contender in sorted(contenders, key=lambda contender: contender.paused_at):
        time.sleep(max(0, contender.paused_at + pause - time.monotonic()))
        contender.resume()
        time.sleep(UNTIMED_SECS)
        contender.pause()


def _cpu(contender: Contender) -> np.ndarray:
    return np.array([contender.cpu_seconds(), contender.trainer_cpu_seconds()])


def _speed(contender: Contender, turns: list[Turn], common: int) -> Speed:
    start, end, cpu_seconds, trainer_cpu_seconds = np.array(turns).T
    records = np.array(list(map(contender.records_between, start, end)))
    found = contender.stamps()
    seen = np.concatenate([[0], np.cumsum(found["records"])])
    loss_sums = np.concatenate([[0], np.cumsum(found["records"] * found["loss"])])

    def loss_before(count: int) -> float:
        """The mean over the last fifth of that many records."""
        first, last = np.interp([0.8 * count, count], seen, loss_sums)
        return float((last - first) / (0.2 * count))

    return Speed(
        name=contender.name,
        records_per_second=(records / (end - start)).tolist(),
        cpu_seconds_per_record=(cpu_seconds / records).tolist(),
        trainer_cpu_seconds_per_record=(trainer_cpu_seconds / records).tolist(),
        common_records=int(common),
        common_loss=loss_before(common),
        records=int(seen[-1]),
        loss=loss_before(seen[-1]),
    )
