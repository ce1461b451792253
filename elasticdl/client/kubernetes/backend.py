"""Where commands meet Kubernetes: choosing it, and finding or starting a job there.

No cluster is contacted that the user has not named: by a flag, by having submitted the job
there, or by asking for a job that is not on this machine.
"""

import contextlib
import importlib.util
import secrets
import time
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

from elasticdl.client.display import say
from elasticdl.client.flags import declared, flag_of
from elasticdl.client.job import Job
from elasticdl.client.kubernetes import known, submitting
from elasticdl.client.kubernetes.job import KubernetesJob
from elasticdl.client.kubernetes.options import BackendOptions, ImageOptions
from elasticdl.errors import ElasticDLError, InputError
from elasticdl.job.code import Code
from elasticdl.job.spec import JobSpec
from elasticdl.job.status import Status, starting_status
from elasticdl.launch.images import Docker
from elasticdl.launch.kubernetes.api import Place, connect, is_in_pod, kubeconfig_of
from elasticdl.launch.kubernetes.names import JOB_LABEL, MAX_NAME_LENGTH, is_label

_CHOOSING = ("image_name", "image_base", "namespace", "context", "yaml")


def backend_of(options: Mapping[str, Any], source: Job | None = None) -> str:
    """`source` is the job that the new one resumes, evaluates or predicts with."""
    is_named = isinstance(source, KubernetesJob) or any(one in options for one in _CHOOSING)
    backend = options.get("backend", "kubernetes" if is_named else "local")
    if backend not in ("local", "kubernetes"):
        raise InputError(f"--backend is local or kubernetes. Received: {backend!r}")
    ours = [
        key for kind in (BackendOptions, ImageOptions) for key in declared(kind) if key in options
    ]
    if backend == "local" and ours and "backend" not in options:
        raise InputError(
            f"{flag_of(ours[0])} is for Kubernetes. Add --image-name, or leave it out to run on "
            "this machine."
        )
    if backend == "local" and "yaml" in options:
        raise InputError("--yaml is for Kubernetes, and --backend is local.")
    return backend


def place_of(options: Mapping[str, Any]) -> Place:
    place = Place(namespace=options.get("namespace"), context=options.get("context"))
    if place.namespace is not None and not is_label(place.namespace):
        raise InputError(
            f'--namespace has small letters, digits and "-". Received: {place.namespace!r}'
        )
    return place


def job_to_submit(spec: JobSpec, options: Mapping[str, Any], source: Job | None) -> KubernetesJob:
    if isinstance(source, KubernetesJob):
        api, base = source.api, source.stored().placement
    else:
        api, base = connect(place_of(options)), None
    return KubernetesJob(api, spec.name, _with_image(options), base)


def write_manifests(
    spec: JobSpec, code: Code, options: Mapping[str, Any], source: Job | None = None
) -> Status:
    base = source.stored().placement if isinstance(source, KubernetesJob) else None
    _, objects = submitting.prepare(spec, code, _with_image(options), base)
    submitting.write_manifests(options["yaml"], objects, place_of(options).namespace)
    reason = f"Wrote {options['yaml']}. Start the job with: kubectl apply -f {options['yaml']}"
    if not options.get("quiet"):
        say(reason)
    return starting_status(spec, time.time()).replace(reason=reason)


def find_in_cluster(name: str, place: Place) -> KubernetesJob | None:
    """With an empty `place`: where the user submitted it, or else where kubectl would look."""
    if not is_label(name, MAX_NAME_LENGTH):
        return None
    remembered = [
        one.place
        for one in known.submitted_jobs()
        if one.name == name
        and place.namespace in (None, one.place.namespace)
        and place.context in (None, one.place.context)
    ]
    if place.is_named:
        is_ours = len(remembered) == 1 and remembered[0].kubeconfig == kubeconfig_of(place)
        return KubernetesJob(connect(remembered[0] if is_ours else place), name)
    found = [job for one in remembered if (job := _recalled(name, one))]
    if len(found) > 1:
        raise InputError(f'Several jobs are called "{name}". Choose with --namespace or --context.')
    if found:
        return found[0]
    if importlib.util.find_spec("kubernetes") and (kubeconfig_of(place) or is_in_pod()):
        try:
            job = KubernetesJob(connect(place), name)
            return job if job.exists() else None
        except ElasticDLError as error:
            raise InputError(f'There is no job "{name}" on this machine. {error}') from None
    return None


def statuses_in(place: Place) -> Iterator[Status]:
    api = connect(place)
    for job in api.list("jobs", labelSelector=f"app=elasticdl,{JOB_LABEL}"):
        name = job["metadata"]["labels"][JOB_LABEL]
        try:
            yield KubernetesJob(api, name).status()
        except ElasticDLError as error:
            yield _unreadable(name, error)


def submitted_statuses() -> Iterator[Status]:
    troubles: dict[Place, ElasticDLError] = {}  # so that a cluster that is away is waited for once
    for one in known.submitted_jobs():
        try:
            if one.place in troubles:
                yield _unreadable(one.name, troubles[one.place])
            elif job := _recalled(one.name, one.place):
                yield job.status()
        except ElasticDLError as error:
            troubles[one.place] = error
            yield _unreadable(one.name, error)


def _recalled(name: str, place: Place) -> KubernetesJob | None:
    """Forgets a job that has gone, or whose cluster has gone from the kubeconfig."""
    with contextlib.suppress(InputError):
        if (job := KubernetesJob(connect(place), name)).exists():
            return job
    known.forget(name, place)
    return None


def _unreadable(name: str, error: ElasticDLError) -> Status:
    reason = f"cannot be read: {error}"
    return Status(name=name, state="pending", reason=reason, job_dir=f"({reason})")


def open_docker(options: Mapping[str, Any]) -> Docker:
    flags = ("docker_base_url", "docker_tlscert", "docker_tlskey")
    return Docker((lambda _: None) if options.get("quiet") else say, *map(options.get, flags))


def _with_image(options: Mapping[str, Any]) -> Mapping[str, Any]:
    if options.get("restart_policy", "Never") != "Never":
        say("--restart-policy has no effect: the master replaces a pod that has ended.")
    if "image_base" not in options:
        return options
    if "image_name" in options or "model_zoo" not in options:
        raise InputError(
            "--image-base builds an image that holds --model-zoo, in place of --image-name. "
            "A model that needs no more packages needs no build: use --image-name alone."
        )
    repository = options.get("docker_image_repository", "").rstrip("/")
    image = f"{repository}/elasticdl:{secrets.token_hex(8)}".lstrip("/")
    docker, zoo = open_docker(options), Path(options["model_zoo"].removeprefix("file://"))
    docker.build(zoo.expanduser(), image, options["image_base"], options.get("extra_pypi_index"))
    if repository:
        docker.push(image)
    return {**options, "image_name": image}
