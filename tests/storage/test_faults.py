"""Faults that the test S3 server cannot stage, on stand-ins."""

from datetime import UTC, datetime
from unittest.mock import Mock

import pytest
from fsspec.implementations.memory import MemoryFileSystem

from elasticdl.storage import open_store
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
