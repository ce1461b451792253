"""From flags to manifests, with no cluster."""

import base64
import json
import os
import socket
import subprocess
import sys
from dataclasses import replace
from types import SimpleNamespace

import pytest
import yaml

import elasticdl
from elasticdl.backends.kubernetes.client.preflight import MASTER_NEEDS, USER_NEEDS
from elasticdl.backends.kubernetes.client.submitting import prepare
from elasticdl.backends.kubernetes.in_cluster.admission import admit
from elasticdl.backends.kubernetes.objects.claims import kept_to_one_node
from elasticdl.backends.kubernetes.objects.manifests import (
    PS_PORT,
    avoiding,
    container_of,
    master_job,
    master_pod,
    reader_pod,
    role_pod,
    standby_pod,
)
from elasticdl.backends.kubernetes.objects.merging import PREFERRED, REQUIRED
from elasticdl.backends.kubernetes.objects.names import CONTAINER
from elasticdl.backends.kubernetes.objects.pods import instance_of
from elasticdl.backends.kubernetes.objects.submission import Submission
from elasticdl.errors import StorageError
from elasticdl.job.addresses import split_address
from elasticdl.job.instances import Role
from elasticdl.redis.cluster.node import DEFAULT_PORT
from tests.backends.kubernetes.own_cluster import ROOT
from tests.end_to_end.counting import Counting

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
def plain_model(tmp_path):
    """A module that reads no file, so that submitting it does not have to run it."""
    (tmp_path / "plain.py").write_text("def custom_model(): ...\n")
    return tmp_path / "plain.py"


@pytest.fixture
def write(tmp_path, plain_model):
    def write(model=plain_model, **flags):
        elasticdl.train(model, **FLAGS | flags, yaml=tmp_path / "job.yaml", quiet=True)
        return submission_in(tmp_path / "job.yaml")

    return write


def pod_of(submission, role):
    return role_pod(submission.placement.pods[role], submission.spec, role, 3, "the-masters")


@pytest.mark.slow
def test_the_flags_reach_the_pods(write):
    submission = write(
        Counting.model,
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
    assert variables["ELASTICDL_GIVEN_GPU"] == "nvidia.com/gpu"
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


@pytest.mark.parametrize("amount", ["8Mi", "1.5G", "1e9", "134217728"])
def test_memory_may_be_any_quantity(write, amount):
    pod = pod_of(write(ps_resource_request=f"memory={amount}"), Role.PS)
    assert container_of(pod)["resources"]["requests"]["memory"] == amount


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
    assert [pod["metadata"]["annotations"].get("a") for pod in (worker, server)] == ["b", None]
    assert worker["metadata"]["name"] == "elasticdl-job-worker-3"
    assert "runAsUser" not in server["spec"]["securityContext"]
    assert server["spec"]["schedulerName"] == "ps"
    assert server["spec"]["automountServiceAccountToken"] is False
    assert "mesh: 'off'" in (tmp_path / "job.yaml").read_text()


def followed_by(submission, name="job", **flags):
    """Returns the submission and objects of a job that inherits the templates, as `resume` does."""
    spec = submission.spec.replace(name=name)
    return prepare(spec, submission.code, flags, submission.placement)


def template(tmp_path, **fields):
    (tmp_path / "pods.yaml").write_text(json.dumps(fields))
    return tmp_path / "pods.yaml"


def selects(selector, pod):
    labels = pod["metadata"]["labels"]
    tests = {
        "In": lambda one: labels.get(one["key"]) in one["values"],
        "Exists": lambda one: one["key"] in labels,
        "DoesNotExist": lambda one: one["key"] not in labels,
    }
    return selector["matchLabels"].items() <= labels.items() and all(
        tests[one["operator"]](one) for one in selector.get("matchExpressions", [])
    )


def pull(pod, other):
    """How much the scheduler would like to put `pod` on the node of `other`."""
    return sum(
        sign * one["weight"]
        for kind, sign in (("podAffinity", 1), ("podAntiAffinity", -1))
        for one in pod["spec"].get("affinity", {}).get(kind, {}).get(PREFERRED, [])
        if selects(one["podAffinityTerm"]["labelSelector"], other)
    )


def test_pods_with_state_spread_and_only_the_others_may_be_scaled_away(write, tmp_path):
    first = write()
    assert "ffinity" not in first.placement.model_dump_json()  # as earlier releases stored it
    job, _ = followed_by(first, "later")
    master, standby = master_pod(job), standby_pod(job, 1, "image")
    server, node, worker = (pod_of(job, role) for role in (Role.PS, Role.REDIS, Role.WORKER))
    assert pull(standby, master) < pull(standby, server) == pull(node, master) < 0
    assert pull(server, server) < pull(server, node) < 0
    assert pull(server, worker) == pull(worker, worker) == pull(server, master_pod(first)) == 0
    assert [
        pod["metadata"]["annotations"]["cluster-autoscaler.kubernetes.io/safe-to-evict"]
        for pod in (master, standby, server, node, worker)
    ] == ["false"] * 4 + ["true"]

    own = {"annotations": {"karpenter.sh/do-not-disrupt": "false"}}
    file = template(tmp_path, metadata=own, spec={"affinity": {"podAntiAffinity": {}}})
    server = pod_of(write(pod_template=file), Role.PS)
    assert pull(server, server) == 0
    assert own["annotations"].items() <= server["metadata"]["annotations"].items()


def test_a_new_node_affinity_replaces_the_old_and_avoided_nodes_narrow_each_term(write, tmp_path):
    def term(zone):
        return {"matchExpressions": [{"key": "zone", "operator": "In", "values": [zone]}]}

    def within(*zones):
        required = {REQUIRED: {"nodeSelectorTerms": list(map(term, zones))}}
        return template(tmp_path, spec={"affinity": {"nodeAffinity": required}})

    job, _ = followed_by(write(pod_template=within("a")), pod_template=within("b", "c"))
    affinity = avoiding(pod_of(job, Role.PS), ["y", "x"])["spec"]["affinity"]
    fields = [{"key": "metadata.name", "operator": "NotIn", "values": [node]} for node in "xy"]
    assert affinity["nodeAffinity"][REQUIRED]["nodeSelectorTerms"] == [
        term(zone) | {"matchFields": fields} for zone in "bc"
    ]


def test_a_sidecar_that_comes_first_gets_none_of_the_wiring_and_is_inherited_once(write, tmp_path):
    (file := tmp_path / "spec.py").write_text(
        "from kubernetes.client import V1Container\n"
        "class cluster:\n"
        "    def with_pod(pod):\n"
        "        pod.spec.containers.insert(0, V1Container(name='proxy', image='proxy'))\n"
    )
    job, _ = followed_by(write(cluster_spec=file), cluster_spec=file)
    for pod in (standby_pod(job, 1, "image"), pod_of(job, Role.PS), reader_pod(job, "a", "image")):
        sidecar, own = pod["spec"]["containers"]
        assert sidecar == {"name": "proxy", "image": "proxy"}
        default = pod["metadata"]["annotations"]["kubectl.kubernetes.io/default-container"]
        assert default == own["name"] == CONTAINER


@pytest.mark.parametrize("metrics", [None, "9100"])
def test_the_policy_admits_only_the_jobs_pods_and_to_the_metrics_anyone(write, tmp_path, metrics):
    job = write(metrics_address=metrics)
    objects = yaml.safe_load_all((tmp_path / "job.yaml").read_text())
    (policy,) = (one["spec"] for one in objects if one["kind"] == "NetworkPolicy")
    own, *others = policy["ingress"]
    assert own == {"from": [{"podSelector": policy["podSelector"]}]}
    assert others == ([{"ports": [{"protocol": "TCP", "port": 9100}]}] if metrics else [])
    assert all(
        selects(policy["podSelector"], pod) for pod in (master_pod(job), pod_of(job, Role.PS))
    )
    assert not selects(policy["podSelector"], master_pod(followed_by(job, "other")[0]))


def test_a_servers_port_is_fixed_unless_it_shares_the_nodes_network(write, tmp_path):
    assert f"--port={PS_PORT}" in container_of(pod_of(write(), Role.PS))["args"]
    job = write(pod_template=template(tmp_path, spec={"hostNetwork": True}))
    assert "port" not in json.dumps(container_of(pod_of(job, Role.PS)))


def test_every_variable_of_a_submitted_job_is_in_its_secret_alone(write):
    def sources(job):
        return {
            one["name"]: tuple(one["valueFrom"]["secretKeyRef"].values())
            for one in container_of(pod_of(job, Role.WORKER))["env"]
            if "secretKeyRef" in one.get("valueFrom", {})
        }

    job, (*others, secret) = followed_by(write(envs="A=old"), envs="A=hunter2,KERAS_BACKEND=jax")
    assert base64.b64decode(secret["data"]["A"]) == b"hunter2"
    assert "hunter2" not in json.dumps([others, pod_of(job, Role.WORKER)])
    name = secret["metadata"]["name"]
    asked = {"ELASTICDL_ASKED_KERAS_BACKEND": (name, "KERAS_BACKEND")}
    assert sources(job) == {"A": (name, "A")} | asked
    scoring, (*_, secret) = followed_by(job, "scoring", envs="A=new")
    assert sources(scoring) == {"A": (secret["metadata"]["name"], "A")} | asked


def test_a_claim_that_is_only_read_is_marked_so(write):
    mounts = [
        "data,mount_path=/data",
        "data,mount_path=/a,read_only=true",
        "b,mount_path=/b,read_only=true",
    ]
    pod = pod_of(write(volume=";".join(f"claim_name={one}" for one in mounts)), Role.WORKER)
    claims = [one.get("persistentVolumeClaim") for one in pod["spec"]["volumes"]]
    assert claims == [{"claimName": "data"}, {"claimName": "b", "readOnly": True}, None]


@pytest.mark.parametrize(
    ("more", "selector"), [(",shared=true", None), ("", "kubernetes.io/hostname=a")]
)
def test_a_host_path_holds_a_job_if_all_its_pods_see_the_same(write, more, selector):
    job = write(volume=f"host_path=/a,mount_path=/data{more}", node_selector=selector)
    assert followed_by(job)[0].spec.job_dir == "/data/elasticdl/job"


def with_claim(asked, given=None):
    claim = {"spec": {"accessModes": asked}, "status": {"accessModes": given}}
    return SimpleNamespace(read={"persistentvolumeclaims/data": claim}.__getitem__)


def test_a_claim_for_one_node_keeps_the_pods_together_and_one_for_one_pod_is_refused(write):
    job, once = write(), ["ReadWriteOnce"]
    assert kept_to_one_node(with_claim(once, [*once, "ReadWriteMany"]), job) == (job, None)
    kept, notice = kept_to_one_node(with_claim([*once, "ReadOnlyMany"]), job)
    assert "mount data keep to one node" in notice
    standby = standby_pod(kept, 1, "image")
    for pod in (standby, pod_of(kept, Role.WORKER), pod_of(kept, Role.PS)):
        (term,) = pod["spec"]["affinity"]["podAffinity"][REQUIRED]
        assert selects(term["labelSelector"], master_pod(job))
    assert pull(master_pod(job), standby) > 0 < pull(reader_pod(job, "a", "image"), standby)
    with pytest.raises(elasticdl.InputError, match="ReadWriteOncePod"):
        kept_to_one_node(with_claim(["ReadWriteOncePod"]), job)


def test_a_later_master_never_starts_afresh_in_an_empty_folder(write, tmp_path):
    job = write()
    job = replace(job, spec=job.spec.replace(job_dir=str(tmp_path / "job")))
    with pytest.raises(StorageError, match="does not find it"):
        admit(job, "team", has_begun=True)
    assert not (tmp_path / "job").exists()
    stored = admit(job, "team")
    assert admit(job, "team", has_begun=True) == stored
    with pytest.raises(StorageError):
        admit(replace(job, spec=job.spec.replace(run="another")), "team", has_begun=True)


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
        ({"worker_resource_request": "memory=4096"}, "memory=512Mi"),
        *(
            ({"worker_resource_request": f"cpu={amount}"}, "cpu=250m")
            for amount in ("-1", "NaN", "1 k", "1K", "1ki", "1.2.3", "2cores", "1_0", "")
        ),
        ({"ps_resource_limit": "ram=1Gi"}, "--ps-resource-limit takes cpu"),
        ({"worker_pod_priority": "high=2"}, "share from 0 to 1"),
        ({"volume": "claim_name=data"}, "mount_path"),
        ({"volume": "claim_name=data,mount_path=/data,shared=true"}, "with host_path, shared"),
        ({"volume": "host_path=/a,mount_path=/data"}, "kubernetes.io/hostname=NODE"),
        ({"tolerations": "gpu:Never"}, "NoSchedule"),
        ({"volume": None}, "outlives its pods"),
        ({"job_dir": "/tmp/job"}, "would not outlive"),
        ({"job_dir": "/database"}, "would not outlive"),
        ({"output": "/model"}, "Put --output under"),
        ({"data_cache": "/cache"}, "Put --data-cache under"),
        ({"data_cache": "cache"}, "--data-cache must be a URL, or an absolute path"),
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


def test_an_unreachable_cluster_is_one_line(closed_port, plain_model):
    with pytest.raises(elasticdl.InputError) as caught:
        elasticdl.train(plain_model, **FLAGS)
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
