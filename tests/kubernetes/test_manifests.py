"""From flags to manifests, with no cluster."""

import json
import os
import socket
import subprocess
import sys

import pytest
import yaml

import elasticdl
from elasticdl.client.kubernetes.preflight import MASTER_NEEDS, USER_NEEDS
from elasticdl.job.addresses import split_address
from elasticdl.job.instances import Role
from elasticdl.launch.kubernetes.manifests import container_of, master_job, role_pod
from elasticdl.launch.kubernetes.names import CONTAINER
from elasticdl.launch.kubernetes.pods import instance_of
from elasticdl.launch.kubernetes.submission import Submission
from elasticdl.launch.redis.node import DEFAULT_PORT
from tests.jobs.counting import Counting
from tests.kubernetes.own_cluster import ROOT

FLAGS = {
    "training_data": "/data/records.parquet",
    "image_name": "registry.example/elasticdl:1",
    "volume": "claim_name=data,mount_path=/data",
    "job_name": "job",
}


def submission_in(file):
    data = next(yaml.safe_load_all(file.read_text()))["data"]
    return Submission.from_data(data, "run")


@pytest.fixture
def write(tmp_path):
    def write(model=Counting.model, **flags):
        elasticdl.train(model, **FLAGS | flags, yaml=tmp_path / "job.yaml", quiet=True)
        return submission_in(tmp_path / "job.yaml")

    return write


def pod_of(submission, role):
    return role_pod(submission.placement.pods[role], submission.spec, role, 3, "the-masters")


def test_the_flags_reach_the_pods(write):
    submission = write(
        worker_resource_request="cpu=1.5,memory=4Gi,gpu=1",
        worker_resource_limit="memory=8Gi",
        worker_image="gpu:1",
        master_resource_request="cpu=200m,memory=300Mi",
        ps_resource_request="cpu=2,memory=5Gi",
        redis_resource_request="cpu=3,memory=6Gi",
        master_pod_priority="highest",
        ps_pod_priority="high",
        redis_pod_priority="higher",
        volume="claim_name=data,mount_path=/data;claim_name=data,mount_path=/more,sub_path=a",
        envs="COLUMNS=a,b,PRICE=$(five)",
        env_secret="s3",
        node_selector="pool=spot",
        tolerations="spot=true:NoSchedule,gpu",
    )
    worker, server = pod_of(submission, Role.WORKER), pod_of(submission, Role.PS)
    container = container_of(worker)
    assert worker["metadata"]["name"] == "elasticdl-job-worker-3"
    assert container["resources"] == {
        "requests": {"cpu": "1.5", "memory": "4Gi", "nvidia.com/gpu": "1"},
        "limits": {"cpu": "1.5", "memory": "8Gi", "nvidia.com/gpu": "1"},
    }
    assert (container["image"], container_of(server)["image"]) == ("gpu:1", "the-masters")
    variables = {one["name"]: one.get("value") for one in container["env"]}
    assert (variables["COLUMNS"], variables["PRICE"]) == ("a,b", "$$(five)")
    assert container["envFrom"] == [{"secretRef": {"name": "s3"}}]
    assert sum("persistentVolumeClaim" in one for one in worker["spec"]["volumes"]) == 1
    assert worker["spec"]["nodeSelector"] == {"pool": "spot"}
    assert worker["spec"]["tolerations"] == [
        {"key": "spot", "value": "true", "effect": "NoSchedule", "operator": "Equal"},
        {"key": "gpu", "operator": "Exists"},
    ]
    for pod, priority, requests in [
        (master_job(submission)["spec"]["template"], "highest", {"cpu": "200m", "memory": "300Mi"}),
        (server, "high", {"cpu": "2", "memory": "5Gi"}),
        (pod_of(submission, Role.REDIS), "higher", {"cpu": "3", "memory": "6Gi"}),
    ]:
        assert pod["spec"]["priorityClassName"] == priority
        assert container_of(pod)["resources"]["requests"] == requests
    assert "priorityClassName" not in worker["spec"]
    assert submission.spec.job_dir == "/data/elasticdl/job"


@pytest.mark.parametrize("host", ["127.0.0.1", "::1"])
def test_a_redis_pods_address_can_be_read_back(write, host):
    pod = pod_of(write(), Role.REDIS) | {"status": {"phase": "Running", "podIP": host}}
    pod["status"]["containerStatuses"] = [{"name": CONTAINER, "state": {"running": {}}}]
    assert split_address(instance_of(pod).address) == (host, DEFAULT_PORT)


def test_a_worker_with_no_cpu_limit_counts_its_request_and_not_the_nodes_cores(write):
    variables = container_of(pod_of(write(), Role.WORKER))["env"]
    assert {"resourceFieldRef": {"resource": "requests.cpu"}} in [
        one.get("valueFrom") for one in variables
    ]


def test_a_pod_template_and_a_cluster_spec_change_the_pods_but_not_their_wiring(write, tmp_path):
    (tmp_path / "pods.yaml").write_text(
        "spec: {securityContext: {runAsUser: null}, automountServiceAccountToken: true}\n---\n"
        "metadata: {labels: {elasticdl-replica-type: worker}, annotations: {a: b}}\n"
        "spec: {containers: [{workingDir: /model_zoo}, {name: sidecar, image: proxy}]}\n"
    )
    (tmp_path / "spec.py").write_text(
        "class Cluster:\n"
        "    def with_pod(self, pod):\n"
        "        pod.spec.scheduler_name = pod.metadata.labels['elasticdl-replica-type']\n"
        "        return pod\n"
        "    def with_service(self, service):\n"
        "        service.metadata.annotations = {'mesh': 'off'}\n"
        "        return service\n"
        "cluster = Cluster()\n"
    )
    submission = write(pod_template=tmp_path / "pods.yaml", cluster_spec=tmp_path / "spec.py")
    worker, server = pod_of(submission, Role.WORKER), pod_of(submission, Role.PS)
    assert container_of(worker)["workingDir"] == "/model_zoo"
    assert [len(pod["spec"]["containers"]) for pod in (worker, server)] == [2, 1]
    assert worker["metadata"]["annotations"] == {"a": "b"}
    assert worker["metadata"]["name"] == "elasticdl-job-worker-3"
    assert "runAsUser" not in server["spec"]["securityContext"]
    assert server["spec"]["schedulerName"] == "ps"
    assert server["spec"]["automountServiceAccountToken"] is False
    assert "mesh: 'off'" in (tmp_path / "job.yaml").read_text()


def test_the_code_travels_unchanged(write, tmp_path):
    sources = {
        "a/__init__.py": "",
        "a/model.py": "from a import b\n",
        "a/b.py": "  # ü: $(x) \n\t\n'''\n---\n\x85'''",
    }
    (tmp_path / "a").mkdir()
    for name, text in sources.items():
        (tmp_path / name).write_text(text)
    assert write(None, model_zoo=tmp_path, model_def="a.model.build").code.sources == sources


@pytest.mark.parametrize(
    ("flags", "words"),
    [
        ({"job_name": "My_Job"}, "small letters"),
        ({"job_name": "a" * 39}, "up to 38"),
        ({"namespace": "a/b"}, "--namespace has"),
        ({"image_name": None}, "--image-name is missing"),
        ({"worker_resource_request": "memory=4 GB"}, "memory=512Mi"),
        ({"worker_resource_request": "memory=512m"}, "memory=512Mi"),
        ({"ps_resource_limit": "ram=1Gi"}, "--ps-resource-limit takes cpu"),
        ({"worker_pod_priority": "high=2"}, "share from 0 to 1"),
        ({"volume": "claim_name=data"}, "mount_path"),
        ({"tolerations": "gpu:Never"}, "NoSchedule"),
        ({"volume": None}, "outlives its pods"),
        ({"job_dir": "/tmp/job"}, "would not outlive"),
        ({"job_dir": "/database"}, "would not outlive"),
        ({"output": "/model"}, "Put --output under"),
        ({"volume": "claim_name=c,mount_path=/c,read_only=true", "job_dir": "/c/j"}, "writable"),
        ({"training_data": "records.parquet"}, "Files are not uploaded"),
        ({"envs": "AWS_SECRET_ACCESS_KEY=hunter2"}, "--env-secret"),
        ({"envs": "PGPASSWORD=hunter2,APIKEY=a,MYSQL_PWD=b"}, "PGPASSWORD, APIKEY, MYSQL_PWD"),
        ({"envs": "DATABASE=postgres://me:hunter2@db/rows"}, "--env-secret"),
        ({"pod_template": __file__}, "--pod-template"),
        ({"cluster_spec": os.devnull}, "--cluster-spec"),
        ({"image_base": "base:1"}, "in place of --image-name"),
        ({"backend": "local", "training_data": __file__}, "--yaml is for Kubernetes"),
    ],
)
def test_bad_input_is_refused_and_nothing_is_written(write, tmp_path, flags, words):
    with pytest.raises(elasticdl.InputError, match=words) as caught:
        write(**flags)
    assert "hunter2" not in str(caught.value)
    assert not (tmp_path / "job.yaml").exists()


def test_code_that_is_too_large_to_travel_is_refused(write, tmp_path):
    (tmp_path / "large.py").write_text("#" * 300_000)
    with pytest.raises(elasticdl.InputError, match="zoo build"):
        write(tmp_path / "large.py")


def test_the_example_job_runs_todays_flights_model():
    code = submission_in(ROOT / "manifests" / "example" / "flights.yaml").code
    model = (ROOT / "examples" / "flights" / "model.py").read_text()
    assert code.sources == {"model.py": model}, "Run `make manifests`."


@pytest.mark.parametrize(("file", "needs"), [("master", MASTER_NEEDS), ("user", USER_NEEDS)])
def test_the_roles_grant_what_submission_checks(file, needs):
    documents = yaml.safe_load_all((ROOT / "manifests" / "rbac" / f"{file}.yaml").read_text())
    (rules,) = (one["rules"] for one in documents if one["kind"] == "Role")
    granted = {name: set(rule["verbs"]) for rule in rules for name in rule["resources"]}
    assert all(set(verbs) <= granted[name] for name, verbs in needs.items())


@pytest.fixture
def closed_port(tmp_path, monkeypatch):
    """The kubeconfig leads to a port that is held here, and where nothing listens."""
    with socket.socket() as held:
        held.bind(("127.0.0.1", 0))
        cluster = {"server": f"https://127.0.0.1:{held.getsockname()[1]}"}
        config = {
            "current-context": "a",
            "contexts": [{"name": "a", "context": {"cluster": "a", "user": "a"}}],
            "clusters": [{"name": "a", "cluster": cluster}],
            "users": [{"name": "a", "user": {"token": "a"}}],
        }
        (tmp_path / "kubeconfig").write_text(json.dumps(config))
        monkeypatch.setenv("KUBECONFIG", str(tmp_path / "kubeconfig"))
        yield held


def test_an_unreachable_cluster_is_one_line(closed_port):
    with pytest.raises(elasticdl.InputError) as caught:
        elasticdl.train(Counting.model, **FLAGS)
    address = f"https://127.0.0.1:{closed_port.getsockname()[1]}"
    assert str(caught.value) == f"Cannot reach the cluster at {address}: Connection refused."


@pytest.mark.slow
def test_local_commands_need_neither_the_extra_nor_the_cluster(closed_port, tmp_path):
    script = (
        "import sys; sys.modules.update(kubernetes=None, docker=None, yaml=None)\n"
        "from elasticdl.cli.main import main; main()"
    )
    environment = os.environ | {"ELASTICDL_HOME": str(tmp_path)}

    def output(*words):
        words = [sys.executable, "-c", script, *words]
        done = subprocess.run(words, capture_output=True, text=True, env=environment)
        return done.stdout + done.stderr

    assert output("list").startswith("No jobs yet")
    assert output("status", "lost").startswith('Error: There is no job "lost": neither')
