"""A job's model, as it answers requests: each as if it had come alone."""

import contextlib
import itertools
from collections.abc import Callable, Hashable, Sequence

import numpy as np

from elasticdl.data.manifest import Column, Manifest
from elasticdl.data.names import listed
from elasticdl.engine.interface import Batch, Columns, FetchRows, Outputs, Replica
from elasticdl.errors import ElasticDLError, InputError
from elasticdl.job.mode import Mode
from elasticdl.job.tensors import Ids, Rows, Weights
from elasticdl.serving.server.protocol import DEFAULT_SIGNATURE, parse
from elasticdl.serving.server.records import Records, RecordTyper
from elasticdl.serving.server.usual import UsualParser
from elasticdl.serving.server.weights import ServedWeights

_TRIED_RECORDS = 16


class ServedModel:
    """Any thread may `read`. Only one at a time may use the rest.

    The module's `transform` sees one request at a time, since it may read across records. What it
    returns is joined with other requests' only if that needs no padding, and if the model has
    shown that it treats each record by itself.
    """

    def __init__(
        self, replica: Replica, trained: Manifest, sample: Columns, label: str | None = None
    ) -> None:
        self._replica, self._sample = replica, sample
        self._trained = trained.model_copy(update={"source": "the training data"})
        labels = [label, *label.split(",")] if label else []
        self._usual = UsualParser(trained)
        self._typers: dict[str, RecordTyper] = {}
        for name in replica.serving_shapes() or [DEFAULT_SIGNATURE]:
            if name == DEFAULT_SIGNATURE:
                self._typers[name] = RecordTyper(trained, replica.used_columns(), labels=labels)
            else:
                self._typers[name] = RecordTyper(trained, needed=replica.serving_columns(name))
        self.joins: set[str] = set()  # the signatures whose requests may share a batch
        self._same_ids: set[tuple[str, str, bool]] = set()

    def warm_up(self, weights: ServedWeights) -> None:
        """Runs each signature on the sample, so that no request waits for a trace."""
        for name in self._typers:
            with contextlib.suppress(ElasticDLError):  # a request may have what the sample lacks
                if self._treats_records_alone(name, weights.pull({})):
                    self.joins.add(name)

    def read(self, body: bytes) -> Records:
        """Raises InputError or RefusedError."""
        question = self._usual.parse(body) or parse(body)
        typer = self._typers.get(question.signature)
        if typer is None:
            raise InputError(
                f'"signature_name" is {question.signature!r:.80}, but the model has: '
                f"{listed(self._typers)}."
            )
        return typer.read(question)

    def answer(
        self,
        requests: Sequence[Records],
        weights: ServedWeights,
        on_compute: Callable[[int], None] = lambda _: None,
    ) -> list[Outputs | Exception]:
        """Each request's outputs, or the error that is its own.

        `on_compute` gets the number of records just before each run of the model.
        """
        results: dict[int, Outputs | Exception] = {}
        groups: dict[Hashable, dict[int, Batch]] = {}

        def predict(batch: Batch) -> Outputs:
            pulled = weights.pull(batch.ids)
            on_compute(batch.records)
            return self._replica.predict(batch, pulled, fetch_rows=weights.rows)

        for at, records in enumerate(requests):
            try:
                if len(requests) > 1 and records.question.signature in self.joins:
                    part = self._prepare_request(records, to_join=True)
                    groups.setdefault(self._replica.likeness(part) or at, {})[at] = part
                else:
                    results[at] = predict(self._prepare_request(records, to_join=False))
            except Exception as error:
                results[at] = error
        for group in groups.values():
            if len(group) > 1:
                with contextlib.suppress(Exception):  # alone, each shows whose fault it was
                    outputs = predict(self._replica.join(list(group.values())))
                    results |= zip(group, _split(outputs, list(group.values())), strict=True)
                    continue
            for at, part in group.items():
                try:
                    results[at] = predict(self._replica.join([part]))
                except Exception as error:
                    results[at] = error
        return [results[at] for at in range(len(requests))]

    def _prepare_request(self, records: Records, to_join: bool) -> Batch:
        for column in records.retyped:
            self._require_same_ids(column)
        name, place = records.question.signature, records.question.place
        if to_join and name == DEFAULT_SIGNATURE:
            part: Batch = self._replica.prepare_part(records.columns, 0, place)
            return part
        return self._prepare(name, records.columns, place)

    def _prepare(self, name: str, columns: Columns, locate: Callable[[int], str]) -> Batch:
        """Every request is batch 0, so that random numbers do not depend on when it came."""
        batch: Batch
        if name == DEFAULT_SIGNATURE:
            batch = self._replica.prepare(columns, Mode.PREDICTION, 0, locate)
        else:
            batch = self._replica.prepare_serving(name, columns, 0, locate)
        return batch

    def _require_same_ids(self, column: Column) -> None:
        if (key := (column.name, column.dtype, bool(column.missing))) not in self._same_ids:
            other = self._trained.model_copy(update={"source": "the request", "columns": (column,)})
            self._replica.require_same_ids(self._sample, self._trained, other)
            self._same_ids.add(key)

    def _treats_records_alone(self, name: str, weights: Weights) -> bool:
        """Whether some records get the same outputs alone as they get together.

        A model that pads text to the batch's longest, takes the batch's mean or draws random
        numbers does not. The rows are made up, since zeros would hide much of that.
        """
        replica, dims = self._replica, {one.key: one.dim for one in self._replica.info.tables}

        def made_up(ids: Ids) -> Rows:
            angles = {k: (v % 1009)[:, None] + np.arange(dims[k]) for k, v in ids.items()}
            return {key: np.sin(each, dtype=np.float32) / 8 for key, each in angles.items()}

        def predict(batch: Batch, rows: FetchRows = made_up) -> Outputs:
            given = Weights(weights.dense, weights.state, rows(batch.ids))
            return replica.predict(batch, given, fetch_rows=rows)

        predict(self._prepare(name, self._sample, str))
        groups: dict[Hashable, list[Batch]] = {}
        for record in _spread(self._sample):
            with contextlib.suppress(ElasticDLError):  # `transform` may need several records
                batch = self._prepare(name, record, str)
                groups.setdefault(replica.likeness(batch), []).append(batch)
        tried = [group for key, group in groups.items() if key is not None and len(group) > 1]
        return bool(tried) and all(
            _are_close(predict(batch), together)
            for group in tried
            for batch, together in zip(
                group, _split(predict(replica.join(group)), group), strict=True
            )
        )


def _spread(sample: Columns) -> list[Columns]:
    """Single records of the sample: the first, and those with its shortest and longest texts."""
    columns = dict(sample)
    chosen = list(range(min(len(next(iter(columns.values()))), _TRIED_RECORDS)))
    for values in columns.values():
        if values.dtype == object:
            sizes = [sum(map(len, cell)) for cell in values.reshape(len(values), -1)]
            chosen += [int(np.argmin(sizes)), int(np.argmax(sizes))]
    return [{name: v[at : at + 1] for name, v in columns.items()} for at in dict.fromkeys(chosen)]


def _split(outputs: Outputs, batches: Sequence[Batch]) -> list[Outputs]:
    bounds = itertools.accumulate((batch.records for batch in batches), initial=0)
    return [
        {name: values[start:stop] for name, values in outputs.items()}
        for start, stop in itertools.pairwise(bounds)
    ]


def _are_close(one: Outputs, other: Outputs) -> bool:
    """Equal but for rounding, which depends on the size of a matrix."""

    def agree(these: np.ndarray, those: np.ndarray) -> bool:
        if these.dtype.kind != "f" or these.shape != those.shape:
            return np.array_equal(these, those)
        return bool(
            np.abs(these - those).max(initial=0) <= 1e-6 + 1e-5 * np.abs(these).max(initial=0)
        )

    return all(agree(one[name], other[name]) for name in one)
