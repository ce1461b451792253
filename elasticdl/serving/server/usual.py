"""Reads the usual request quickly: each record has the same columns of the training data.

It gives the values that `protocol.parse` would, or else leaves the request to that.
"""

import functools
import importlib.util
import re
from collections.abc import Sequence
from typing import Any

import msgspec
import numpy as np
from msgspec.structs import astuple

from elasticdl.data.manifest import Manifest
from elasticdl.serving.server.limits import MAX_RECORDS
from elasticdl.serving.server.protocol import DEFAULT_SIGNATURE, Question, is_record
from elasticdl.serving.server.records import LONG_NUMBER, Fields, RecordTyper

if _HAS_SIMDJSON := importlib.util.find_spec("simdjson") is not None:  # not for Python 3.14
    import simdjson

_NUMBER: Any = int | float | None
_PLAIN: Any = _NUMBER | str | bool
_START = re.compile(rb'\s*{[^{]*?"(inputs|instances)"\s*:\s*(?:\[\s*)?(?={)')
_HEAD_BYTES = 1024
_MOST_LAYOUTS = 64

_Read = tuple[Fields, Any]  # and the signature's name


class UsualParser:
    """Any thread may use it."""

    def __init__(self, trained: Manifest) -> None:
        self._names = {*(column.name for column in trained.columns), *trained.unused_columns}
        numbers = RecordTyper(trained).numbers
        self._codes = {name: code for code, names in numbers.items() for name in names}
        self._numbers = frozenset(self._codes)
        self._decoder = functools.lru_cache(_MOST_LAYOUTS)(self._records_decoder)

    def parse(self, body: bytes) -> Question | None:
        if not (start := _START.match(body, 0, _HEAD_BYTES)):  # a guess, which parsing checks
            return None
        key = start[1].decode()
        try:
            read = self._by_field(body) if key == "inputs" else self._by_record(body, start.end())
        except (ValueError, RuntimeError, msgspec.MsgspecError):
            return None
        if read is None or not isinstance(read[1], str):
            return None
        counts = set(map(len, read[0].values()))
        if len(counts) != 1 or not 0 < (count := counts.pop()) <= MAX_RECORDS:
            return None
        checked = self._numbers if key == "instances" else frozenset()
        return Question(body, key, read[0], count, read[1] or DEFAULT_SIGNATURE, checked)

    def _by_field(self, body: bytes) -> _Read | None:
        """Plain numbers go straight into arrays, and never become Python's."""
        if not _HAS_SIMDJSON:
            return None
        lists = np.count_nonzero(np.frombuffer(body, np.uint8) == ord("["))  # `count` is slower
        if lists > len(self._names):
            return None
        request: Any = simdjson.Parser().parse(body)
        if sorted(request) not in (["inputs"], ["inputs", "signature_name"]):
            return None
        if not isinstance(content := request["inputs"], simdjson.Object):
            return None
        names = list(content)
        is_flat = lists == len(names)  # `as_buffer` would flatten a list of lists
        if not (is_flat and len(self._names.intersection(names)) == len(names)):
            return None
        fields: dict[str, Any] = {}
        floats = [np.zeros(1)]
        for name in names:
            if not isinstance(values := content[name], simdjson.Array):
                return None
            if (code := self._codes.get(name)) and (array := _as_array(values, code)) is not None:
                fields[name] = array
                if code == "d":
                    floats.append(array)
                continue
            fields[name] = values.as_list()
            if dict in set(map(type, fields[name])):
                return None
        is_exact = np.abs(np.concatenate(floats)).max() < LONG_NUMBER
        return (fields, request.get("signature_name", "")) if is_exact else None

    def _by_record(self, body: bytes, start: int) -> _Read | None:
        """Records become structs, which cost a third of what dicts do."""
        first = msgspec.json.decode(body[start : body.find(b"}", start) + 1])
        if not (is_record(first) and first.keys() <= self._names):
            return None
        request = self._decoder(tuple(first)).decode(body)
        columns = zip(*map(astuple, request.instances), strict=True)
        return dict(zip(first, columns, strict=True)), request.signature_name

    def _records_decoder(self, names: Sequence[str]) -> msgspec.json.Decoder:
        """For records of just these fields. Raises ValueError for a name that needs escapes."""
        kinds = (_NUMBER if name in self._numbers else _PLAIN | list[_PLAIN] for name in names)
        fields = [(f"f{at}", kind, msgspec.field(name=names[at])) for at, kind in enumerate(kinds)]
        record = msgspec.defstruct("Record", fields, forbid_unknown_fields=True, gc=False)
        parts: Any = [("instances", list[record]), ("signature_name", str, "")]  # type: ignore[valid-type]
        return msgspec.json.Decoder(msgspec.defstruct("Request", parts, forbid_unknown_fields=True))


def _as_array(values: Any, code: str) -> np.ndarray | None:
    """None unless they are all numbers of the kind that `code` names."""
    try:
        return np.frombuffer(values.as_buffer(of_type="d" if code == "d" else "i"), code)
    except (TypeError, ValueError):
        return None
