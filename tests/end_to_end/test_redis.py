"""Real jobs whose tables are in Redis, behind a cache far smaller than they are."""

import os
import signal

import numpy as np
import psutil
import pytest
import redis

import elasticdl as api
from tests.end_to_end import faults
from tests.end_to_end.clicks import write_clicks
from tests.end_to_end.counting import Counting
from tests.end_to_end.harness import MODELS, elasticdl, pids_of, wait_until
from tests.servers.redis import PASSWORD, Cluster, client_of

pytestmark = pytest.mark.slow

WITH_PASSWORD = {"ELASTICDL_REDIS_PASSWORD": PASSWORD}


@pytest.fixture
def password_file(tmp_path):
    (tmp_path / "password").write_text(f"{PASSWORD}\n")
    return tmp_path / "password"


def client_at(pid):
    sockets = psutil.Process(pid).net_connections()
    return client_of(min(each.laddr.port for each in sockets if each.status == "LISTEN"))


def publication(run, node):
    """Waits until a node has taken more rows."""

    def scripts():
        return node.info("commandstats").get("cmdstat_hset", {}).get("calls", 0)

    before = scripts()
    wait_until(lambda: scripts() > before, "rows to reach Redis", run.explain)


def kill_servers_in_mid_write(run, cluster):
    """One node holds back their writes, so that only the others have the new snapshot."""
    servers, held = run.ready("ps", 2), cluster.primaries[0].client
    held.client_pause(60_000, all=False)
    try:
        wait_until(lambda: held.info("clients")["blocked_clients"], "a write", run.explain)
        for pid in servers:
            os.kill(pid, signal.SIGKILL)
    finally:
        held.client_unpause()
    run.until(lambda s: len(set(pids_of(s, "ps")) - set(servers)) == 2, "new servers")


def hurt_an_existing_cluster(run, cluster, name):
    primary = cluster.primaries[0]  # the one that the job's URL names
    publication(run, primary.client)
    replica = cluster.cut_off_replica(primary)
    publication(run, primary.client)
    assert cluster.fail_over(primary, replica) > 0
    publication(run, replica.client)

    source, target, _ = cluster.primaries
    with cluster.migrating(source, target, name):
        publication(run, source.client)
        wait_until(lambda: "errorstat_ASK" in source.client.info("errorstats"), "a redirection")

    ports = [primary.port, *(node.port for node in cluster.nodes)][: cluster.size]
    cluster.kill(*cluster.nodes)
    run.until(lambda status: "is not available" in (status.reason or ""), "the outage to show")
    for port in ports:
        cluster.start(port)
    cluster.heal()
    publication(run, cluster.primaries[0].client)
    kill_servers_in_mid_write(run, cluster)
    run.progress()


def test_counting_through_the_faults_of_the_jobs_own_cluster(jobs, tmp_path, password_file):
    counting = Counting(tmp_path, records=4096, batch_size=8)
    run = counting.start(
        jobs,
        embedding_store="redis",
        embedding_cache="16Ki",
        redis_replicas=1,
        redis_password_file=password_file,
        num_workers=2,
    )
    nodes = run.ready("redis", 6)
    assert not any(PASSWORD in " ".join(each.cmdline()) for each in run.processes())
    primary = next(pid for pid in nodes if client_at(pid).role()[0] == b"master")
    publication(run, client_at(primary))
    os.kill(primary, signal.SIGKILL)
    run.until(lambda s: s.accounting.failures_survived.get("redis"), "the loss to be noticed")
    run.kill("master")
    run.ready("redis", 6)
    run.progress()
    faults.freeze_until_replaced(run, "redis")
    run.ready("redis", 6)
    faults.kill_together(run, ["redis"])
    run.ready("redis", 6)
    run.progress()

    status = counting.finish(run)
    assert status.accounting.failures_survived["redis"] >= 7
    assert status.tables["rows"].rows > counting.records * 0.9
    assert status.tables["rows"].cache_hit_rate < 0.5
    assert PASSWORD not in run.logs()


@pytest.mark.soak
def test_counting_through_the_faults_of_an_existing_cluster_which_then_serves(jobs, tmp_path):
    counting = Counting(tmp_path, records=4096, batch_size=8)
    with Cluster() as cluster:
        flags = {"embedding_store": cluster.url, "embedding_cache": "16Ki", "job_name": "counts"}
        flags = counting.flags(num_workers=2, **flags)
        run = jobs.train(counting.model, environment=WITH_PASSWORD, **flags)
        run.progress()
        hurt_an_existing_cluster(run, cluster, "counts")
        counting.finish(run)

        with api.RedisTables(cluster.url, "counts", password=PASSWORD) as tables:
            assert (tables.lookup("rows", np.arange(counting.records)) == counting.epochs).all()
        with pytest.MonkeyPatch.context() as patch:
            patch.setenv("ELASTICDL_REDIS_PASSWORD", PASSWORD)
            assert elasticdl("delete", run.job_dir).returncode == 0
        assert not any(node.client.dbsize() for node in cluster.primaries)


@pytest.mark.soak
def test_both_stores_give_the_same_bits(jobs, tmp_path, password_file):
    """The model has a string table, admission, expiry, and a best epoch that is not the last."""
    controls = tmp_path / "controls"
    controls.mkdir()
    flags = {
        "training_data": write_clicks(tmp_path / "train.parquet", 301 * 8 + 3),
        "validation_data": write_clicks(tmp_path / "test.parquet", 100, seed=1),
        "model_params": f"controls={str(controls)!r}",
        "minibatch_size": 8,
        "num_epochs": 3,
        "grads_to_wait": 4,
    }
    calm = jobs.train(MODELS / "sparse.py", num_workers=1, **flags)
    expected = calm.finish().weights_sha256

    (controls / "slow").touch()
    with Cluster() as cluster:
        flags |= {"embedding_cache": "32Ki", "redis_password_file": password_file, "num_ps": 2}
        run = jobs.train(
            MODELS / "sparse.py", embedding_store=cluster.url, job_name="bits", **flags
        )
        run.progress()
        run.until(lambda s: 0 < (s.tables["pairs"].cache_hit_rate or 1) < 1, "misses")
        hurt_an_existing_cluster(run, cluster, "bits")
        run.scale(num_ps=1)
        (controls / "slow").unlink()
        status = run.finish()
        assert (status.weights_sha256, status.num_ps) == (expected, 1)

        best, *_, last = api.checkpoints(run.job_dir)
        with api.RedisTables(cluster.url, "bits", password=PASSWORD) as tables:
            for name in ("pairs", "items"):
                ids, vectors = best.table(name)
                np.testing.assert_array_equal(tables.lookup(name, ids), vectors)
                assert not np.array_equal(last.table(name)[1], vectors)


def test_a_job_moves_between_the_stores_and_its_nodes_end_with_it(jobs, tmp_path):
    counting = Counting(tmp_path, records=2048, batch_size=8)
    run = counting.start(
        jobs, embedding_store="redis", embedding_cache="16Ki", num_workers=1, listen="127.0.0.1:0"
    )
    nodes = run.ready("redis", 3)
    run.progress()
    with pytest.raises(redis.ConnectionError) as refusal:
        client_at(nodes[0]).ping()
    assert refusal.type is not redis.AuthenticationError  # --listen brings TLS, so no login
    supervisor = next(each for each in run.processes() if run.job.job_dir in each.cmdline())
    supervisor.kill()
    run.client.kill()
    wait_until(lambda: not run.processes(), "every process to end", run.explain)

    resumed = jobs.resume(run, embedding_store="memory")
    status = counting.finish(resumed)
    assert status.tables["rows"].cache_hit_rate is None


def test_a_model_without_tables_starts_no_node(jobs, tmp_path):
    run = jobs.train(
        MODELS / "sparse.py",
        training_data=write_clicks(tmp_path / "train.parquet", 64),
        model_params="tables=False",
        embedding_store="redis",
        num_workers=1,
    )
    run.finish()
    assert "redis" not in run.output


def test_a_cache_too_small_for_a_synchronous_step_fails_the_job(jobs, tmp_path):
    counting = Counting(tmp_path, records=256, batch_size=16)
    flags = {"grads_to_wait": 8, "num_workers": 1, "num_ps": 1}
    run = counting.start(jobs, embedding_store="redis", embedding_cache="4Ki", **flags)
    counting.hurry()
    assert "Raise --embedding-cache" in run.finish(1).reason
