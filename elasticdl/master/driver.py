"""The master's I/O: it feeds the coordinator and the reconciler, and does what they decide."""

import asyncio
import logging
import time
from collections.abc import Callable, Sequence

from elasticdl import storage
from elasticdl.checkpoint.log import ReplacedError
from elasticdl.errors import ElasticDLError, StorageError
from elasticdl.job import snapshot_name
from elasticdl.job.instances import Instance, Role
from elasticdl.job.record import JobRecord, Outcome
from elasticdl.job.status import Status
from elasticdl.launch.launcher import Launcher, LauncherError
from elasticdl.launch.redis.access import password_of
from elasticdl.launch.role_process import RoleProcess
from elasticdl.master import transitions
from elasticdl.master.autoscaler import Autoscaler
from elasticdl.master.coordinator import Coordinator
from elasticdl.master.garbage import Sweep
from elasticdl.master.guests import Guests
from elasticdl.master.meter import Meter
from elasticdl.master.reconciler import Reconciler, Start, Stop
from elasticdl.master.redis_watch import RedisWatch
from elasticdl.master.service import MasterService, Signal
from elasticdl.master.status_report import Fleet, StatusReporter, tally_of

TICK_SECS = 0.1
PAUSE_SECS = 0.5  # a tick this late means that the master itself stood still
DECIDE_SHARE = 0.2  # of one core, at most, however many reports come
CHEAP_SECS = 0.002
LIST_SECS = 0.5
BRISK_LIST_SECS = 0.04  # for a moment after a process has gone quiet or been asked to stop
SHOW_SECS = 0.25
PUBLISH_SECS = 1.0
STORE_SECS = 5.0  # at most, that news of a loss is held back for a slow job directory
SWEEP_SECS = 5.0

log = logging.getLogger(__name__)

Observer = Callable[[Status], None]  # may block; gets a status each second, and the last one


class Driver:
    def __init__(
        self,
        process: RoleProcess,
        service: MasterService,
        launcher: Launcher,
        observers: Sequence[Observer],
        clock: Callable[[], float],
    ) -> None:
        """Claims the master's role, so it blocks."""
        self._process, self._service, self._launcher = process, service, launcher
        self._observers, self._clock = observers, clock
        self._log = process.directory.master_log()
        self._reconciler = Reconciler()
        self._fleet = Fleet()
        self._redis = RedisWatch(
            process.spec, password_of(process.spec, process.credentials), clock
        )
        self._is_over = Signal()
        self._ticked_at = clock()

        before, earlier = self._log.newest(), process.directory.status()
        record = self._log.claim(
            lambda newest: transitions.claimed(newest, process.spec), process.incarnation
        )
        tally = max(
            [record.tally, *([tally_of(earlier.accounting)] if earlier else [])],
            key=lambda tally: tally.seconds_run,
        )
        meter = Meter(tally, earlier.events if earlier else (), clock(), record.run)
        self._logged_event = meter.events[-1].number if meter.events else 0
        if before and before.run == record.run and not before.outcome:
            meter.lose(Role.MASTER, None, "a new one has taken over", clock())
        elif before and before.run != record.run:
            meter.note("run", "resuming from the job directory", clock())
        self.coordinator = Coordinator(process.spec, record, meter)
        self.guests = Guests(meter, record.generation)
        self._autoscaler = Autoscaler(self.coordinator, self._reconciler)
        self._reporter = StatusReporter(self.coordinator, earlier)
        self._status = self._reporter.current(self._fleet, self._now())
        self._storing = asyncio.Lock()

    async def run(self) -> Status:
        """Returns the job's last status, or raises ReplacedError."""
        self._service.open(self.coordinator)
        try:
            async with asyncio.TaskGroup() as self._tasks:
                loops = [self._decide(), self._show(), self._sweep(), self._redis.run()]
                running = [self._tasks.create_task(loop) for loop in loops]
                self._tasks.create_task(self._publish())
                await self._reconcile()
                self._is_over.set()
                for task in running:
                    task.cancel()
        except ExceptionGroup as errors:
            raise errors.exceptions[0] from None
        status = self._reporter.final(self._clock())
        self._log_events(status)
        if status.state == "succeeded":
            await asyncio.to_thread(self._delete, Sweep.after_success(self.coordinator.record))
        await asyncio.to_thread(self._require_role)
        recorders = (*self._observers, self._process.directory.write_status, self._launcher.publish)
        await asyncio.to_thread(_tell, status, *recorders)
        return status

    def _now(self) -> float:
        now = self._clock()
        if (pause := now - self._ticked_at) > PAUSE_SECS:
            self.coordinator.dispatcher.workers.excuse(pause, now)
            self.coordinator.shards.hosts.excuse(pause, now)
            self._reconciler.excuse(pause)
        self._ticked_at = now
        return now

    async def _decide(self) -> None:
        while True:
            started = time.thread_time()
            decisions = self.coordinator.decide(self._now())
            self._service.send(decisions)
            self._autoscaler.tick(self._now())
            if decisions.proposal:
                self._tasks.create_task(self._commit(decisions.proposal))
            if (cost := time.thread_time() - started) > CHEAP_SECS:
                await asyncio.sleep(min(cost / DECIDE_SHARE - cost, TICK_SECS))
            await self._service.has_news.wait(TICK_SECS)

    async def _commit(self, record: JobRecord) -> None:
        try:
            await asyncio.to_thread(self._log.append, record)
        except StorageError as error:
            log.error("%s", error)
            self.coordinator.commit_failed(str(error))
        else:
            self.coordinator.committed(record, self._now())
        self._service.has_news.set()
        if self.coordinator.record.outcome:
            self._service.lost_contact.set()

    async def _reconcile(self) -> None:
        """Returns once the job has an outcome and no process is left."""
        coordinator, progress, brisk_until = self.coordinator, 0, 0.0
        while True:
            if coordinator.meter.progress != progress:
                progress = coordinator.meter.progress
                self._reconciler.note_progress()
            try:
                instances = await asyncio.to_thread(self._launcher.list)
                if coordinator.record.outcome and all(i.role == Role.MASTER for i in instances):
                    return
                await self._make_up(instances)
                self._fleet.trouble = None
            except LauncherError as error:
                self._fleet.trouble = str(error)
                coordinator.meter.note("launcher", str(error), self._now())
                await asyncio.sleep(LIST_SECS)
            is_brisk = self._clock() < brisk_until or coordinator.record.outcome
            if await self._service.lost_contact.wait(BRISK_LIST_SECS if is_brisk else LIST_SECS):
                brisk_until = self._clock() + LIST_SECS

    async def _make_up(self, instances: Sequence[Instance]) -> None:
        coordinator, now = self.coordinator, self._now()
        self._redis.see(instances)
        coordinator.shards.redis_nodes = self._redis.addresses
        self._fleet.redis_ready, self._fleet.redis_trouble = self._redis.ready, self._redis.reason
        wanted = coordinator.wanted() | self._redis.wanted(coordinator.record, instances)
        sightings = coordinator.sightings(now) | self._redis.sightings()
        verdict = self._reconciler.reconcile(instances, wanted, sightings, now)
        self._fleet.instances = [*instances, *self.guests.instances(now)]
        self._fleet.stopping = set(self._reconciler.stopping)
        self._fleet.refusal = self.guests.refusal
        for instance, reason in verdict.lost:
            coordinator.meter.lose(instance.role, instance.id, reason, now)
        if verdict.failure:
            coordinator.end(Outcome(state="failed", reason=verdict.failure))
        if verdict.actions:
            await asyncio.to_thread(self._carry_out, verdict.actions)

    def _carry_out(self, actions: Sequence[Start | Stop]) -> None:
        """One refusal, such as a quota's, does not hold up the other actions."""
        self._require_role()
        refusals: dict[Role, LauncherError] = {}
        for action in actions:
            try:
                if isinstance(action, Stop):
                    self._launcher.stop(action.role, action.id, force=action.force)
                elif action.role not in refusals:
                    self._launcher.start(action.role, action.id, action.memory_factor)
            except LauncherError as error:
                refusals[action.role] = error
        if refusals:
            raise next(iter(refusals.values()))

    def _require_role(self) -> None:
        try:
            is_held = self._log.is_held()
        except StorageError:
            return  # nobody can have claimed the role through a store that is down
        if not is_held:
            raise ReplacedError("another master has taken over, or the job has been deleted")

    async def _show(self) -> None:
        while True:
            status = self._reporter.current(self._fleet, self._now())
            if waiting := storage.waiting_reason():
                status = status.replace(reason=f"master: {waiting}")
            self._status, shown = status, self._service.status
            if status.accounting.failures_survived != shown.accounting.failures_survived:
                # Stored first, or the next master would forget a loss that the user has seen.
                storing = self._tasks.create_task(self._store())
                await asyncio.wait([storing], timeout=0 if waiting else STORE_SECS)
            self._service.show(status)
            self._log_events(status)
            await asyncio.sleep(SHOW_SECS)

    def _log_events(self, status: Status) -> None:
        for event in status.events:
            if event.number > self._logged_event:
                self._logged_event = event.number
                log.info("%s", event.text)

    async def _publish(self) -> None:
        """Not cancelled, because a write in flight could land on top of the last status."""
        while True:
            status = await self._store()
            await asyncio.to_thread(self._require_role)  # the write may have taken long
            await asyncio.to_thread(_tell, status, *self._observers, self._launcher.publish)
            if await self._is_over.wait(PUBLISH_SECS):
                return

    async def _store(self) -> Status:
        """Writes the newest status to the job directory, and returns it."""
        async with self._storing:
            await asyncio.to_thread(self._require_role)
            status = self._status
            await asyncio.to_thread(_tell, status, self._process.directory.write_status)
        return status

    async def _sweep(self) -> None:
        last = None
        while True:
            await asyncio.sleep(SWEEP_SECS)
            if (sweep := self.coordinator.sweep()) and sweep != last:
                last = sweep
                await asyncio.to_thread(self._delete, sweep)

    def _delete(self, sweep: Sweep) -> None:
        self._require_role()  # or the sweep may not know of a successor's checkpoints
        store = self._process.directory.store
        try:
            for name in sweep.garbage(store.list(snapshot_name.FOLDER)):
                store.delete(name)
            store.discard_abandoned_writes()
        except StorageError as error:
            log.warning("Cannot delete old snapshots: %s", error)


def _tell(status: Status, *recorders: Observer) -> None:
    for recorder in recorders:
        try:
            recorder(status)
        except (ElasticDLError, OSError) as error:
            log.warning("Cannot record the status: %s", error)
