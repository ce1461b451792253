"""When a server snapshots and how it recovers, in asynchronous and synchronous mode. No I/O.

master/core/sync_policy.py is the master's half.
"""

from abc import ABC, abstractmethod
from dataclasses import dataclass

from elasticdl.job.spec import JobSpec
from elasticdl.ps.shard import ModulatingShard, Shard, SynchronousShard

MIN_SNAPSHOT_SECS = 4.0  # for a shard that was lost lately
MAX_SNAPSHOT_SHARE = 0.25  # of the time, if a snapshot takes as long as the restore did
AT_STAKE_SHARE = 0.05  # of the time since the shard was lost
LEAVE_WITHOUT_MASTER_SECS = 5.0


@dataclass(frozen=True)
class ShardAge:
    """How long a server has held its shard, and how much of that time a loss would undo."""

    generation: int
    owned_secs: float
    restore_secs: float
    unsaved_secs: float


class SnapshotPolicy(ABC):
    shard_type: type[Shard]
    """The rules for pushes and pulls."""

    takes_pushes_while_leaving: bool

    @abstractmethod
    def may_restore(self, generation: int) -> bool:
        """Whether the server of this generation carries on from the shard's newest snapshot."""

    @abstractmethod
    def starts_snapshot(self, age: ShardAge, *, is_urgent: bool) -> bool:
        """Whether to take a snapshot that the master has not ordered."""

    @abstractmethod
    def may_publish(self, *, is_cut: bool) -> bool:
        """Whether a committed snapshot may go to Redis, from where no rollback takes it back."""

    @abstractmethod
    def leaves_once_saved(self) -> bool:
        """Whether a server that was asked to leave may exit as soon as its shard is committed."""

    @abstractmethod
    def leaves_without_master(self, alone_secs: float) -> bool:
        """Whether such a server gives up, saved or not, after this long with no master."""


class AsynchronousSnapshots(SnapshotPolicy):
    """The shard saves itself when it sees fit, and the master hands out what a loss has undone."""

    takes_pushes_while_leaving = False  # or it would never be saved

    def __init__(self, snapshot_secs: float, shard_type: type[Shard]) -> None:
        self._snapshot_secs, self.shard_type = snapshot_secs, shard_type

    def may_restore(self, generation: int) -> bool:
        return True

    def starts_snapshot(self, age: ShardAge, *, is_urgent: bool) -> bool:
        return is_urgent or age.unsaved_secs >= self._interval_secs(age)

    def may_publish(self, *, is_cut: bool) -> bool:
        return True

    def leaves_once_saved(self) -> bool:
        return True

    def leaves_without_master(self, alone_secs: float) -> bool:
        return False

    def _interval_secs(self, age: ShardAge) -> float:
        """The time between snapshots. Losses come in bursts, so it is shorter just after one."""
        if age.generation == 1:
            return self._snapshot_secs
        affordable_secs = max(MIN_SNAPSHOT_SECS, age.restore_secs / MAX_SNAPSHOT_SHARE)
        return min(self._snapshot_secs, max(affordable_secs, age.owned_secs * AT_STAKE_SHARE))


class SynchronousSnapshots(SnapshotPolicy):
    """A snapshot counts only as part of a cut, which the master orders and logs."""

    shard_type = SynchronousShard
    takes_pushes_while_leaving = True  # they are only staged

    def may_restore(self, generation: int) -> bool:
        return generation == 1  # later, the other shards are past this one's last snapshot

    def starts_snapshot(self, age: ShardAge, *, is_urgent: bool) -> bool:
        return False  # so that all shards snapshot at the same steps

    def may_publish(self, *, is_cut: bool) -> bool:
        return is_cut

    def leaves_once_saved(self) -> bool:
        return False  # the master releases it when the cut is logged

    def leaves_without_master(self, alone_secs: float) -> bool:
        return alone_secs > LEAVE_WITHOUT_MASTER_SECS  # there can be no cut without one


def snapshot_policy_of(spec: JobSpec) -> SnapshotPolicy:
    if spec.settings.synchronous:
        return SynchronousSnapshots()
    shard_type = ModulatingShard if spec.settings.lr_staleness_modulation else Shard
    return AsynchronousSnapshots(spec.snapshot_secs, shard_type)
