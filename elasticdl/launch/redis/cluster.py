"""Forms and repairs a cluster, one step for each look at its nodes."""

import logging
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import NamedTuple

import redis
from redis.backoff import NoBackoff
from redis.retry import Retry

from elasticdl.job.addresses import split_address
from elasticdl.launch.redis.topology import Address, View, next_step

_TIMEOUT_SECS = 1.0
_PROBES_AT_ONCE = 16

log = logging.getLogger(__name__)


class Health(NamedTuple):
    answering: set[str]  # addresses
    reason: str | None  # None once it is one cluster that serves every slot


class ClusterKeeper:
    """It remembers nothing but connections, so a new master carries on where the last stopped."""

    def __init__(self, primaries: int, size: int, password: str | None) -> None:
        self._primaries, self._size, self._password = primaries, size, password
        self._clients: dict[Address, redis.Redis] = {}

    def tend(self, addresses: Sequence[str]) -> Health:
        """`addresses` (IP:PORT) are those of all the nodes that exist."""
        names = {split_address(address): address for address in addresses}
        for address in self._clients.keys() - names.keys():
            self._clients.pop(address).close()
        for address in names.keys() - self._clients.keys():
            self._clients[address] = self._connect(address)
        with ThreadPoolExecutor(_PROBES_AT_ONCE) as threads:
            views = [view for view in threads.map(self._look, names) if view]
        answering = {view.me.address for view in views}
        step = next_step(views, names.keys() - answering, self._primaries, self._size)
        for address, arguments in step.commands:
            try:
                self._clients[address].execute_command("CLUSTER", *arguments)
            except redis.RedisError as error:  # the next look shows what is left to do
                log.info(
                    "Redis node %s refused CLUSTER %s: %s", names[address], arguments[0], error
                )
        return Health({names[address] for address in answering}, step.reason)

    def _connect(self, address: Address) -> redis.Redis:
        return redis.Redis(
            *address,
            password=self._password,
            protocol=2,
            socket_timeout=_TIMEOUT_SECS,
            socket_connect_timeout=_TIMEOUT_SECS,
            retry=Retry(NoBackoff(), 0),
        )

    def _look(self, address: Address) -> View | None:
        try:
            text = self._clients[address].execute_command("CLUSTER", "NODES")
        except redis.RedisError:
            return None
        return View.parse(address, text.decode())
