"""The server over a real socket, in this process."""

import contextlib
import gc
import gzip
import http.client
import json
import queue
import socket
import threading
import weakref
from concurrent.futures import ThreadPoolExecutor
from urllib.parse import urlsplit

import numpy as np
import pytest

from elasticdl.errors import InputError
from elasticdl.serving.server import batcher, limits, model
from elasticdl.serving.server.access import Access
from elasticdl.serving.server.running import Server
from tests.end_to_end.harness import wait_until
from tests.serving.server.stepped_job import RANKER, SteppedJob, sales

pytestmark = pytest.mark.slow

RECORDS = sales(64)
MODEL, PREDICT = "/v1/models/shop", "/v1/models/shop:predict"
TOKEN = "0123456789abcdef"
GATE = """
import threading
gate = threading.Event()
gate.set()

def transform(columns, mode):
    gate.wait()
    features = {name: columns[name] for name in ("user", "item", "price")}  # a secret line
    return features if mode == "prediction" else (features, columns["y"])
"""


class Client:
    def __init__(self, server, url):
        self.server, self.port = server, urlsplit(url).port

    def ask(self, path, body=None, **headers):
        """The status, and the body as JSON or text."""
        with contextlib.closing(http.client.HTTPConnection("127.0.0.1", self.port)) as link:
            body = json.dumps(body) if isinstance(body, dict) else body
            link.request("GET" if body is None else "POST", path, body, headers)
            reply = link.getresponse()
            is_json = reply.getheader("Content-Type").startswith("application/json")
            return reply.status, (json.loads if is_json else bytes.decode)(reply.read())

    def is_ready(self):
        return self.ask("/healthz")[0] == 200

    def await_waiting(self, count):
        line = f"elasticdl_serve_waiting_requests {count}.0"
        wait_until(lambda: line in self.ask("/metrics")[1], line)

    def is_closed(self):
        with socket.socket() as link:
            return link.connect_ex(("127.0.0.1", self.port)) != 0


@contextlib.contextmanager
def serving(job, token_file=None):
    server = Server(job.directory, None, "job", job.build, "shop", Access("127.0.0.1", token_file))
    urls = queue.SimpleQueue()
    with ThreadPoolExecutor(1) as pool:
        running = pool.submit(server.run, "127.0.0.1", 0, urls.put)
        try:
            yield Client(server, urls.get(timeout=60))
        finally:
            server.stop()
            running.result()


@pytest.fixture(scope="module")
def job(tmp_path_factory):
    job = SteppedJob(tmp_path_factory.mktemp("job"), RANKER + GATE, RECORDS)
    with serving(job) as client:  # it waits for a job that has no checkpoint yet
        wait_until(lambda: "no checkpoint" in str(client.ask(MODEL)[1]), "the reason")
        assert client.ask(MODEL)[1]["model_version_status"][0]["state"] == "LOADING"
        assert [client.ask(path)[0] for path in ("/healthz", "/livez")] == [503, 200]
        assert client.ask(PREDICT, {"instances": RECORDS[:1]})[0] == 503
        job.train(4).checkpoint()
        wait_until(client.is_ready, "a version")
    return job


@pytest.fixture(scope="module")
def client(job):
    with serving(job) as client:
        wait_until(client.is_ready, "a version")
        yield client


def test_it_speaks_the_api_of_tensorflow_serving(job, client):
    records = RECORDS[20:25]
    expected = job.predict(records)
    columns = {name: [record[name] for record in records] for name in records[0]}
    for path, body, key in [
        (PREDICT, {"instances": records}, "predictions"),
        (PREDICT, {"inputs": columns, "signature_name": "serving_default"}, "outputs"),
        (f"{MODEL}/versions/4:predict", {"instances": records}, "predictions"),
    ]:
        status, reply = client.ask(path, body)
        assert (status, reply["version"]) == (200, "4")
        np.testing.assert_allclose(reply[key], expected, atol=1e-6)
    body = json.dumps({"instances": records}).encode()
    assert client.ask(PREDICT, gzip.compress(body), **{"Content-Encoding": "gzip"})[0] == 200
    assert client.ask(PREDICT, iter([body[:9], body[9:]]), Expect="100-continue")[0] == 200

    status = {"error_code": "OK", "error_message": ""}
    entry = {"version": "4", "state": "AVAILABLE", "status": status}
    assert client.ask(MODEL) == client.ask(f"{MODEL}/versions/4")
    assert client.ask(MODEL) == (200, {"model_version_status": [entry]})
    assert "elasticdl_serve_version 4.0" in client.ask("/metrics")[1]

    items = [{"item": item, "user": 1} for item in (101, 101.0, "101", "unseen")]
    vectors = client.ask(PREDICT, {"signature_name": "items", "instances": items})[1]["predictions"]
    assert vectors[0] == vectors[1] == vectors[2] != vectors[3] == [0, 0, 0]


@pytest.mark.parametrize(
    ("path", "body", "status", "words"),
    [
        (PREDICT, b"{", 400, "not JSON"),
        (PREDICT, b"[" * 100_000, 400, "not JSON"),
        (PREDICT, b'{"instances": ["\xff"]}', 400, "not JSON"),
        (PREDICT, b"[]", 400, '"instances" or "inputs"'),
        (PREDICT, {"instances": [], "inputs": []}, 400, '"instances" or "inputs"'),
        (PREDICT, {"instances": []}, 400, '"instances" has no records'),
        (PREDICT, {"instances": {}}, 400, '"instances" must'),
        (PREDICT, {"instances": [1]}, 400, "instances[0] must be an object of: user, item"),
        (PREDICT, {"instances": [RECORDS[0], "abcd"]}, 400, "instances[1] must be an object"),
        (PREDICT, {"instances": [{}]}, 400, "lacks: user, item, price"),
        (PREDICT, {"instances": RECORDS, "signature": "a"}, 400, "'signature'"),
        (PREDICT, {"instances": RECORDS, "signature_name": "a"}, 400, "serving_default, items"),
        (PREDICT, {"instances": [{"user": 1}], "signature_name": "items"}, 400, "lacks: item"),
        (PREDICT, {"inputs": {"user": [1], "item": []}}, 400, 'inputs["item"] has 0 values'),
        (PREDICT, {"inputs": {"user": 1}}, 400, 'inputs["user"] must be a list'),
        (PREDICT, {"instances": [{"item": {"b64": "?"}}]}, 400, '"item" has a "b64"'),
        (PREDICT, {"instances": [RECORDS[0] | {"price": "x"}]}, 400, 'instances[0]: "price"'),
        (PREDICT, {"instances": [RECORDS[0] | {"price": [1, 2]}]}, 400, '"price" has the shape'),
        (PREDICT, {"instances": [{"user": 1, "item": "a"}]}, 400, "KeyError: 'price'"),
        (PREDICT, {"instances": [0] * 10_001}, 413, '"instances" has 10,001 records'),
        (f"{MODEL}/versions/3:predict", {"instances": RECORDS}, 404, "but 4 is"),
        (f"{MODEL}/versions/3", None, 404, "but 4 is"),
        ("/v1/models/other:predict", {}, 404, PREDICT),
        (PREDICT, None, 405, "POST"),
    ],
    ids=lambda value: value[:40] if isinstance(value, str) else "",
)
def test_a_bad_request_is_told_what_is_wrong(client, path, body, status, words):
    found, reply = client.ask(path, body)
    assert found == status and words in reply["error"], reply
    assert "secret" not in reply["error"] and "model.py" not in reply["error"]


def test_a_body_that_is_too_large_or_too_slow_is_refused(client, monkeypatch):
    assert client.ask(PREDICT, b"", **{"Content-Length": str(1 << 40)})[0] == 413
    inflating = gzip.compress(b" " * (limits.MAX_BODY_BYTES + 1))
    assert client.ask(PREDICT, inflating, **{"Content-Encoding": "gzip"})[0] == 413
    assert client.ask(PREDICT, b"not gzip", **{"Content-Encoding": "gzip"})[0] == 400
    monkeypatch.setattr(limits, "BODY_SECS", 0.01)
    assert client.ask(PREDICT, b"{", **{"Content-Length": "2"})[0] == 408
    client.await_waiting(0)


def test_web_pages_are_kept_out_and_other_machines_need_the_token(job, client, tmp_path):
    body = {"instances": RECORDS[:1]}
    assert client.ask(PREDICT, body, Origin="http://page.example")[0] == 403
    assert client.ask(MODEL, Host="page.example:8501")[0] == 403
    assert [client.ask(MODEL, Host=host)[0] for host in ("localhost", "[::1]:80")] == [200, 200]
    for host in ("0.0.0.0", "", "::", "localhost.example"):
        with pytest.raises(InputError, match="needs --token-file"):
            Access(host, None)
    file = tmp_path / "token"
    for words in ("Cannot read", "must hold one word"):
        with pytest.raises(InputError, match=words):
            Access("0.0.0.0", str(file))
        file.write_text("\n")

    file.write_text(f"{TOKEN}\n")
    with serving(job, str(file)) as guarded:
        wait_until(guarded.is_ready, "a version")  # which takes no token
        assert [guarded.ask(path)[0] for path in (MODEL, "/metrics", "/livez")] == [401, 401, 200]
        for wrong in ("", "Bearer ", f"Bearer {TOKEN[:-1]}", f"Basic {TOKEN}", "Bearer é"):
            assert guarded.ask(PREDICT, body, Authorization=wrong)[0] == 401
        assert guarded.ask(PREDICT, body, Authorization=f"Bearer {TOKEN}", Host="shop")[0] == 200


def test_a_full_queue_refuses_and_the_end_answers_what_has_begun(job, monkeypatch):
    gate, body = job.replica.module.transform.__globals__["gate"], {"instances": RECORDS[:2]}
    monkeypatch.setattr(limits, "MAX_WAITING_REQUESTS", 4)
    with serving(job) as client, ThreadPoolExecutor(4) as pool, contextlib.ExitStack() as stack:
        wait_until(client.is_ready, "a version")
        stack.callback(gate.set)
        gate.clear()
        answers = [pool.submit(client.ask, PREDICT, body) for _ in range(3)]
        client.await_waiting(3)
        assert client.ask(PREDICT, b"{")[0] == 400  # it does not wait for the model
        half_sent, text = threading.Event(), json.dumps(body).encode()
        halves = (text[:9] if first else half_sent.wait() and text[9:] for first in (True, False))
        stack.callback(half_sent.set)
        answers.append(pool.submit(client.ask, PREDICT, halves))
        client.await_waiting(4)
        assert client.ask(PREDICT, body)[0] == 503

        client.server.stop()
        wait_until(client.is_closed, "the port to close")
        stack.close()
        assert [answer.result()[0] for answer in answers] == [200] * 4


def test_a_request_whose_client_has_gone_is_dropped_while_the_model_is_busy(
    job, client, monkeypatch
):
    gate, body = job.replica.module.transform.__globals__["gate"], {"instances": RECORDS[:2]}
    is_busy, read, held = threading.Event(), model.ServedModel.read, []

    def noting(served, body):
        held.append(weakref.ref(records := read(served, body)))
        return records

    def is_dropped():
        gc.collect()
        return held[1]() is None

    monkeypatch.setattr(model.ServedModel, "read", noting)
    monkeypatch.setattr(gate, "wait", lambda wait=gate.wait: is_busy.set() or wait())
    with ThreadPoolExecutor(1) as pool, contextlib.ExitStack() as stack:
        stack.callback(gate.set)
        gate.clear()
        first = pool.submit(client.ask, PREDICT, body)
        assert is_busy.wait(60)
        with contextlib.closing(http.client.HTTPConnection("127.0.0.1", client.port)) as link:
            link.request("POST", PREDICT, json.dumps(body))
            wait_until(lambda: len(held) == 2, "the request to be read")
        client.await_waiting(1)
        wait_until(is_dropped, "its records to be freed")
        stack.close()
        assert first.result()[0] == 200


@pytest.mark.parametrize("next_run", ["computes", "fails", "is stuck"])
def test_an_answer_that_is_held_for_the_next_run_goes_out(job, client, monkeypatch, next_run):
    gate, body = job.replica.module.transform.__globals__["gate"], {"instances": RECORDS[:2]}
    begun, transforms, may_compute = queue.SimpleQueue(), threading.Semaphore(0), threading.Event()
    predict, computed, inside = job.replica.predict, [], client.server._batcher

    def second_waits(*arguments, **options):
        assert not computed or may_compute.wait(60)
        computed.append(True)
        return predict(*arguments, **options)

    monkeypatch.setattr(gate, "wait", lambda: begun.put(None) or transforms.acquire(timeout=60))
    monkeypatch.setattr(job.replica, "predict", second_waits)
    if next_run != "is stuck":
        monkeypatch.setattr(batcher, "HOLD_SECS", 600)
    with ThreadPoolExecutor(2) as pool, contextlib.ExitStack() as stack:
        stack.callback(may_compute.set)
        stack.callback(transforms.release)
        first = pool.submit(client.ask, PREDICT, body)
        begun.get(timeout=60)
        without_price = {"instances": [{"user": 1, "item": "a"}]}
        second = pool.submit(client.ask, PREDICT, without_price if next_run == "fails" else body)
        wait_until(lambda: inside._queue, "the second request to be read")
        transforms.release()
        begun.get(timeout=60)
        if next_run != "is stuck":
            assert inside._held and not first.done()
            transforms.release()
        assert first.result(timeout=50)[0] == 200 and len(computed) == 1
        stack.close()
        assert (
            second.result()[0] == 400 if next_run == "fails" else second.result() == first.result()
        )


def test_a_port_that_is_taken_is_bad_input(job, client):
    server = Server(job.directory, None, "job", job.build, "shop", Access("127.0.0.1", None))
    with pytest.raises(InputError, match="Choose another --port"):
        server.run("127.0.0.1", client.port, print)


def test_reading_a_large_request_holds_up_no_other(client, monkeypatch):
    began, may_end, read = threading.Event(), threading.Event(), model.ServedModel.read

    def slowly(served, body):
        if len(body) > 1 << 20:
            began.set()
            assert may_end.wait(60)
        return read(served, body)

    monkeypatch.setattr(model.ServedModel, "read", slowly)
    body = json.dumps({"instances": RECORDS[:1]})
    with ThreadPoolExecutor(1) as pool:
        large = pool.submit(client.ask, PREDICT, body + " " * (1 << 20))
        assert began.wait(60)
        small = client.ask(PREDICT, body)
        may_end.set()
        assert large.result() == small and small[0] == 200
