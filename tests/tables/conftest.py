import itertools
import secrets

import pytest

from elasticdl.tables import redis_keys
from elasticdl.tables.redis_settings import RedisSettings
from tests.servers.redis import PASSWORD, Server
from tests.tables.rig import Rig


@pytest.fixture
def new_rig(tmp_path):
    rigs, numbers = [], itertools.count()

    def make(model, **options):
        rigs.append(Rig(tmp_path / str(next(numbers)), model, **options))
        return rigs[-1]

    yield make
    for rig in rigs:
        rig.close()


@pytest.fixture(params=["scripts", "transactions"])
def either_writing(request, monkeypatch):
    """These tests' chunks are small, and would never be written as large ones are."""
    if request.param == "transactions":
        monkeypatch.setattr(redis_keys, "_MAX_SCRIPTED_ROWS", 0)


@pytest.fixture(scope="module")
def shared_redis():
    with Server() as server:
        yield server


@pytest.fixture
def redis_rig(new_rig, request):
    """Like `new_rig`, with a job name of its own. `on` is a Server or a Cluster."""

    def make(model, on=None, cache_bytes=80_000, settings=None, **options):
        on = on or request.getfixturevalue("shared_redis")
        place = {"url": on.url} if isinstance(on, Server) else {"addresses": on.addresses}
        fields = {"job_name": secrets.token_hex(4), "password": PASSWORD, **place}
        redis = RedisSettings(cache_bytes=cache_bytes, **fields | (settings or {}))
        return new_rig(model, redis=redis, **options)

    return make
