"""A job whose processes are pods."""

import contextlib
import shlex
import time
from collections.abc import Iterator, Mapping
from datetime import datetime
from functools import cached_property
from typing import Any

from elasticdl.checkpoint.directory import JobDirectory
from elasticdl.client.job import Job
from elasticdl.client.kubernetes import known, submitting
from elasticdl.client.kubernetes.observing import KILLED_AFTER_SECS, observe
from elasticdl.client.kubernetes.pod_logs import read_pod_logs
from elasticdl.client.kubernetes.preflight import check_cluster
from elasticdl.client.kubernetes.reading import ReaderStore
from elasticdl.errors import ElasticDLError, InputError, StorageError
from elasticdl.job.code import Code
from elasticdl.job.instances import Role
from elasticdl.job.resumption import require_same_job
from elasticdl.job.spec import JobSpec, Size, Workers
from elasticdl.job.status import Status, starting_status
from elasticdl.launch.kubernetes.api import Api, ApiError, Object
from elasticdl.launch.kubernetes.manifests import container_of
from elasticdl.launch.kubernetes.names import READER, ROLE_LABEL, Names
from elasticdl.launch.kubernetes.notice_board import STATUS_KEY, NoticeBoard, Request, status_in
from elasticdl.launch.kubernetes.submission import Placement, Submission

POLL_SECS = 1.0
ANSWER_SECS = 10.0  # after which a request is left for the next master
CLEAR_SECS = 180.0
OVERDUE_SECS = 60.0  # past a pod's time to end; allows for clocks that differ


class KubernetesJob(Job):
    has_direct_directory = False
    ends_with_terminal = False

    def __init__(
        self,
        api: Api,
        name: str,
        options: Mapping[str, Any] | None = None,
        base: Placement | None = None,
    ) -> None:
        """`options` and `base` say how `submit` is to make the pods."""
        self.api, self._names = api, Names(name)
        self._options, self._base = options or {}, base
        self._board = NoticeBoard(api, self._names)
        self._resource = f"jobs/{self._names.master}"

    def exists(self) -> bool:
        return self.api.get(self._resource) is not None

    @property
    def directory(self) -> JobDirectory:
        return JobDirectory(self._reader)

    @property
    def handle(self) -> str:
        context = self._options.get("context")
        words = [self._names.job, "--namespace", str(self.api.namespace)]
        return shlex.join([*words, *(["--context", context] if context else [])])

    def submit(self, spec: JobSpec, code: Code, *, force: bool = False) -> None:
        options = {**self._options, "force": force}
        submission, objects = submitting.prepare(spec, code, options, self._base)
        try:
            earlier = self._earlier_run(submission.spec, force)
            check_cluster(self.api, submission, objects)
        except ApiError as error:
            raise InputError(str(error)) from None
        keeps_secret = earlier is not None and self._clear_earlier_run(submission)
        for one in objects:
            if one["metadata"]["name"] == self._names.status:
                first = starting_status(spec, time.time(), earlier)
                one["data"] = {STATUS_KEY: first.encode().decode()}
        submitting.create(self.api, self._names, objects, keeps_secret=keeps_secret)
        known.remember(self._names.job, self.api.place)

    def status(self) -> Status:
        status = observe(self.api, self._job())
        if not status.job_dir:  # no master has posted, and no command before it
            with contextlib.suppress(ElasticDLError):
                spec = self.stored().spec
                facts = {"kind", "job_dir", "epochs", "num_workers", "num_ps"}
                return status.replace(**starting_status(spec, 0).model_dump(include=facts))
        return status

    def watch(self) -> Iterator[Status]:
        status = self.status()
        while True:
            yield status
            if status.ended:
                return
            time.sleep(POLL_SECS)
            try:
                status = self.status()
            except ApiError as error:  # the job carries on without us
                if not error.is_passing:
                    raise
                status = status.replace(reason=str(error))

    def scale(self, num_workers: Workers | None, num_ps: int | None) -> None:
        if not self.status().ended:
            key = self._board.ask(Request(size=Size(num_workers=num_workers, num_ps=num_ps)))
            deadline = time.monotonic() + ANSWER_SECS
            while key in self._board.requests() and time.monotonic() < deadline:
                time.sleep(POLL_SECS)
            if not self.status().ended:
                return
        raise InputError(
            f"{self._names.job} is not running. `elasticdl resume` takes the same flags."
        )

    def request_stop(self) -> None:
        status = self.status()
        if status.ended:
            return
        masters = self._running_masters()
        if masters and all(map(_is_overdue, masters)):
            self.kill()  # the Job controller starts no other master while that pod is there
        elif any(one.role != Role.MASTER or one.state != "pending" for one in status.instances):
            self._board.ask(Request(stop=True))
        else:
            self.kill()  # there is nothing to save, and no master may ever come

    def kill(self) -> None:
        if not self.status().ended:
            self.api.patch(self._resource, {"spec": {"activeDeadlineSeconds": KILLED_AFTER_SECS}})
        self._delete_pods(f"{ROLE_LABEL} notin ({READER},{Role.MASTER})")

    def delete(self) -> None:
        posted = status_in(self.api.get(f"configmaps/{self._names.status}"))
        run = self._job()["metadata"]["uid"]
        self.kill()
        if posted and (posted.run == run or posted.records_total):  # else no master got that far
            try:
                self._reader.delete_job()
            except StorageError as error:
                raise StorageError(
                    f"{error}\nTo remove the job and leave its directory, run: kubectl delete "
                    f"--namespace {self.api.namespace} job/{self._names.master}"
                ) from None
            finally:
                self._reader.close()
        self.api.delete(self._resource)
        known.forget(self._names.job, self.api.place)

    def logs(self, *, follow: bool) -> Iterator[str]:
        return read_pod_logs(self.api, self._names, lambda: follow and not self.status().ended)

    def submission(self) -> tuple[JobSpec, Code]:
        stored = self.stored()
        return stored.spec, stored.code

    def stored(self) -> Submission:
        run = self._job()["metadata"]["uid"]
        data = self.api.read(f"configmaps/{self._names.submission}").get("data", {})
        return Submission.from_data(data, run)

    @cached_property
    def _reader(self) -> ReaderStore:
        image = container_of(self._job()["spec"]["template"])["image"]
        return ReaderStore(self.api, self.stored(), image)

    def _job(self) -> Object:
        if job := self.api.get(self._resource):
            return job
        raise InputError(
            f'There is no job "{self._names.job}" in namespace "{self.api.namespace}". '
            f"`elasticdl list --namespace {self.api.namespace}` shows the jobs."
        )

    def _earlier_run(self, spec: JobSpec, force: bool) -> Status | None:
        """Refuses a name that a live job has, or one with other settings."""
        if not self.exists():
            return None
        status, name = self.status(), self._names.job
        if not status.ended:
            raise InputError(
                f"The job {name} is running already. Look at it with `elasticdl status "
                f"{self.handle}`, or end it with `elasticdl stop`."
            )
        if not status.records_total:
            return status  # it never got as far as training
        stored = self.stored().spec
        moved = f"--job-dir was {stored.job_dir!r} and is now {spec.job_dir!r}"
        also = [moved] if spec.job_dir != stored.job_dir else []
        require_same_job(
            spec,
            stored,
            force=force,
            job=name,
            handle=self.handle,
            chosen_by="--job-name",
            also=also,
        )
        return status

    def _clear_earlier_run(self, submission: Submission) -> bool:
        """True if it has left its Secret of variables to the next run."""
        # The long wait comes first, while an interruption still leaves the submission.
        self._delete_pods(f"{ROLE_LABEL} notin ({READER},{Role.MASTER})")
        secret, keeps_secret = self._names.environment, False
        if f'"{secret}"' in submission.placement.model_dump_json():
            try:
                self.api.patch(f"secrets/{secret}", {"metadata": {"ownerReferences": None}})
                keeps_secret = True
            except ApiError as error:
                if error.code != 404:
                    raise
        self.api.delete(self._resource)
        self._delete_pods(f"{ROLE_LABEL}!={READER}")
        return keeps_secret

    def _delete_pods(self, selector: str) -> None:
        """Returns once none is left, and no master that could start more."""
        deadline = time.monotonic() + CLEAR_SECS
        while True:
            masters = self._running_masters()
            pods = self.api.list("pods", labelSelector=self._names.selector(selector))
            if not pods and not masters:
                return
            if time.monotonic() > deadline:
                raise ElasticDLError(f"The pods of {self._names.job} have not ended. Try again.")
            for pod in (*pods, *filter(_is_overdue, masters)):
                self.api.delete(f"pods/{pod['metadata']['name']}", force=True)
            time.sleep(POLL_SECS)

    def _running_masters(self) -> list[Object]:
        selector = self._names.selector(f"{ROLE_LABEL}={Role.MASTER}")
        pods = self.api.list("pods", labelSelector=selector)
        return [pod for pod in pods if pod["status"]["phase"] == "Running"]


def _is_overdue(pod: Object) -> bool:
    """A deleted pod stays for as long as its node cannot be reached."""
    due = pod["metadata"].get("deletionTimestamp")
    return bool(due) and time.time() - datetime.fromisoformat(due).timestamp() > OVERDUE_SECS
