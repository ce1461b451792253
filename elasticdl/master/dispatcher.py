"""Which worker does what. No I/O."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

from elasticdl.job.batch_set import BatchSet
from elasticdl.job.plan import ceil_div
from elasticdl.master.members import Member, Members
from elasticdl.rpc import elasticdl_pb2 as pb

SILENCE_SECS = 3.0
TASK_SECS = 1.0  # what a training task is sized to take
STRETCH_FACTOR = 3  # how much longer it may be, if it then takes in a whole window
OVERDUE_FACTOR = 3.0
OVERDUE_GRACE_SECS = 2.0
STUCK_SECS = 60.0  # to let go of batches that were taken back; after that, it counts as silence

Worker = Member[pb.WorkerReport, pb.Assignment]


@dataclass(frozen=True)
class Training:
    """The training that may be handed out now."""

    template: pb.Task
    limit: int  # no batch from here on
    done: BatchSet
    task_end: Callable[[int], int]  # how far a task that starts at a batch may reach
    learning_rate: Callable[[int], float | None]
    window: Callable[[int], range]  # the batches that are read together with this one
    share_out: bool  # nothing follows until all of it is done, so split it evenly


@dataclass
class Lease:
    worker: Worker
    task: pb.Task
    started_at: float
    has_backup: bool = False

    @property
    def batches(self) -> BatchSet:
        return BatchSet.span(self.task.first_batch, self.task.end_batch)


def identity(task: pb.Task) -> tuple[int, int, int]:
    """Tasks other than training that agree in this, and in their view, give the same result."""
    return task.kind, task.barrier, task.first_batch


def _is_busy(worker: Worker) -> bool:
    return worker.report.HasField("task") and not worker.report.HasField("result")


class Dispatcher:
    def __init__(self, generation: int, batches_per_task: int | None) -> None:
        self.workers: Members[pb.WorkerReport, pb.Assignment] = Members(generation, SILENCE_SECS)
        self.leases: dict[str, Lease] = {}  # by worker
        self._generation, self._batches_per_task = generation, batches_per_task
        self._discovery_file = ""
        self._task_count = 0
        self._view: pb.View | None = None
        self._finished = BatchSet()  # a hint; true as long as the view stays the same
        self._batch_secs: dict[int, float] = {}  # by kind of task
        self._is_unsure = False
        self._stuck_since: dict[str, float] = {}  # by worker

    def hear(self, report: pb.WorkerReport, now: float) -> tuple[pb.Task, pb.TaskResult] | None:
        """Returns the task that this report finishes, if any."""
        worker = self.workers.hear(report, now)
        if worker is None:
            return None
        if worker.order is None:  # it may be in the middle of an earlier master's task
            if report.HasField("task"):
                self._lease(worker, report.task, now)
            else:
                self._order(worker, None)
        lease = self.leases.get(worker.key)
        if lease is None and _is_busy(worker) and report.task.end_batch:
            self._stuck_since.setdefault(worker.key, now)
        else:
            self._stuck_since.pop(worker.key, None)
        if not (lease and report.HasField("result") and report.task.id == lease.task.id):
            return None
        task, result = lease.task, report.result
        self._revoke(lease, finished=result.finished)
        if not result.finished:
            return None
        if task.kind == pb.Task.TRAIN and task.view == self._view:
            self._finished.add(task.first_batch, task.end_batch)
        if task.end_batch > task.first_batch:
            secs = result.seconds / (task.end_batch - task.first_batch)
            usual = self._batch_secs.get(task.kind) or secs
            # A task that stood still for a while says little about the next.
            self._batch_secs[task.kind] = (min(secs, 2 * usual) + usual) / 2
        return task, result

    def introduce(self, discovery_file: str) -> None:
        """Workers build the model before they get a task, so that nobody waits for a newcomer."""
        if discovery_file != self._discovery_file:
            self._discovery_file = discovery_file
            for worker in self.workers:
                lease = self.leases.get(worker.key)
                self._order(worker, lease.task if lease else None)

    def review(self, view: pb.View | None, now: float) -> bool:
        """Takes back the tasks of absent workers and of other views.

        Returns True if the ledgers must be read again before more is handed out.
        """
        if view is not None and view != self._view:
            self._view, self._finished, self._is_unsure = view, BatchSet(), True
        for lease in list(self.leases.values()):
            is_outdated = (
                view is not None and lease.task.HasField("view") and lease.task.view != view
            )
            if is_outdated or not self.workers.is_present(lease.worker, now):
                self._revoke(lease, finished=False)
        is_unsure, self._is_unsure = self._is_unsure, False
        return is_unsure

    @property
    def held(self) -> BatchSet:
        held = BatchSet()
        for lease in self._training_leases():
            held.add(lease.task.first_batch, lease.task.end_batch)
        return held

    def silent_secs(self, worker: Worker, now: float) -> float:
        """A worker that hangs in the user's code still sends heartbeats."""
        stuck_secs = now - self._stuck_since.get(worker.key, now)
        return max(now - worker.heard_at, stuck_secs - STUCK_SECS)

    @property
    def reach(self) -> int:
        """The end of what is held or finished, which the newest reports may not show yet."""
        return max(self.held.end, self._finished.end)

    def revoke_all(self) -> None:
        for lease in list(self.leases.values()):
            self._revoke(lease, finished=False)

    def assign_chores(self, wanted: Sequence[pb.Task], now: float) -> None:
        """Hands out tasks other than training, and takes back those no longer wanted."""
        tasks = {identity(task): task for task in wanted}
        leases = []
        for lease in list(self.leases.values()):
            if identity(lease.task) in tasks:
                leases.append(lease)
            elif lease.task.kind != pb.Task.TRAIN:
                self._revoke(lease, finished=False)
        if not tasks:
            return
        held = {identity(lease.task) for lease in leases}
        todo = iter([task for key, task in tasks.items() if key not in held])
        for worker in self._idle(now):
            task = next(todo, None)
            if task is None and (slow := self._overdue(leases, now)):
                task = tasks[identity(slow.task)]
            if task is None:
                break
            self._hand_out(worker, task, now)

    def assign_training(self, training: Training, now: float) -> list[pb.Task]:
        done = training.done | self._finished
        for lease in self._training_leases():
            if lease.has_backup and not lease.batches - done:
                self._revoke(lease, finished=True)
        idle = self._idle(now)
        if not idle:
            return []
        todo = BatchSet.span(0, training.limit) - done - self.held
        workers, tasks = len(idle) + len(self.leases), []
        # A shard's word that a step is whole tends to outrun that of the worker who ended it.
        finishing = training.share_out and sum(
            not lease.batches - done for lease in self._training_leases()
        )
        for position, worker in enumerate(idle):
            todo = todo or self._to_back_up(BatchSet.span(0, training.limit) - done, now)
            if not todo:
                break
            first, end = next(todo.runs())
            if training.share_out:
                size = ceil_div(len(todo), len(idle) - position + finishing)
            else:  # smaller towards a barrier, so that the workers arrive together
                size = min(self._usual_size(first, training), ceil_div(len(todo), workers))
            end = min(end, first + (self._batches_per_task or size), training.task_end(first))
            todo.remove(first, end)
            task = pb.Task(
                first_batch=first, end_batch=end, learning_rate=training.learning_rate(first)
            )
            task.MergeFrom(training.template)
            tasks.append(self._hand_out(worker, task, now))
        return tasks

    def _usual_size(self, first: int, training: Training) -> int:
        secs = self._batch_secs.get(pb.Task.TRAIN)
        size = max(1, round(TASK_SECS / secs)) if secs else 1
        # Two workers that share a window both read all of it.
        window_end = training.window(first + size // 2).stop
        return window_end - first if window_end - first <= STRETCH_FACTOR * size else size

    def _training_leases(self) -> list[Lease]:
        return [lease for lease in self.leases.values() if lease.task.kind == pb.Task.TRAIN]

    def _idle(self, now: float) -> list[Worker]:
        return [
            worker
            for worker in self.workers.present(now)
            if worker.key not in self.leases
            and not (worker.leaving or _is_busy(worker))
            and (worker.report.ready or not self._discovery_file)
        ]

    def _overdue(self, leases: Sequence[Lease], now: float) -> Lease | None:
        """A slow worker's task, for an idle one to do too. Being wrong only costs compute."""
        for lease in leases:
            if not lease.has_backup and self._is_overdue(lease, now):
                lease.has_backup = True
                return lease
        return None

    def _to_back_up(self, wanted: BatchSet, now: float) -> BatchSet:
        """A slow worker's batches that no prompt one has: a backup may have taken only some."""
        slow = []
        for lease in self._training_leases():
            if self._is_overdue(lease, now):
                slow.append(lease)
            else:
                wanted.remove(lease.task.first_batch, lease.task.end_batch)
        for lease in slow:
            if batches := lease.batches & wanted:
                lease.has_backup = True
                return batches
        return BatchSet()

    def _is_overdue(self, lease: Lease, now: float) -> bool:
        size = lease.task.end_batch - lease.task.first_batch
        expected_secs = self._batch_secs.get(lease.task.kind, 0.0) * size
        allowed_secs = OVERDUE_FACTOR * expected_secs + OVERDUE_GRACE_SECS
        return expected_secs > 0 and now - lease.started_at > allowed_secs

    def _hand_out(self, worker: Worker, template: pb.Task, now: float) -> pb.Task:
        self._task_count += 1
        task = pb.Task()
        task.CopyFrom(template)
        task.id = f"{self._generation}.{self._task_count}"
        self._lease(worker, task, now)
        return task

    def _lease(self, worker: Worker, task: pb.Task, now: float) -> None:
        self.leases[worker.key] = Lease(worker, task, now)
        self._order(worker, task)

    def _revoke(self, lease: Lease, *, finished: bool) -> None:
        del self.leases[lease.worker.key]
        self._order(lease.worker, None)
        self._is_unsure |= lease.task.kind == pb.Task.TRAIN and not finished

    def _order(self, worker: Worker, task: pb.Task | None) -> None:
        self.workers.order(worker, pb.Assignment(task=task, discovery_file=self._discovery_file))
