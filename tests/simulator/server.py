"""A real ShardHost in a simulated process. Mirrors ps/server.py."""

from functools import partial

from elasticdl.errors import ElasticDLError, TableStoreBusyError
from elasticdl.job.instances import Role
from elasticdl.ps.host import ShardHost
from elasticdl.ps.server import LEAVE_WITHOUT_MASTER_SECS
from elasticdl.ps.shard import RefusedError
from elasticdl.rpc.master_link import Correspondent
from tests.simulator.network import BEAT_SECS, LATENCY_SECS, Link, next_beat
from tests.simulator.store import Mount
from tests.simulator.weights import Archive
from tests.simulator.world import Process


class Server(Process):
    role = Role.PS

    def main(self):
        self.store = Mount(self)
        me = Correspondent(self.id, self.incarnation)
        self.host = ShardHost(self.spec, me, self.incarnation, partial(Archive, self))
        self.link = Link(self, self._report, self._direct)
        self.has_vanished = False
        self.job.servers[self.incarnation] = self
        self.link.connect()
        self.after(next_beat(self.world), self._beat)

    def on_sigterm(self):
        self.host.leave()
        self.link.report_now()
        self._tick()

    def on_end(self, silently):
        self.has_vanished = silently
        if not silently:
            self.link.hang_up()
            for worker in self.world.processes[Role.WORKER]:
                worker.after(2 * LATENCY_SECS, worker.lose_server, self)

    def answer(self, call, shard):
        host, push, pull = self.host, call.push, call.pull
        era, generation = call.view.era, call.view.generations[shard]
        try:
            tenure = host.tenure_for(era, generation)
            if pull:
                tenure.numbers.prefetch(training=pull.batch is not None)
            reply = _, weights = host.exchange(era, generation, push, pull)
        except (RefusedError, TableStoreBusyError) as error:
            reply = error
            if isinstance(error, TableStoreBusyError):
                self._tick()
            elif pull and pull.batch is None:
                self.world.fired["evaluation refused"] += 1
        else:
            self.job.referee.served(tenure, call, shard, weights)
            if push and tenure.shard.has_whole_step:
                self.link.report_now()
            is_awaited = tenure.shard.ledger.prefix == tenure.directive.snapshot_at
            if is_awaited or tenure.numbers.wants_snapshot:
                self._tick()
        call.reply(self, shard, reply)

    def rebuild_rows(self):
        if (tenure := self.host.tenure) and tenure.numbers:
            self._attempt(tenure, tenure.numbers.rebuild)

    def _beat(self):
        self._tick()
        self.link.report_now()
        self.after(next_beat(self.world), self._beat)

    def _tick(self):
        host = self.host
        for tenure, chore in host.chores(self.world.now):
            self.log("starts a %s in era %d, shard %d", chore.name, tenure.era, tenure.index)
            if chore.name == "publish" and not self.job.scenario.cache_updates:
                tenure.finish(chore, chore.run())  # it has nothing to do
                continue
            self.after(self.io_secs(), self._run, tenure, chore)
            self.world.on_occasion(self)
            if chore.name == "snapshot":  # the only start that shows in a report
                self.link.report_now()
        reason = host.exit_reason
        is_alone = self.link.seconds_without_master > LEAVE_WITHOUT_MASTER_SECS
        if host.me.leaving and self.spec.settings.synchronous and is_alone:
            reason = "there is no master to record a cut"
        if reason := reason or (self.link.is_job_gone and "the job is gone"):
            self.job.referee.exiting(self, reason)
            self.link.close()
            self.end(reason)

    def _run(self, tenure, chore):
        if chore.name == "publish" and self.job.is_redis_down:
            self.after(BEAT_SECS, self._run, tenure, chore)
        else:
            self._attempt(
                tenure, lambda: self.after(self.io_secs(), self._finish, tenure, chore, chore.run())
            )

    def _finish(self, tenure, chore, result):
        tenure.finish(chore, result)
        if chore.name in ("claim", "restore", "commit"):
            self.link.report_now()
        self._tick()

    def _attempt(self, tenure, action):
        try:
            action()
        except ElasticDLError as error:
            self.log("fails: %s", error)
            self.host.chore_failed(tenure, error)
            self.link.report_now()
            self._tick()

    def _direct(self, directive):
        self.host.direct(directive)
        self.link.report_now()
        self._tick()

    def _report(self):
        weights = self.host.tenure and self.host.tenure.numbers
        return self.host.report(weights.waiting_reason if weights else None)
