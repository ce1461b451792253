"""A worker as a coroutine. Mirrors worker/: inbox, agent, tasks, training, scoring and shards."""

from elasticdl.errors import StorageError, TableStoreBusyError
from elasticdl.job.instances import Role
from elasticdl.job.record import Conclusion, Outcome
from elasticdl.job.snapshot_name import SnapshotName
from elasticdl.rpc import elasticdl_pb2 as pb
from elasticdl.rpc.exchange import Pull, Push
from elasticdl.rpc.master_link import Correspondent
from elasticdl.worker.agent import FINISH_BATCH_SECS, RETRY_SECS
from tests.simulator import model
from tests.simulator.network import LATENCY_SECS, Link, next_beat, send
from tests.simulator.store import Mount
from tests.simulator.world import Process

BUSY_SECS = 0.3
SLOW_FACTOR = 40
STRAGGLER_FACTOR = 5


class OvertakenError(Exception):
    pass


class Call:
    """One request to every shard of a view. Whatever is lost shows as a broken connection."""

    def __init__(self, worker, view, push, pull):
        self.worker, self.view, self.push, self.pull = worker, view, push, pull
        self.servers = [worker.job.servers[address] for address in view.addresses]
        self.replies = {}

    def ask(self, shard):
        worker, server = self.worker, self.servers[shard]
        if server.has_vanished:
            return
        if not (server.is_alive and send(worker, server, server.answer, self, shard)):
            worker.after(LATENCY_SECS, worker.break_call, self, "a shard is out of reach")

    def reply(self, server, shard, reply):
        worker = self.worker
        if not send(server, worker, worker.take_reply, self, shard, reply):
            worker.after(LATENCY_SECS, worker.break_call, self, "a shard is out of reach")


class Worker(Process):
    role = Role.WORKER

    def main(self):
        self.store = Mount(self)
        self.me = Correspondent(self.id, self.incarnation)
        self.link = Link(self, self._report, self._deliver)
        self.is_computing = False
        self._assignment, self._state = pb.Assignment(), pb.WorkerReport()
        self._work = None  # yields seconds of computing, or a Call
        self._call = None
        self._is_cut_off = False
        self._waiting_for = None
        self.link.connect()
        self.after(next_beat(self.world), self._beat)

    def on_sigterm(self):
        self.me.leaving = True
        is_training = self._is_busy and self._state.task.kind == pb.Task.TRAIN
        self.after(FINISH_BATCH_SECS * (is_training and not self.me.failure), self._exit)

    def on_end(self, silently):
        if not silently:
            self.link.hang_up()

    def _exit(self):
        self.link.close()
        self.end("it was asked to leave, or the job is gone")

    def _beat(self):
        if self.link.is_job_gone:
            self.terminate()
        self.link.report_now()
        self.after(next_beat(self.world), self._beat)

    # The inbox

    def _report(self):
        report = pb.WorkerReport(sender=self.me.sender(self._waiting_for))
        report.MergeFrom(self._state)
        return report

    def _deliver(self, assignment):
        if not self.me.is_news(assignment):
            return
        self._assignment = assignment
        if self._is_busy and self._is_revoked:
            self._is_cut_off = True
            self.break_call(self._call, "the master has taken it back")
        self._take_next()

    @property
    def _is_busy(self):
        return self._state.HasField("task") and not self._state.HasField("result")

    @property
    def _is_revoked(self):
        return self._assignment.task.id != self._state.task.id

    def _take_next(self):
        assignment = self._assignment
        if self._work or self.me.failure:
            return
        if self.me.leaving:
            self._exit()
        elif assignment.discovery_file and not self._state.ready:
            self._work = self._build()
        elif assignment.HasField("task") and self._is_revoked:
            self._state.task.CopyFrom(assignment.task)
            self._state.ClearField("result")
            self._is_cut_off = False
            self._work = self._attempt(assignment.task)
        if self._work:
            self._resume()

    def _resume(self, value=None, error=None):
        self.is_computing, self._call, self._waiting_for = False, None, None
        try:
            awaited = self._work.throw(error) if error else self._work.send(value)
        except StopIteration:
            self._work = None
            self.link.report_now()
            self._take_next()
            return
        if isinstance(awaited, Call):
            self._call = awaited
            for shard in range(len(awaited.servers)):
                awaited.ask(shard)
        else:
            self.is_computing = True
            self.after(
                awaited * (SLOW_FACTOR if self.world.now < self.slow_until else 1), self._resume
            )

    # The shards

    def take_reply(self, call, shard, reply):
        if call is not self._call or shard in call.replies:
            return
        if isinstance(reply, TableStoreBusyError):
            self._waiting_for = f"shard {shard}: {reply}"
            self.after(BUSY_SECS, self._ask_again, call, shard)
        elif isinstance(reply, Exception):
            self.break_call(call, f"shard {shard} refused: {reply}")
        else:
            call.replies[shard] = reply
            if len(call.replies) == len(call.servers):
                self._resume(call.replies.values())

    def break_call(self, call, reason):
        if call and call is self._call:
            self._resume(error=OvertakenError(reason))

    def lose_server(self, server):
        if (call := self._call) and server in call.servers:
            self.break_call(call, "a shard is out of reach")

    def _ask_again(self, call, shard):
        if self.me.leaving:
            self.break_call(call, "this worker is leaving")
        elif call is self._call:
            call.ask(shard)

    def _exchange(self, task, push, pull):
        if self._is_cut_off:
            raise OvertakenError("the master has taken it back")
        weights = {}
        replies = yield Call(self, task.view, push, pull)
        for _, part in replies:
            weights |= part or {}
        if push:
            counters = self._state.counters
            counters.batches += 1
            counters.batches_ignored += all(is_ignored for is_ignored, _ in replies)
        return weights

    # The tasks

    def _build(self):
        yield self.world.between(0.01, 0.2)
        self._state.ready = True

    def _attempt(self, task):
        kind, started = pb.Task.Kind.Name(task.kind), self.world.now
        self.log("takes %s: %s [%d, %d)", task.id, kind, task.first_batch, task.end_batch)
        self.world.on_occasion(self)
        try:
            result = (yield from getattr(self, f"_{kind.lower()}")(task)) or pb.TaskResult()
            result.finished, result.seconds = True, self.world.now - started
            self.world.moved_at = self.world.now
            self.log("finishes %s", task.id)
        except OvertakenError as error:
            self.log("gives up %s: %s", task.id, error)
            if not self._is_revoked:
                yield RETRY_SECS
            result = pb.TaskResult()
        except StorageError as error:
            self.log("fails: %s", error)
            self.me.failure = pb.Failure(message=str(error))
            return
        self._state.result.CopyFrom(result)
        self.world.on_occasion(self)

    def _compute_secs(self):
        scenario = self.job.scenario
        secs = scenario.batch_secs * self.world.between(0.5, 1.5)
        if scenario.cores:
            rivals = sum(one.is_computing for one in self.world.processes[Role.WORKER])
            secs *= max(1, (rivals + 1) / scenario.cores)
        secs *= STRAGGLER_FACTOR if self.id in scenario.slow_workers else 1
        self._state.counters.compute_seconds += secs
        return secs

    def _discover(self, task):
        yield self._compute_secs()
        name = str(SnapshotName(0, 0, 0, next(self.world.serials)))
        self.store.write(name, model.initial_file(name))
        return pb.TaskResult(json=self.job.scenario.facts(name).model_dump_json())

    def _train(self, task):
        rate = task.learning_rate if task.HasField("learning_rate") else model.FIRST_RATE
        weights = yield from self._exchange(task, None, Pull({}, True, batch=task.first_batch))
        for number in range(task.first_batch, task.end_batch):
            yield self._compute_secs()
            gradient = model.Gradient(number, model.digest(weights), rate)
            push = Push(number, gradient, gradient.loss)
            is_last = number + 1 == task.end_batch
            pull = None if is_last or self.me.leaving else Pull({}, True, batch=number + 1)
            weights = yield from self._exchange(task, push, pull)
            if not (is_last or pull):
                raise OvertakenError("this worker is leaving")

    def _evaluate(self, task):
        pull = Pull({}, True, barrier=task.barrier)
        yield from self._exchange(task, None, pull)
        yield self._compute_secs()
        weights = yield from self._exchange(task, None, pull)  # a later batch's rows
        state = model.metric_state(weights, task.first_batch, task.end_batch)
        return pb.TaskResult(metric_state=state)

    def _conclude(self, task):
        scenario = self.job.scenario
        metrics = model.metrics_of(task.metric_state) if task.metric_state else None
        conclusion = Conclusion(metrics=metrics)
        epochs, rest = divmod(task.barrier, scenario.batches_per_epoch)
        if scenario.has_callbacks and not rest:
            weights = yield from self._exchange(task, None, Pull({}, True, barrier=task.barrier))
            state = task.callback_state if task.HasField("callback_state") else None
            rate = task.learning_rate if task.HasField("learning_rate") else None
            conclusion = model.conclude(epochs, task.training_loss, metrics, weights, state, rate)
        yield self._compute_secs() / 4
        return pb.TaskResult(json=conclusion.model_dump_json())

    def _export(self, task):
        yield self._compute_secs()
        disk = self.job.disk
        weights = model.read_weights(disk.files, task.checkpoint_files, disk.damaged)
        outcome = Outcome(state="succeeded", weights_sha256=str(model.digest(weights)))
        return pb.TaskResult(json=outcome.model_dump_json())
