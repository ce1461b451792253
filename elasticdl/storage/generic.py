"""A folder at any other URL that fsspec can open, such as gs://, abfs:// or https://."""

import contextlib
import errno
import sys
import tempfile
from collections.abc import Callable
from typing import Any, TypeVar

import fsspec

from elasticdl.errors import InputError, StorageError
from elasticdl.storage.retry import PATIENCE_SECS, retried
from elasticdl.storage.store import Content, FileInfo, Store, checked, pieces_of

# Elsewhere fsspec's "create" mode looks first and writes afterwards, so two writers could win.
_EXCLUSIVE_SCHEMES = ("gs", "gcs", "abfs", "az", "memory")
_VERSION_KEYS = ("generation", "etag", "ETag", "mtime", "last_modified", "created")

T = TypeVar("T")


class FsspecStore(Store):
    def __init__(self, url: str) -> None:
        self.url = url
        self._scheme = url.partition("://")[0]
        try:
            self._files, self._root = fsspec.url_to_fs(url, use_listings_cache=False)
        except (ImportError, ValueError) as error:
            raise InputError(
                f"Cannot open {url}: {error}. Use a local path, an s3:// URL, or install the "
                f"fsspec package for {self._scheme}://."
            ) from None

    def read(self, name: str, start: int = 0, length: int | None = None) -> bytes:
        size = self.size(name)
        end = size if length is None else min(size, start + length)
        if start >= end:
            return b""
        content = self._run("read", name, lambda path: self._files.cat_file(path, start, end))
        if len(content) == size:  # a web server may ignore the range
            return content[start:end]
        return content

    def stat(self, name: str) -> FileInfo:
        details = self._run("read", name, self._files.info)
        if details["type"] != "file":
            raise FileNotFoundError(errno.ENOENT, "No such file", self.url_of(name))
        if details["size"] is None:
            raise StorageError(
                f"The server does not tell the size of {self.url_of(name)}. Download it first."
            )
        return _info(name, details)

    def write(self, name: str, data: Content, *, durable: bool = True) -> None:
        # A retry needs the bytes again, and a failing source must not publish half a file.
        with tempfile.NamedTemporaryFile() as spool:
            spool.writelines(pieces_of(data))
            spool.flush()
            self._run("write", name, lambda path: self._files.put_file(spool.name, path))

    def create(self, name: str, data: bytes) -> bool:
        if self._scheme not in _EXCLUSIVE_SCHEMES:
            raise StorageError(
                f"{self._scheme}:// cannot create a file exclusively, which a job directory "
                f"needs. Give --job-dir a local path or an s3:// URL, not {self.url}."
            )

        def put(path: str) -> bool:
            try:
                self._files.pipe_file(path, data, mode="create")
            except FileExistsError:
                # Even on our first attempt: gcsfs repeats a request whose reply was lost.
                return self._files.cat_file(path) == data
            return True

        return self._run("create", name, put)

    def scan(self, prefix: str = "") -> list[FileInfo]:
        try:
            found = self._run("list", prefix, lambda path: self._files.find(path, detail=True))
        except FileNotFoundError:
            return []
        root, folder = self._path(""), self._path(prefix)
        return sorted(
            _info(path[len(root) + 1 :], details)
            for path, details in found.items()
            if path.startswith(f"{folder}/") and not path.endswith("/")
        )

    def delete(self, name: str) -> None:
        with contextlib.suppress(FileNotFoundError):
            self._run("delete", name, self._files.rm_file)

    def _path(self, name: str) -> str:
        return f"{self._root.rstrip('/')}/{checked(name)}".rstrip("/")

    def _run(self, verb: str, name: str, request: Callable[[str], T]) -> T:
        path, action = self._path(name), f"{verb} {self.url_of(name)}"

        def attempt() -> T:
            try:
                return request(path)
            except Exception as error:
                if self._scheme not in ("http", "https"):
                    raise
                # fsspec calls a web page missing whatever kept it from getting the page.
                cause = (isinstance(error, FileNotFoundError) and error.__cause__) or error
                if _status(cause) in (404, 410):
                    raise FileNotFoundError(errno.ENOENT, "No such file", path) from None
                raise cause from None

        try:
            return retried(action, attempt, _is_transient, PATIENCE_SECS)
        except (FileNotFoundError, StorageError):
            raise
        except Exception as error:  # each fsspec package raises its own types
            raise StorageError(
                f"Cannot {action}: {error}. Check the URL and your credentials for it."
            ) from error


def _info(name: str, details: dict[str, Any]) -> FileInfo:
    version = next((str(details[key]) for key in _VERSION_KEYS if key in details), "")
    return FileInfo(name, details["size"], version)


def _status(error: BaseException) -> int:
    status = getattr(error, "status", None) or getattr(error, "code", None)
    return status if isinstance(status, int) else 0


def _is_transient(error: Exception) -> bool:
    if (status := _status(error)) == 429 or (status // 100 == 5 and status != 501):
        return True
    kinds: tuple[type, ...] = (ConnectionError, TimeoutError)
    if aiohttp := sys.modules.get("aiohttp"):  # optional, and loaded if the error is its own
        kinds += (aiohttp.ClientConnectionError, aiohttp.ClientPayloadError)
    return isinstance(error, kinds) and "CERTIFICATE_VERIFY_FAILED" not in str(error)
