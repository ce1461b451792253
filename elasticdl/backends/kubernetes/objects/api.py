"""Calls to one namespace of a cluster, in plain JSON. Every call has a timeout.

The kubernetes package does the logging in and the transport. Its generated classes are left
out: they drop fields that are newer than they are, and take seconds to import.
"""

import contextlib
import json
import os
import socket
import time
from collections.abc import Mapping
from email.utils import parsedate_to_datetime
from pathlib import Path
from typing import Any
from urllib.parse import urlencode

import tenacity

from elasticdl.backends.launcher import LauncherError
from elasticdl.errors import InputError
from elasticdl.job.value import Value

Object = dict[str, Any]

CALL_SECS = 10.0
_CONNECT_SECS = 5.0
_POD_NAMESPACE = Path("/var/run/secrets/kubernetes.io/serviceaccount/namespace")
_LEAST_PAUSE_SECS = 0.2
_GROUPS = {
    "jobs": "batch",
    "networkpolicies": "networking.k8s.io",
    "localsubjectaccessreviews": "authorization.k8s.io",
}


class ApiError(LauncherError):
    """A call to the cluster failed. The message is in the cluster's own words."""

    def __init__(self, message: str, code: int = 0, retry_secs: float | None = None) -> None:
        super().__init__(message)
        self.code = code  # HTTP's; 0 if no answer came
        self.retry_secs = retry_secs  # if the call did nothing, and may be repeated after so long

    @property
    def is_transient(self) -> bool:
        return self.code in (0, 429) or self.code >= 500 or self.retry_secs is not None


class Place(Value):
    """Where jobs are. What is None is taken as kubectl would take it."""

    namespace: str | None = None
    context: str | None = None
    kubeconfig: str | None = None

    @property
    def is_named(self) -> bool:
        return bool(self.namespace or self.context)


def require_extra() -> None:
    try:
        import kubernetes  # noqa: F401
    except ImportError:
        raise InputError(
            "Kubernetes needs more packages. In ElasticDL's source folder, run: "
            'pip install ".[kubernetes]"'
        ) from None


def kubeconfig_of(place: Place) -> str | None:
    """Returns the kubeconfig files to read, or None if there are none."""
    named = place.kubeconfig or os.environ.get("KUBECONFIG") or "~/.kube/config"
    paths = (os.path.abspath(os.path.expanduser(path)) for path in named.split(os.pathsep))
    return os.pathsep.join(filter(os.path.isfile, paths)) or None


def is_in_pod() -> bool:
    return "KUBECONFIG" not in os.environ and _POD_NAMESPACE.exists()


def connect(place: Place) -> "Api":
    """Reads the kubeconfig, or in a pod that has none its service account. Makes no call."""
    require_extra()
    from kubernetes import config

    files = kubeconfig_of(place)
    if files is None and place.context is None and is_in_pod():
        return connect_from_pod(place.namespace)
    if files is None:
        raise InputError("There is no kubeconfig. Set KUBECONFIG, as you would for kubectl.")
    configuration = _new_configuration()
    try:
        config.load_kube_config(files, place.context, configuration)
        contexts, current = config.list_kube_config_contexts(files)
    except Exception as error:  # the loader lets through whatever a damaged file causes
        raise InputError(f"Cannot use {files}: {str(error).splitlines()[0]}") from None
    context = next(one for one in contexts if one["name"] == (place.context or current["name"]))
    namespace = place.namespace or context["context"].get("namespace", "default")
    return Api(configuration, Place(namespace=namespace, context=context["name"], kubeconfig=files))


def connect_from_pod(namespace: str | None = None) -> "Api":
    require_extra()
    from kubernetes import config

    if not _POD_NAMESPACE.exists():
        raise InputError("This pod has no service account token, which a master needs.")
    configuration = _new_configuration()
    config.load_incluster_config(configuration)
    configuration.proxy = None  # the one in the environment is for the user's data
    return Api(configuration, Place(namespace=namespace or _POD_NAMESPACE.read_text().strip()))


def _new_configuration() -> Any:
    from kubernetes.client import Configuration

    configuration = Configuration()
    configuration.connection_pool_maxsize = 32
    return configuration


class Api:
    """Calls one namespace of a cluster. Safe to share between threads.

    `resource` is a path such as "pods" or "pods/NAME/log". `secs` is the longest wait for the
    connection, and then for each piece of the answer. Within it, a call that the server puts off
    is repeated.
    """

    def __init__(self, configuration: Any, place: Place) -> None:
        from kubernetes.client.rest import RESTClientObject

        self.place, self.namespace = place, place.namespace
        self.answered_at: float | None = None  # by the API server's clock, in whole seconds
        self._configuration = configuration
        self._pool = RESTClientObject(configuration).pool_manager

    def get(self, resource: str, *, secs: float = CALL_SECS) -> Object | None:
        return self._call("GET", resource, tolerated=404, secs=secs)

    def list(self, resource: str, *, secs: float = CALL_SECS, **query: str) -> list[Object]:
        return self.read(resource, secs=secs, **query)["items"]

    def read(self, resource: str, *, secs: float = CALL_SECS, **query: str) -> Object:
        return self._call("GET", resource, query=query, secs=secs) or {}

    def create(self, resource: str, body: Object, **query: str) -> Object | None:
        """Creates an object and returns it, or returns None if the name is taken."""
        return self._call("POST", resource, body, query, tolerated=409)

    def patch(
        self, resource: str, changes: Object, *, secs: float = CALL_SECS, **query: str
    ) -> None:
        self._call("PATCH", resource, changes, query, secs=secs)

    def delete(self, resource: str, *, force: bool = False, secs: float = CALL_SECS) -> None:
        """Deletes an object and what it owns. A missing object is no error."""
        options = {
            "propagationPolicy": "Background",
            **({"gracePeriodSeconds": 0} if force else {}),
        }
        self._call("DELETE", resource, options, tolerated=404, secs=secs)

    def stream(self, resource: str, quiet_secs: float, **query: str) -> "Stream":
        """Opens an answer that comes in pieces, and may pause for up to `quiet_secs`."""
        return Stream(self._request("GET", resource, None, query, quiet_secs))

    def forward(self, pod: str, port: int) -> socket.socket:
        """Connects to a port on the pod's loopback, by way of the API server."""
        from kubernetes.client.rest import ApiException
        from kubernetes.stream.ws_client import portforward_call

        try:
            tunnel = portforward_call(
                self._configuration,
                "GET",
                self._url(f"pods/{pod}/portforward"),
                query_params=[("ports", str(port))],
                headers=self._login(),
            )
        except ApiException as error:
            raise ApiError(f"Cannot forward a port of pod {pod}: {error.reason}") from None
        return tunnel.socket(port)

    def _call(
        self,
        method: str,
        resource: str,
        body: Object | None = None,
        query: Mapping[str, str] | None = None,
        tolerated: int | None = None,
        secs: float = CALL_SECS,
    ) -> Object | None:
        deadline = time.monotonic() + secs

        def attempt() -> Object | None:
            left = max(deadline - time.monotonic(), _LEAST_PAUSE_SECS)
            try:
                response = self._request(method, resource, body, query or {}, left)
                return json.loads(Stream(response).read())
            except ValueError:
                host = self._configuration.host
                raise ApiError(f"{host} is not a Kubernetes API server.") from None
            except ApiError as error:
                if error.retry_secs is None and error.code == tolerated:
                    return None
                raise

        return tenacity.Retrying(
            retry=tenacity.retry_if_exception(lambda error: _retry_secs(error) is not None),
            wait=lambda state: _retry_secs(state.outcome and state.outcome.exception()) or 0,
            stop=tenacity.stop_before_delay(secs),
            reraise=True,
        )(attempt)

    def _request(
        self, method: str, resource: str, body: Object | None, query: Mapping[str, str], secs: float
    ) -> Any:
        import urllib3

        flavour = "merge-patch+json" if method == "PATCH" else "json"
        try:
            response = self._pool.request(
                method,
                f"{self._url(resource)}?{urlencode(query)}",
                body=None if body is None else json.dumps(body).encode(),
                headers={"Content-Type": f"application/{flavour}", **self._login()},
                timeout=urllib3.Timeout(connect=min(_CONNECT_SECS, secs), read=secs),
                retries=False,
                preload_content=False,
            )
        except (urllib3.exceptions.HTTPError, OSError) as error:
            host = self._configuration.host
            raise ApiError(f"Cannot reach the cluster at {host}: {_cause(error)}.") from None
        with contextlib.suppress(ValueError):
            self.answered_at = parsedate_to_datetime(response.headers.get("Date", "")).timestamp()
        if response.status >= 300:
            raise _refusal(method, response)
        return response

    def _url(self, resource: str) -> str:
        host = self._configuration.host.rstrip("/")
        if resource.startswith("/"):
            return host + resource
        group = group_of(resource)
        root = f"apis/{group}" if group else "api"
        return f"{host}/{root}/v1/namespaces/{self.namespace}/{resource}"

    def _login(self) -> dict[str, str]:
        """Returns the headers that authenticate a call. They are made anew, as tokens expire."""
        settings = self._configuration.auth_settings().values()
        return {one["key"]: one["value"] for one in settings if one["value"]}


class Stream:
    def __init__(self, response: Any) -> None:
        self._response = response

    def piece(self) -> bytes:
        """Waits for more of the answer, and returns it. Returns no bytes at the end."""
        import urllib3

        try:
            return self._response.read1(1 << 20)
        except (urllib3.exceptions.HTTPError, OSError) as error:
            self._response.close()
            raise ApiError(f"The cluster's answer broke off: {_cause(error)}.") from None

    def read(self) -> bytes:
        return b"".join(iter(self.piece, b""))


def _cause(error: BaseException) -> str:
    while inner := error.__cause__ or error.__context__:
        error = inner
    if isinstance(error, TimeoutError):
        return "no answer in time"
    return getattr(error, "strerror", None) or str(error)


def _refusal(method: str, response: Any) -> ApiError:
    code, content = response.status, Stream(response).read()
    try:
        answer = json.loads(content)
        message, reason = answer["message"], answer.get("reason")
    except (ValueError, KeyError, TypeError):
        message, reason = f"The cluster answered with HTTP status {code}.", None
    if code == 401:
        message = "The cluster does not accept these credentials (Unauthorized). Log in again."
    if code in (429, 503) and (secs := response.headers.get("Retry-After", "")).isdecimal():
        return ApiError(message, code, max(int(secs), _LEAST_PAUSE_SECS))
    if method == "POST" and reason == "Conflict":  # over a quota's count; a name is AlreadyExists
        return ApiError(message, code, _LEAST_PAUSE_SECS)
    return ApiError(message, code)


def group_of(resource: str) -> str:
    return _GROUPS.get(resource.partition("/")[0], "")


def _retry_secs(error: object) -> float | None:
    return error.retry_secs if isinstance(error, ApiError) else None
