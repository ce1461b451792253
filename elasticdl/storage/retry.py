"""Riding out an object store's outage, and saying so."""

import logging
import math
import random
import time
from collections.abc import Callable
from dataclasses import dataclass
from typing import TypeVar

from elasticdl.errors import StorageError

PATIENCE_SECS = 120.0
_SLOW_SECS = 5.0

_log = logging.getLogger(__name__)
T = TypeVar("T")


@dataclass
class _Request:
    action: str
    started: float
    failure: str | None = None


_in_flight: dict[int, _Request] = {}


def waiting_reason() -> str | None:
    """Why this process is waiting for an object store, or None if it is not."""
    for request in _in_flight.copy().values():
        if request.failure:
            return f"retrying to {request.action}: {request.failure}"
        if time.monotonic() - request.started > _SLOW_SECS:
            return f"waiting for the object store to {request.action}"
    return None


def retried(
    action: str,
    attempt: Callable[[], T],
    is_transient: Callable[[Exception], bool],
    patience_secs: float,
) -> T:
    """Repeats `attempt` while it fails transiently. `action` reads like "read s3://a/b"."""
    request = _Request(action, time.monotonic())
    _in_flight[id(request)] = request
    delay_secs, deadline = 0.1, math.inf
    try:
        while True:
            try:
                return attempt()
            except Exception as error:
                if not is_transient(error):
                    raise
                failure = str(error) or type(error).__name__
                # From the first failure, since one slow attempt may outlast our patience.
                deadline = min(deadline, time.monotonic() + patience_secs)
                if time.monotonic() > deadline:
                    raise StorageError(
                        f"Cannot {action}, after trying for {patience_secs:.0f} s: {failure}. "
                        "Check that the store is up and reachable, then run the command again."
                    ) from error
                if request.failure is None:
                    _log.warning(
                        "Cannot %s (%s). Retrying for up to %.0f s.", action, failure, patience_secs
                    )
                request.failure = failure
            time.sleep(delay_secs * random.uniform(0.5, 1))
            delay_secs = min(delay_secs * 2, 2.0)
    finally:
        del _in_flight[id(request)]
