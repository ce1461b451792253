"""The training loop: one call to each shard per batch, with this push and the next pull."""

import logging
from dataclasses import replace
from functools import partial
from time import perf_counter
from typing import Any

from elasticdl.job.mode import Mode
from elasticdl.job.tensors import Ids, Rows, Weights
from elasticdl.rpc import elasticdl_pb2 as pb
from elasticdl.rpc.exchange import Pull, Push
from elasticdl.worker.inbox import Inbox, OvertakenError
from elasticdl.worker.shards import Shards
from elasticdl.worker.workshop import Workshop, naming

log = logging.getLogger(__name__)


def train(task: pb.Task, workshop: Workshop, shards: Shards, inbox: Inbox) -> None:
    """No weights are pulled ahead: a batch sees all that was pushed before it by this worker."""
    replica, batches = workshop.replica, workshop.training
    assert batches
    plan = batches.plan
    learning_rate = task.learning_rate if task.HasField("learning_rate") else None
    # A synchronous task lies within one step, so its dense weights do not change.
    settings, log_every = workshop.spec.settings, workshop.spec.log_loss_steps
    pull_every = 0 if settings.synchronous else settings.get_model_steps

    def place(number: int) -> str:
        return f"Batch {number} (epoch {plan.epoch_of(number) + 1})"

    def prepare(number: int) -> tuple[Any, int]:
        if number >= task.end_batch:
            return None, 0
        with naming(place(number)):
            records = batches.read(number, task.end_batch)
            batch = replica.prepare(records.columns, Mode.TRAINING, number, records.locate)
        return batch, records.count

    def fetch_rows(number: int, ids: Ids) -> Rows:
        return shards.pull(Pull(ids, dense=False, batch=number)).rows

    def lasting(weights: Weights) -> Weights:
        """Dense weights that serve several batches cannot stay borrowed."""
        if pull_every == 1:
            return weights
        return replace(weights, dense=weights.dense.copy(), state=weights.state.copy())

    started = perf_counter()
    batch, count = prepare(task.first_batch)
    request = shards.send(None, Pull(batch.ids, dense=True, batch=task.first_batch))
    following, following_count = prepare(task.first_batch + 1)
    read = perf_counter()
    pulled = shards.receive(request).weights
    assert pulled
    weights = lasting(pulled)
    inbox.count(read_seconds=read - started, pull_seconds=perf_counter() - read)

    for number in range(task.first_batch, task.end_batch):
        started = perf_counter()
        with naming(place(number)):
            gradients, loss = replica.train(
                batch,
                weights,
                step=plan.step_of(number),
                learning_rate=learning_rate,
                fetch_rows=partial(fetch_rows, number),
            )
        computed = perf_counter()
        goes_on = following is not None and not inbox.me.leaving
        pulls_dense = pull_every > 0 and (number + 1 - task.first_batch) % pull_every == 0
        pull = Pull(following.ids, pulls_dense, batch=number + 1) if goes_on else None
        request = shards.send(Push(number, gradients, float(loss)), pull)
        sent = perf_counter()
        upcoming = prepare(number + 2) if goes_on else (None, 0)  # while the shards work
        read = perf_counter()
        reply = shards.receive(request)
        inbox.count(
            batches=1,
            records=count,
            records_dropped=batch.dropped,
            batches_ignored=reply.push_ignored,
            loss_sum=float(loss) * gradients.records,
            compute_seconds=computed - started,
            read_seconds=read - sent,
            push_seconds=sent - computed,
            pull_seconds=perf_counter() - read,
        )
        if log_every and plan.step_of(number) % log_every == 0:
            log.info("Loss is %g at step %d", loss, plan.step_of(number))
        if following is None:
            return
        if reply.weights is None:
            raise OvertakenError("this worker is leaving")
        inbox.check()
        pulled = reply.weights
        weights = lasting(pulled) if pulls_dense else replace(weights, rows=pulled.rows)
        (batch, count), (following, following_count) = (following, following_count), upcoming
