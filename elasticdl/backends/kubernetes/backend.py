"""The back end that runs jobs on Kubernetes."""

import os
import secrets
import time
from collections.abc import Iterator, Mapping
from pathlib import Path

from elasticdl.backends.backend import Backend
from elasticdl.backends.job import Listed
from elasticdl.backends.kubernetes.client import finding, flag_values, paths, submitting
from elasticdl.backends.kubernetes.client.job import KubernetesJob
from elasticdl.backends.kubernetes.images import Docker
from elasticdl.backends.kubernetes.objects.api import Place, connect
from elasticdl.backends.kubernetes.objects.names import is_label
from elasticdl.backends.kubernetes.objects.submission import Placement
from elasticdl.console.display import say
from elasticdl.errors import InputError
from elasticdl.job.code import Code
from elasticdl.job.spec import JobSpec
from elasticdl.job.status import Status, starting_status
from elasticdl.options.backends import ImageOptions, PodOptions
from elasticdl.options.flags import declared, flag_of
from elasticdl.options.job import JobOptions
from elasticdl.storage import normalize_url

_IMPLYING_OPTIONS = {"image_name", "image_base", "namespace", "context", "yaml"}


class KubernetesBackend(Backend):
    name = "kubernetes"
    runs_here = False

    def is_implied(self) -> bool:
        is_in_cluster = isinstance(self._source, KubernetesJob)
        return is_in_cluster or not _IMPLYING_OPTIONS.isdisjoint(self._options)

    def refuse_own_options(self) -> None:
        """Beside --backend they are ignored, so that one flag tries a cluster's job elsewhere."""
        options = self._options
        keys = [*declared(PodOptions), "yaml", *declared(ImageOptions)]
        own = [key for key in keys if key in options]
        if own and "backend" not in options:
            raise InputError(
                f"{flag_of(own[0])} is for Kubernetes. Add --image-name, or leave it out to run on "
                "this machine."
            )
        if "yaml" in options:
            raise InputError(f"--yaml is for Kubernetes, and --backend is {options['backend']}.")

    def is_place_named(self) -> bool:
        return self._place().is_named

    def find(self, name: str) -> KubernetesJob | None:
        return finding.find_in_cluster(name, self._place())

    def list_jobs(self) -> Iterator[Listed]:
        place = self._place()
        return finding.jobs_in(place) if place.is_named else finding.submitted()

    def check_paths(self) -> None:
        for keyword in ("job_dir", "output", "tensorboard_log_dir"):
            if keyword in self._options:
                paths.pod_path(os.fspath(self._options[keyword]), flag_of(keyword))

    def check_access(self) -> None:
        for keyword in ("listen", "wait_gpu"):
            if keyword in self._options:
                raise InputError(
                    f"{flag_of(keyword)} is for local jobs. On Kubernetes, ask for machines and "
                    "GPUs with --num-workers and --worker-resource-request."
                )

    def data_path(self, path: str, what: str = "the data") -> str:
        return paths.pod_path(path, what)

    def output_path(self, path: str, *, is_file: bool) -> str:
        return normalize_url(path)

    def default_job_dir(self, name: str) -> str:
        return paths.default_job_dir(name, self._options)

    def variables(self) -> Mapping[str, str]:
        return flag_values.variables(self._options.get("envs", ""))

    def has_own(self, path: str) -> bool:
        return paths.is_on_volume(path, self._options)

    def write_manifests(self, spec: JobSpec, code: Code) -> Status | None:
        if "yaml" not in self._options:
            return None
        file, base = os.fspath(self._options["yaml"]), self._inherited_placement()
        _, objects = submitting.prepare(spec, code, _with_image(self._options), base)
        submitting.write_manifests(file, objects, self._place().namespace)
        reason = f"Wrote {file}. Start the job with: kubectl apply -f {file}"
        if not self._options.get("quiet"):
            say(reason)
        return starting_status(spec, time.time()).replace(reason=reason)

    def job_for(self, spec: JobSpec, *, resume: bool = False) -> KubernetesJob:
        source = self._source
        api = source.api if isinstance(source, KubernetesJob) else connect(self._place())
        base = self._inherited_placement()
        return KubernetesJob(api, spec.name, _with_image(self._options), base, resume=resume)

    def _place(self) -> Place:
        namespace = self._options.get("namespace")
        if namespace is not None and not is_label(namespace):
            raise InputError(
                f'--namespace has small letters, digits and "-". Received: {namespace!r}'
            )
        return Place(namespace=namespace, context=self._options.get("context"))

    def _inherited_placement(self) -> Placement | None:
        """A job's pods are like those of the job that it resumes, evaluates or predicts with."""
        source = self._source
        return source.stored().placement if isinstance(source, KubernetesJob) else None


def _with_image(options: JobOptions) -> JobOptions:
    """Builds the image if --image-base asks for one, and returns options that name it."""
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
    docker = Docker(options, quiet=options.get("quiet", False))
    zoo = Path(os.fspath(options["model_zoo"]).removeprefix("file://")).expanduser()
    docker.build(zoo, image, options["image_base"], options.get("extra_pypi_index"))
    if repository:
        docker.push(image)
    return {**options, "image_name": image}
