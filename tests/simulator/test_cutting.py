"""Logs are cut, and nobody takes an entry in a freed slot for committed."""

import random
from collections import Counter
from dataclasses import replace

import pytest
from greenlet import getcurrent, greenlet

from elasticdl.job.record import CommittedChain, Era, JobRecord, Leader, SavedState, ShardRecord
from elasticdl.jobdir import log as log_module
from elasticdl.jobdir.directory import JobDirectory
from elasticdl.jobdir.log import ReplacedError
from tests.simulator.scenario import Scenario
from tests.simulator.store import MemoryStore
from tests.simulator.test_seeds import fired_in, run


class Interleaved(MemoryStore):
    """Lets other processes run before each call, and in the middle of a listing."""

    def __init__(self):
        super().__init__()
        self.used, self.void = set(), set()  # names, and contents

    def read(self, name, start=0, length=None):
        getcurrent().parent.switch()
        return super().read(name)

    def create(self, name, data):
        getcurrent().parent.switch()
        if name in self.used and name not in self.files:
            self.void.add(data)
        self.used.add(name)
        return super().create(name, data)

    def delete(self, name):
        getcurrent().parent.switch()
        super().delete(name)

    def list(self, prefix=""):
        getcurrent().parent.switch()
        before = super().list(prefix)
        getcurrent().parent.switch()
        return [name for name in before if name in self.files]


def interleave(seed):
    """Runs writers and readers of one log in bursts, and returns how many entries were void."""
    chance, store, numbers = random.Random(seed), Interleaved(), iter(range(10**6))

    def believe(entry):
        assert entry is None or entry.encode() not in store.void, f"seed {seed}"
        return entry

    def write(name):
        log = JobDirectory(store).master_log()
        try:
            entry = believe(log.claim(lambda _: JobRecord(barrier=next(numbers)), name))
            for _ in range(6):
                log.append(entry := entry.replace(barrier=next(numbers)))
                believe(entry)
        except ReplacedError:
            assert not log.is_held()

    def read(_):
        for _ in range(6):
            believe(JobDirectory(store).master_log().newest())

    processes = [greenlet(action) for action in (*[write] * 6, read, read)]
    while living := [one for one in processes if not one.dead]:
        process = chance.choice(living)
        for _ in range(chance.choice((1, 1, 1, 2, 3, 5, 8, 20))):
            if not process.dead:
                process.switch(f"writer {processes.index(process)}")
    return len(store.void)


@pytest.mark.parametrize("kept", [1, 2])
def test_no_order_of_calls_has_a_void_entry_believed(monkeypatch, kept):
    monkeypatch.setattr(log_module, "KEPT_ENTRIES", kept)
    assert sum(map(interleave, range(300))) > 30


@pytest.mark.slow
def test_stale_masters_and_servers_find_their_numbers_free():
    faults = ("go_stale ps", "duplicate master", "scale_servers", "go_stale master") * 2
    job = Scenario(faults=faults, epochs=8, snapshot_secs=0.3, checkpoint_steps=2)
    fired = fired_in(replace(job, seed=n, grads_to_wait=(None, 2)[n % 2]) for n in range(24))
    effects = ("log cut", "void entry of a master", "void entry of a ps", "past era's log deleted")
    assert [one for one in effects if not fired[one]] == []


def test_the_number_of_files_does_not_follow_the_number_of_checkpoints():
    job = Scenario(checkpoint_steps=1, kept_entries=log_module.KEPT_ENTRIES, batch_secs=0.05)
    young, old = (
        Counter(name.partition("/")[0] for name in run(replace(job, epochs=n)).disk.files)
        for n in (4, 24)
    )
    assert (old["master"], old["shards"]) == (young["master"], young["shards"]) == (8, 16)
    assert old.total() <= 1.5 * young.total()


def test_a_past_eras_log_is_closed_to_its_owner_and_to_claims(tmp_path):
    directory, first = JobDirectory(str(tmp_path)), CommittedChain(files=(), ledger=())
    logs = {era: directory.shard_log(era, 0) for era in (1, 2, 3)}
    for log in logs.values():
        entry = log.claim(lambda _: ShardRecord(current=first), "owner")
    era = Era(number=3, shards=1, base=SavedState(batches=0, files=()))
    directory.master_log().claim(lambda _: JobRecord(era=era), "master")
    directory.discard_past_eras(3)
    assert len(list((tmp_path / "shards").iterdir())) == 2

    logs[2].append(entry)
    with pytest.raises(ReplacedError):
        logs[1].append(entry)
    directory.discard_past_eras(3)
    with pytest.raises(ReplacedError, match="behind"):
        directory.shard_log(1, 0).claim(lambda _: entry, "late")


def test_a_log_that_was_never_cut_opens_and_shrinks(tmp_path):
    directory = JobDirectory(str(tmp_path))
    for number in range(1, 51):
        content = b'{"format_version":1,"generation":1,"writer":"old","barrier":%d}' % number
        directory.store.write(f"master/{number:010}.json", content, durable=False)
    log = directory.master_log()
    record = log.claim(lambda newest: newest, "new")
    for _ in range(2):
        log.append(record)
    assert (log.newest().barrier, len(directory.store.list("master/"))) == (50, 8)


def test_a_stale_announcement_hides_no_leader_and_few_are_kept():
    directory = JobDirectory(MemoryStore())
    for generation in (*range(1, 9), 3):
        directory.announce(Leader(generation=generation, run="", address=""))
    assert (directory.leader().generation, len(directory.store.list())) == (8, 2)


def test_a_claim_that_freezes_in_its_listing_while_the_log_is_cut(monkeypatch):
    monkeypatch.setattr(log_module, "KEPT_ENTRIES", 1)
    store, has_read = Interleaved(), []
    leader, stale = (JobDirectory(store).master_log() for _ in range(2))

    def run_until(process, condition=lambda: False):
        while not (process.dead or condition()):
            process.switch()

    def successor(newest):
        has_read.append(newest)
        return newest

    def append():
        leader.append(JobRecord(generation=2, barrier=len(store.used)))

    run_until(greenlet(lambda: leader.claim(lambda _: JobRecord(), "leader")))
    run_until(claiming := greenlet(lambda: stale.claim(successor, "stale", 1)), lambda: has_read)
    for _ in range(2):
        run_until(greenlet(append))
    run_until(claiming, lambda: store.void)
    claiming.switch()  # its listing has the names 2 and 3, and will drop those that go
    run_until(cutting := greenlet(append), lambda: len(store.files) == 3)
    run_until(cutting, lambda: len(store.files) == 2)
    with pytest.raises(ReplacedError):
        run_until(claiming)
