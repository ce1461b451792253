"""What a pod's status says about its process, in the cluster's own words."""

import signal
from collections.abc import Sequence

from elasticdl.job.addresses import join_address
from elasticdl.job.instances import Instance, Phase, Role
from elasticdl.launch.kubernetes.api import Api, ApiError, Object
from elasticdl.launch.kubernetes.manifests import MEMORY_FACTOR_ANNOTATION
from elasticdl.launch.kubernetes.names import CONTAINER, INDEX_LABEL, ROLE_LABEL
from elasticdl.launch.redis.node import DEFAULT_PORT
from elasticdl.launch.role_process import EXIT_PREEMPTED

DELETED = "its pod was deleted"

_CREATING = "ContainerCreating"
_PREEMPTION_CODES = (0, EXIT_PREEMPTED, 128 + signal.SIGKILL)


def instance_of(pod: Object, api: Api | None = None) -> Instance:
    metadata = pod["metadata"]
    role, (phase, reason) = Role(metadata["labels"][ROLE_LABEL]), phase_of(pod, api)
    host = pod.get("status", {}).get("podIP") if role == Role.REDIS else None
    return Instance(
        role,
        int(metadata["labels"][INDEX_LABEL]),
        phase,
        reason,
        pod=metadata["name"],
        address=join_address(host, DEFAULT_PORT) if host and phase != Phase.PENDING else None,
        memory_factor=float(metadata.get("annotations", {}).get(MEMORY_FACTOR_ANNOTATION, 1)),
    )


def phase_of(pod: Object, api: Api | None = None) -> tuple[Phase, str | None]:
    """With `api`, events are asked why a container is not made: a pod's status does not tell."""
    status, state = pod.get("status", {}), _state(pod)
    disruption = _words(condition_of(pod, "DisruptionTarget"))
    if "deletionTimestamp" in pod["metadata"]:
        disruption = disruption or DELETED
    ended = state.get("terminated")
    if ended and ended.get("reason") == "OOMKilled":
        return Phase.OUT_OF_MEMORY, "OOMKilled"
    if ended or status.get("phase") in ("Succeeded", "Failed"):
        if taken := disruption or _words(status):  # such as Evicted, or OutOfcpu
            return Phase.PREEMPTED, taken
        return _exit(ended or _failed_init(status))
    if disruption and "deletionTimestamp" in pod["metadata"]:
        return Phase.TERMINATING, disruption
    if "running" in state:
        return Phase.RUNNING, None
    waiting = _words(condition_of(pod, "PodScheduled", "False")) or _words(state.get("waiting"))
    if waiting == _CREATING and api:
        waiting = newest_warning(api, pod) or waiting
    return Phase.PENDING, waiting or "Pending"


def condition_of(item: Object, kind: str, value: str = "True") -> Object | None:
    conditions = item.get("status", {}).get("conditions", [])
    return next((one for one in conditions if (one["type"], one["status"]) == (kind, value)), None)


def newest_warning(api: Api, item: Object) -> str | None:
    selector = f"type=Warning,reason!=FailedScheduling,involvedObject.uid={item['metadata']['uid']}"
    try:
        events = api.list("events", fieldSelector=selector)
    except ApiError:
        return None  # the status stands without it
    return _words(max(events, key=lambda event: event.get("lastTimestamp") or "", default=None))


def newest(pods: Sequence[Object]) -> Object | None:
    return max(pods, key=lambda pod: pod["metadata"]["creationTimestamp"], default=None)


def _state(pod: Object) -> Object:
    """Of the main container: a sidecar can keep a pod running after it."""
    statuses = pod.get("status", {}).get("containerStatuses", [])
    return next((one.get("state", {}) for one in statuses if one["name"] == CONTAINER), {})


def _failed_init(status: Object) -> Object:
    ends = (one["state"].get("terminated", {}) for one in status.get("initContainerStatuses", []))
    return next((end for end in ends if end.get("exitCode")), {"exitCode": 1})


def _exit(ended: Object) -> tuple[Phase, str]:
    code = ended["exitCode"]
    if code in _PREEMPTION_CODES:
        return Phase.PREEMPTED, "killed" if code == 128 + signal.SIGKILL else "asked to leave"
    last_line = ended.get("message", "").strip().rpartition("\n")[2][:300]
    return Phase.CRASHED, ": ".join(filter(None, [f"exit code {code}", last_line]))


def _words(part: Object | None) -> str | None:
    return ": ".join(part[key] for key in ("reason", "message") if part and part.get(key)) or None
