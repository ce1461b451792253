"""Faults that the test S3 server cannot stage, on stand-ins."""

import threading
from datetime import UTC, datetime
from http.server import BaseHTTPRequestHandler, HTTPServer
from unittest.mock import Mock

import pytest
from fsspec.implementations.memory import MemoryFileSystem
from urllib3.exceptions import DecodeError, SSLError

from elasticdl.errors import StorageError
from elasticdl.storage import open_store, retry
from elasticdl.storage.s3 import S3Store


@pytest.fixture
def client(monkeypatch):
    client = Mock()
    monkeypatch.setattr(S3Store, "_client", lambda _: client)
    return client


def test_a_large_write_aborts_only_old_uploads_of_its_own_file(client):
    old, new = datetime(2020, 1, 1, tzinfo=UTC), datetime.now(UTC)
    uploads = [("d/out", old), ("d/out", new), ("d/out.bak", old), ("d/x/y", old), ("d2/z", old)]
    client.list_multipart_uploads = lambda Bucket, Prefix: {
        "Uploads": [
            {"Key": key, "UploadId": number, "Initiated": began}
            for number, (key, began) in enumerate(uploads)
            if key.startswith(Prefix)
        ]
    }
    client.create_multipart_upload.return_value = {"UploadId": "mine"}
    client.upload_part.return_value = {"ETag": "tag"}
    aborted = []
    client.abort_multipart_upload = lambda UploadId, **_: aborted.append(UploadId)
    store = S3Store("s3://bucket/d")
    store.write("out", bytes(16 << 20))
    assert aborted == [0]
    aborted.clear()
    store.discard_abandoned_writes()
    assert aborted == [0, 2, 3]


def test_a_creator_wins_though_its_library_sent_the_request_twice(monkeypatch, tmp_path):
    pipe = MemoryFileSystem.pipe_file

    def twice(*arguments, **options):
        pipe(*arguments, **options)
        pipe(*arguments, **options)

    monkeypatch.setattr(MemoryFileSystem, "pipe_file", twice)
    store = open_store(f"memory://{tmp_path.name}")
    assert store.create("slot", b"mine")
    assert not store.create("slot", b"theirs")


@pytest.fixture
def web():
    """A store on a web server, and the replies that it gives before it gives good ones."""
    replies = []

    class Handler(BaseHTTPRequestHandler):
        def do_GET(self):
            reply = replies.pop(0) if replies else 200
            if reply == "hang up":
                return
            self.send_response(200 if reply == "cut" else reply)
            self.send_header("Content-Length", "4")
            self.end_headers()
            if self.command == "GET":
                self.wfile.write(b"da" if reply == "cut" else b"data")

        do_HEAD = do_GET

    with HTTPServer(("127.0.0.1", 0), Handler) as server:
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        yield open_store(f"http://127.0.0.1:{server.server_port}/folder"), replies
        server.shutdown()


@pytest.mark.parametrize("faults", [[503, 503], [200, "cut"], ["hang up"] * 4])
def test_a_web_servers_brief_fault_is_ridden_out(web, faults):
    store, replies = web
    replies += faults
    assert store.read("file") == b"data"
    assert not replies


def test_a_file_on_the_web_is_missing_only_if_the_server_says_so(web):
    store, replies = web
    replies += [404, 404, 410, 410, 403, 403]
    assert not store.exists("file")
    assert not store.exists("file")
    with pytest.raises(StorageError, match=r"403.*credentials"):
        store.exists("file")


def test_patience_is_counted_from_the_first_failure(monkeypatch):
    clock = Mock()
    clock.monotonic.return_value = 0
    monkeypatch.setattr(retry, "time", clock)

    def slow():
        clock.monotonic.return_value += 200
        raise ConnectionResetError

    with pytest.raises(StorageError, match="after trying for 120 s"):
        retry.retried("write x", slow, lambda _: True, 120)
    assert clock.monotonic.return_value == 400


def test_a_download_that_breaks_in_tls_is_repeated(client):
    body = Mock()
    body.read.side_effect = [SSLError("bad record mac"), b"data", DecodeError("garbled")]
    client.get_object.return_value = {"Body": body}
    store = S3Store("s3://bucket")
    assert store.read("file") == b"data"
    with pytest.raises(StorageError, match="Cannot read s3://bucket/file: garbled"):
        store.read("file")
