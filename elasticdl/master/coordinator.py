"""The master's decisions about training: eras, cuts, barriers and what to hand out. No I/O.

The caller feeds in reports, calls `decide`, sends the orders, and appends the proposed record to
the master's log. Nothing acts on a record until `committed` has been called with it.
"""

from dataclasses import dataclass
from functools import partial

from elasticdl.job.batch_set import BatchSet
from elasticdl.job.instances import Role
from elasticdl.job.plan import Barriers, ceil_div
from elasticdl.job.record import Facts, JobRecord, Outcome, Sums, barriers_of, plan_of
from elasticdl.job.shuffle import window_around
from elasticdl.job.spec import JobSpec
from elasticdl.master import transitions
from elasticdl.master.announcements import announce
from elasticdl.master.barrier_work import BarrierWork
from elasticdl.master.dispatcher import Dispatcher, Training
from elasticdl.master.garbage import Sweep
from elasticdl.master.meter import Meter
from elasticdl.master.reconciler import Key, Sighting
from elasticdl.master.shard_tracker import Cluster, ShardTracker
from elasticdl.rpc import elasticdl_pb2 as pb

IMPORT_SECS = 60.0


@dataclass(frozen=True)
class Decisions:
    assignments: list[tuple[str, pb.Assignment]]  # by incarnation
    directives: list[tuple[str, pb.Directive]]
    proposal: JobRecord | None


@dataclass
class _Pass:
    """What one call of `decide` has settled on so far."""

    now: float
    proposal: JobRecord | None = None
    chores: list[pb.Task] | None = None  # None: leave them as they are
    snapshot_at: int | None = None
    release_leavers: bool = False


class Coordinator:
    def __init__(self, spec: JobSpec, record: JobRecord, meter: Meter) -> None:
        self.spec, self.record, self.meter = spec, record, meter
        self.dispatcher = Dispatcher(record.generation, spec.num_minibatches_per_task)
        self.shards = ShardTracker(record.generation, inherits_era=record.era is not None)
        self.cluster: Cluster | None = None
        self.activity: str | None = None  # what training is waiting for, if it is

        self._synchronous = spec.settings.synchronous
        self._committing: JobRecord | None = None
        self._can_commit = True
        self._requests: dict[str, object] = {}  # changes to the record that came from outside
        self._facts: Facts | None = None
        self._barrier_work: BarrierWork | None = None
        self._cut_at: int | None = None  # the cut being taken
        self._last_cut_time: float | None = None
        self._has_published = False

    # Events

    def hear_worker(self, report: pb.WorkerReport, now: float) -> None:
        self._hear_failure(report.sender)
        self.meter.count(report)
        if not (finished := self.dispatcher.hear(report, now)):
            return
        task, result = finished
        if task.kind != pb.Task.TRAIN:
            self.meter.see_progress(now)
        if task.kind == pb.Task.DISCOVER:
            self._facts = Facts.model_validate_json(result.json)
        elif task.kind == pb.Task.EXPORT:
            self.end(Outcome.model_validate_json(result.json))
        elif task.kind != pb.Task.TRAIN and self._barrier_work:
            self._barrier_work.take(task, result)

    def hear_shard(self, report: pb.ShardReport, now: float) -> None:
        self._hear_failure(report.sender)
        self.shards.hosts.hear(report, now)

    def scale(self, **counts: object) -> None:
        self._requests |= counts

    def end(self, outcome: Outcome) -> None:
        if not self.record.outcome:
            self._requests.setdefault("outcome", outcome)

    @property
    def has_requests(self) -> bool:
        return bool(self._requests)

    def committed(self, record: JobRecord, now: float) -> None:
        before, self.record, self._committing = self.record, record, None
        announce(self.meter, self.spec, before, record, now)
        if record.era != before.era:
            self._cut_at = None
        self._requests = {
            field: value
            for field, value in self._requests.items()
            if getattr(record, field) != value and not record.outcome
        }

    def commit_failed(self, reason: str) -> None:
        """The job ends on the last record that did commit, and proposes no other."""
        outcome = self.record.outcome or Outcome(state="failed", reason=reason)
        self.record, self._requests = self.record.replace(outcome=outcome), {}
        self._can_commit = False

    def _hear_failure(self, sender: pb.Sender) -> None:
        if sender.HasField("failure"):
            bad_input = sender.failure.bad_input and self.record.facts is None
            self.end(Outcome(state="failed", reason=sender.failure.message, bad_input=bad_input))

    # Decisions

    def wanted(self) -> dict[Role, int]:
        record = self.record
        if record.outcome:
            return {Role.WORKER: 0, Role.PS: 0}
        shards = record.era.shards if record.era else 0
        return {Role.WORKER: record.num_workers, Role.PS: max(record.num_ps, shards)}

    def sightings(self, now: float) -> dict[Key, Sighting]:
        """A server that holds a shard, and a worker that is ready, are the last to be let go."""
        owners = {host.key for host in self.shards.owners.values()}
        return {
            (Role.WORKER, worker.id): Sighting(
                self.dispatcher.silent_secs(worker, now), 1 + worker.report.ready
            )
            for worker in self.dispatcher.workers.by_id().values()
        } | {
            (Role.PS, host.id): Sighting(
                now - host.heard_at - self._excused_secs(host.report), 1 + (host.key in owners)
            )
            for host in self.shards.hosts.by_id().values()
        }

    def _excused_secs(self, report: pb.ShardReport) -> float:
        """A server cannot report while it loads TensorFlow's libraries."""
        facts = self.record.facts
        is_importing = facts and facts.has_general_optimizer and report.era and not report.serving
        return IMPORT_SECS if is_importing else 0.0

    @property
    def batches_scored(self) -> int:
        return self._barrier_work.batches_done if self._barrier_work else 0

    def sweep(self) -> Sweep | None:
        """None during a commit, which may pin files that the shards have since let go of."""
        record, cluster = self.record, self.cluster
        if (
            cluster
            and record.era
            and cluster.view.era == record.era.number
            and not self._committing
        ):
            return Sweep.of(record, cluster.reports)
        return None

    def decide(self, now: float) -> Decisions:
        record, this = self.record, _Pass(now)
        self.cluster = self.shards.update(record.era, now) if record.era else None
        if self.dispatcher.review(self.cluster.view if self.cluster else None, now):
            self.shards.poll()
        if record.facts:
            self.dispatcher.introduce(record.facts.discovery_file)
        if self.cluster:
            self.meter.see_ledgers(self.cluster.everywhere, self.cluster.anywhere, now)

        if record.facts is None:
            self._discover(this)
        elif self._committing and self._committing.era != record.era:
            self._recover(this)  # whatever the shards applied now would be lost with their era
        elif self.cluster and not record.trained and self.spec.scoring:
            self._score(this, self.cluster)
        elif self.cluster and not record.trained:
            self._train(this, self.cluster, barriers_of(self.spec, record.facts))
        else:
            self._recover(this)
            if record.trained and self._is_published(this):
                self._export(this)

        if record.outcome:
            self.dispatcher.revoke_all()
        elif this.chores is not None:
            self.dispatcher.assign_chores(this.chores, now)
        cut = record.pinned[-1].batches if record.pinned else 0
        cut = record.result.batches if record.trained else cut
        # If no cut can be recorded, a synchronous shard need not wait for one.
        release = this.release_leavers or (self._synchronous and not self._can_commit)
        self.shards.direct(record.facts, this.snapshot_at, cut, release, now)
        return Decisions(
            self.dispatcher.workers.outbox(now), self.shards.hosts.outbox(now), self._propose(this)
        )

    def _propose(self, this: _Pass) -> JobRecord | None:
        if self._committing or not (this.proposal or self._requests):
            return None
        proposal = this.proposal or self.record.replace(**self._requests)
        self._committing = proposal.replace(tally=self.meter.tally(this.now))
        return self._committing

    def _discover(self, this: _Pass) -> None:
        self.activity = "building the model and indexing the data"
        this.chores = [] if self._facts else [pb.Task(kind=pb.Task.DISCOVER)]
        if self._facts and not self.record.outcome:
            this.proposal = transitions.discovered(self.record, self._facts)

    def _is_published(self, this: _Pass) -> bool:
        """An existing Redis outlives the job and is served from, so it must hold the result."""
        record, cluster = self.record, self.cluster
        assert record.facts
        is_needed = self.spec.redis_url and record.facts.has_tables and not record.outcome
        if self._has_published or not is_needed:
            return True
        self.activity, this.chores = "writing the trained tables to Redis", []
        damaged = [report for report in self.shards.reports() if report.damaged_file]
        if damaged:
            this.proposal = transitions.damaged(record, damaged[0].damaged_file, damaged[0].damage)
        elif cluster and cluster.all_reached("committed", record.result.batches):
            self._has_published = cluster.all_reached("published", record.result.batches)
        elif cluster or (self._synchronous and self.shards.has_lost_state):
            this.proposal = transitions.new_era(record, record.result)  # perhaps an earlier best
        return self._has_published

    def _export(self, this: _Pass) -> None:
        self.activity = "writing the results" if self.spec.scoring else "exporting the model"
        task = pb.Task(kind=pb.Task.EXPORT, checkpoint_files=self.record.result.files)
        this.chores = [] if "outcome" in self._requests else [task]

    def _recover(self, this: _Pass) -> None:
        """Some shard does not serve, or none needs to any more."""
        record = self.record
        self.activity = "waiting for the parameter servers"
        self._cut_at = None
        # A shard that has not registered with a new master yet is no reason to give up on a cut.
        is_ending = bool(record.outcome) and not self.shards.is_adopting(this.now)
        is_hopeless = self.shards.has_lost_state or is_ending or record.trained
        this.release_leavers = self._synchronous and is_hopeless
        if record.outcome or record.trained:
            return
        damaged = [report for report in self.shards.reports() if report.damaged_file]
        if damaged:
            self.meter.note("damage", damaged[0].damage, this.now)
            this.proposal = transitions.damaged(record, damaged[0].damaged_file, damaged[0].damage)
        elif self._synchronous and self.shards.has_lost_state:
            this.proposal = transitions.new_era(record, record.pinned[-1])

    def _train(self, this: _Pass, cluster: Cluster, barriers: Barriers) -> None:
        record = self.record
        assert record.era and record.facts
        barrier = barriers.after(record.barrier)
        hosts = [host for host in self.shards.hosts.present(this.now) if not host.leaving]
        reshards = record.era.shards != record.num_ps and len(hosts) >= record.num_ps
        reshards = reshards and not record.outcome
        self.activity = "moving to a new number of parameter servers" if reshards else None
        for report in cluster.reports:
            if report.damage:
                self.meter.note("damage", f"{report.damage} Using the one before.", this.now)

        pace = self._pace_steps if self._synchronous else self._pace_freely
        limit, rest_at = pace(this, cluster, barriers, barrier, reshards)
        if rest_at == record.pinned[-1].batches:  # all that the shards have applied is recorded
            this.release_leavers = self._synchronous
            if reshards:
                this.proposal = transitions.new_era(record, record.pinned[-1])

        this.chores = []
        if this.snapshot_at == barrier:
            self._hold_barrier(this, cluster, barriers, barrier)
        elif this.snapshot_at is not None and (state := cluster.checkpoint(this.snapshot_at)):
            is_new = state.batches != record.pinned[-1].batches
            this.proposal = transitions.cut(record, state) if is_new else this.proposal

        if record.outcome or cluster.is_leaving or self.shards.is_polling:
            return
        training = Training(
            template=pb.Task(kind=pb.Task.TRAIN, view=cluster.view),
            limit=limit,
            done=cluster.everywhere,
            task_end=barriers.plan.epoch_end,  # where the learning rate may change
            learning_rate=record.learning_rate_of,
            window=partial(window_around, barriers.plan, record.facts.window_batches),
            share_out=self._synchronous,
        )
        for task in self.dispatcher.assign_training(training, this.now):
            batches = BatchSet.span(task.first_batch, task.end_batch)
            self.meter.hand_out(batches)

    def _pace_freely(
        self, this: _Pass, cluster: Cluster, _: Barriers, barrier: int, reshards: bool
    ) -> tuple[int, int | None]:
        """Returns the limit for handing out, and where training is to come to rest, if anywhere.

        Partitions can only be regrouped when all ledgers agree, so a reshard first lets every
        batch that has been started finish.
        """
        if not reshards:
            this.snapshot_at = barrier
            return barrier, None
        recorded = self.record.pinned[-1].batches
        rest_at = this.snapshot_at = max(cluster.anywhere.end, self.dispatcher.reach, recorded)
        return rest_at, None if self.shards.is_polling else rest_at

    def _pace_steps(
        self, this: _Pass, cluster: Cluster, barriers: Barriers, barrier: int, reshards: bool
    ) -> tuple[int, int | None]:
        """Like `_pace_freely`. A step opens only once every shard has staged the one before."""
        plan, recorded = barriers.plan, self.record.pinned[-1].batches
        step = plan.step_around(cluster.everywhere.first_gap)
        if self._cut_at is not None and (
            self._cut_at <= recorded or not cluster.can_capture(self._cut_at)
        ):
            self._cut_at = None
        if self._last_cut_time is None or self._cut_at is not None:
            self._last_cut_time = this.now
        rests = reshards or cluster.is_leaving
        is_wanted = any(report.wants_cut for report in cluster.reports)
        # A full cache that has been captured asks for nothing more, even if that cut was given up.
        is_unfinished = any(report.captured > recorded for report in cluster.reports)
        is_old = this.now - self._last_cut_time >= self.spec.snapshot_secs
        is_due = rests or is_wanted or is_unfinished or is_old
        if self._cut_at is None and is_due and recorded < step.start < barrier:
            self._cut_at = step.start

        limit = min(step.stop, barrier)
        if self._cut_at is not None:
            this.snapshot_at = self._cut_at
            # The open step goes on meanwhile: it changes no weights until the next one opens.
            if is_wanted or not cluster.all_reached("captured", self._cut_at):
                limit = min(limit, plan.step_around(self._cut_at).stop)
        elif step.start == barrier:
            this.snapshot_at = barrier
        if step.start == barrier and cluster.is_leaving and self._cut_at is None:
            state = cluster.checkpoint(barrier)  # evaluation may outlast a leaver's grace
            if state and recorded < barrier:
                this.proposal = transitions.cut(self.record, state)
        return (0, step.start) if rests else (limit, None)

    def _hold_barrier(
        self, this: _Pass, cluster: Cluster, barriers: Barriers, barrier: int
    ) -> None:
        record = self.record
        assert record.facts
        if not cluster.all_reached("captured", barrier):
            return
        template = pb.Task(
            view=cluster.view,
            barrier=barrier,
            callback_state=record.callback_state,
            learning_rate=record.learning_rate_of(barrier - 1),
            training_loss=Sums(*cluster.reports[0].sums).mean_loss_since(record.epoch_start),
        )
        work = self._barrier_work
        if work is None or (work.template.barrier, work.template.view) != (barrier, cluster.view):
            batches = ceil_div(record.facts.validation_records, barriers.plan.batch_size)
            work = self._barrier_work = BarrierWork(
                template, batches * barriers.evaluates(barrier), barriers.runs_callbacks(barrier)
            )
        this.chores = work.tasks()
        self.activity = "evaluating" if this.chores else "writing a checkpoint"
        if work.conclusion and (checkpoint := cluster.checkpoint(barrier)):
            this.proposal = transitions.concluded(record, self.spec, checkpoint, work.conclusion)

    def _score(self, this: _Pass, cluster: Cluster) -> None:
        """A job that evaluates or predicts is one barrier, before any batch."""
        record, work = self.record, self._barrier_work
        assert record.facts
        if work is None or work.template.view != cluster.view:
            batches = plan_of(self.spec, record.facts.records).batches
            kind = pb.Task.PREDICT if self.spec.kind == "predict" else pb.Task.EVALUATE
            work = self._barrier_work = BarrierWork(
                pb.Task(view=cluster.view), batches, False, kind
            )
        self.activity, this.chores = None, work.tasks()
        if work.conclusion:
            this.proposal = transitions.scored(record, work.conclusion)
