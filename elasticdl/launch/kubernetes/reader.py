"""A reader pod: it serves a job directory to a user who cannot reach the volume or the bucket.

It listens on its own loopback, so the only way in is a port-forward, which the cluster's RBAC
guards. It ends by itself once nobody asks.
"""

import argparse
import json
import threading
from http import HTTPStatus
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from typing import Any

from elasticdl.checkpoint.directory import JobDirectory
from elasticdl.errors import ElasticDLError
from elasticdl.job.addresses import LOOPBACK
from elasticdl.launch.kubernetes.admission import is_in_use
from elasticdl.launch.kubernetes.manifests import READER_PORT
from elasticdl.launch.redis.access import remove_tables

IDLE_SECS = 300.0


class Reader(ThreadingHTTPServer):
    def __init__(self, job_dir: str, name: str, run: str, namespace: str) -> None:
        super().__init__((LOOPBACK, READER_PORT), _Handler)
        self.was_asked = threading.Event()
        self._directory, self._owner, self._run = JobDirectory(job_dir), (name, namespace), run

    def answer(self, call: str, arguments: list[Any]) -> bytes:
        self.was_asked.set()
        store = self._directory.store
        if call == "read":
            return store.read(*arguments)
        calls: dict[str, Any] = {"stat": store.stat, "scan": store.scan, "delete": self._delete}
        return json.dumps(calls[call](*arguments)).encode()

    def _delete(self) -> None:
        """A job that was refused may point at the directory of another."""
        directory = self._directory
        spec = directory.spec() if directory.holds_job() else None
        is_own = spec is not None and (spec.name, spec.pod_namespace) == self._owner
        if is_own and not is_in_use(directory, self._run):
            remove_tables(directory)
            directory.delete()


class _Handler(BaseHTTPRequestHandler):
    server: Reader
    protocol_version = "HTTP/1.1"
    disable_nagle_algorithm = True

    def do_POST(self) -> None:
        arguments = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
        try:
            code, content = HTTPStatus.OK, self.server.answer(self.path.lstrip("/"), arguments)
        except FileNotFoundError as error:
            code, content = HTTPStatus.NOT_FOUND, str(error).encode()
        except (ElasticDLError, ValueError) as error:
            code, content = HTTPStatus.BAD_GATEWAY, str(error).encode()
        self.send_response_only(code)
        self.send_header("Content-Length", str(len(content)))
        self.end_headers()
        self.wfile.write(content)


def main() -> None:
    parser = argparse.ArgumentParser()
    for flag in ("--job-dir", "--name", "--run", "--namespace"):
        parser.add_argument(flag, required=True)
    reader = Reader(**vars(parser.parse_args()))
    threading.Thread(target=reader.serve_forever, daemon=True).start()
    while reader.was_asked.wait(IDLE_SECS):
        reader.was_asked.clear()


if __name__ == "__main__":
    main()
