"""Indexes a data set: one pass, in parallel, after which any range of records is cheap to read."""

import threading
from collections.abc import Mapping, Sequence

from elasticdl.data.arrays import TEXT_DTYPES
from elasticdl.data.formats.detection import sources_of
from elasticdl.data.formats.odps import table_sources
from elasticdl.data.formats.source import Source
from elasticdl.data.listing import digest_of, is_table, list_files, root_of
from elasticdl.data.manifest import Column, Manifest
from elasticdl.data.names import listed, loose, match_names
from elasticdl.data.options import DataOptions
from elasticdl.data.parallel import THREADS, ordered_map
from elasticdl.data.scan import Scan
from elasticdl.data.survey import ColumnSurvey, Survey
from elasticdl.errors import InputError
from elasticdl.storage import Store, normalize_url, open_store, split_url

_MOST_FILES_LISTED = 1000
_MOST_NOTES = 20


def build_manifest(
    source: str, options: DataOptions, cache_url: str | None, *, like: Manifest | None = None
) -> Manifest:
    """Checks every record, and transcodes into `cache_url` what cannot be read in ranges.

    Columns that `like` has too get its names, order and types. Without a `cache_url` nothing is
    written, and the manifest only describes the data.
    """
    source = normalize_url(source)
    if is_table(source):
        return index_sources(source, table_sources(source, options), options, cache_url, like=like)
    files = list_files(source)
    sources = sources_of(files, root_of(source, files), options, like)
    manifest = index_sources(source, sources, options, cache_url, like=like)
    listing = tuple(files) if len(files) <= _MOST_FILES_LISTED else ()
    return manifest.model_copy(update={"files": listing, "listing_digest": digest_of(files)})


def index_sources(
    name: str,
    sources: Sequence[Source],
    options: DataOptions,
    cache_url: str | None,
    *,
    like: Manifest | None = None,
) -> Manifest:
    """What `build_manifest` does once it has found the sources. They need not be files."""
    cache = open_store(cache_url) if cache_url else None
    known = {loose(column.name): column for column in like.columns} if like else {}
    types = {key: column.dtype for key, column in known.items() if column.dtype in TEXT_DTYPES}
    types |= {loose(column): dtype for column, dtype in options.column_types.items()}
    scans = _scan(sources, types, cache)
    survey = _combine(name, scans)

    # Only now is it known which columns are text, whose cells must be kept as they were written.
    late = {}
    for column, found in survey.columns.items():
        if found.dtype == "string" and loose(column) not in types:
            trained = known.get(loose(column))
            is_number = trained and "string" in found.dtypes
            late[loose(column)] = trained.dtype if trained and is_number else "string"
    if stale := [scan for scan in scans if _differs(scan.survey, late)]:
        fresh = {s.source: s for s in _scan([s.source for s in stale], types | late, cache)}
        scans = [fresh.get(scan.source, scan) for scan in scans]
        survey = _combine(name, scans)
        for part in (part for scan in stale for part in scan.parts):
            if cache and part.layout == "blocks":
                cache.delete(split_url(part.files[0].url)[1])

    if like is None:
        _check_named(name, survey, options, sources[0].params.columns or ())
    columns = _columns(survey, like, is_sparse=any(source.is_sparse for source in sources))
    return Manifest(
        source=name,
        records=survey.records,
        record_bytes=sum(found.mean_bytes(c.dtype, survey.records) for c, found in columns),
        columns=tuple(column for column, _ in columns),
        parts=tuple(part for scan in scans for part in scan.parts),
        formats=tuple(dict.fromkeys(source.format for source in sources)),
        options=options,
        classes=sources[0].classes,
        notes=_notes(sources),
    )


def _scan(sources: Sequence[Source], types: Mapping[str, str], cache: Store | None) -> list[Scan]:
    threads_each, abandoned = max(1, THREADS // max(len(sources), 1)), threading.Event()
    scans = [Scan(source, types, threads_each, abandoned) for source in sources]
    threads = min(THREADS, len(scans))
    return list(ordered_map(lambda scan: scan.run(cache), scans, threads, abandoned))


def _differs(survey: Survey, types: Mapping[str, str]) -> bool:
    return any(
        loose(name) in types and column.dtypes - {types[loose(name)]}
        for name, column in survey.columns.items()
    )


def _combine(name: str, scans: Sequence[Scan]) -> Survey:
    filled = [scan for scan in scans if scan.survey.records]
    if not filled:
        raise InputError(f"{name} has no records. Check that it was written in full.")
    total = Survey()
    for scan in filled:
        if not (scan.source.is_sparse and filled[0].source.is_sparse):
            _check_same_columns(filled[0], scan)
        total.merge(scan.survey, scan.source.origin)
    for column in [column for column, found in total.columns.items() if not found.dtypes]:
        if any(other.startswith(f"{column}.") for other in total.columns):
            del total.columns[column]  # where a nested object was null
    if not total.columns:
        raise InputError(
            f"The records of {name} have no columns. Check the files, and the names in "
            '--data-reader-params "columns=..." if you gave any.'
        )
    return total


def _check_same_columns(one: Scan, other: Scan) -> None:
    for has, lacks in ((one, other), (other, one)):
        names, theirs = list(has.survey.columns), list(lacks.survey.columns)
        matches = zip(names, match_names(names, theirs), strict=True)
        if absent := [name for name, match in matches if match is None]:
            raise InputError(
                f'Column "{absent[0]}" is in {has.source.origin}, but not in '
                f"{lacks.source.origin}, which has: {listed(theirs)}. Choose the files with a "
                "glob, or the columns that all have with --data-reader-params "
                "\"columns=['a','b']\"."
            )


def _check_named(name: str, survey: Survey, options: DataOptions, chosen: Sequence[str]) -> None:
    present = set(map(loose, survey.columns))
    for flag, names in (("--column-types", options.column_types), ("--data-reader-params", chosen)):
        for column in names:
            if loose(column) not in present:
                raise InputError(
                    f'Column "{column}" is not in {name}, but {flag} names it.\n'
                    f"The data has: {listed(survey.columns)}. Correct the flag."
                )


def _columns(
    survey: Survey, like: Manifest | None, is_sparse: bool
) -> list[tuple[Column, ColumnSurvey]]:
    left, columns = dict(survey.columns), []
    trained = like.columns if like else ()
    for model, name in zip(trained, match_names([c.name for c in trained], [*left]), strict=True):
        if name is not None:
            columns.append(_column(model.name, left.pop(name), model))
        elif is_sparse and model.missing:  # as in the training data, records may leave it out
            columns.append(_column(model.name, ColumnSurvey(missing=survey.records), model))
    return columns + [_column(name, found, None) for name, found in left.items()]


def _column(name: str, found: ColumnSurvey, model: Column | None) -> tuple[Column, ColumnSurvey]:
    dtype, shape = found.dtype, found.shape or ()
    if model is not None:
        is_widened = model.dtype.startswith("float") and dtype.startswith(("int", "uint"))
        if dtype == "null" or is_widened:
            dtype = model.dtype
        if model.shape == (None,) and not shape:
            shape = model.shape
    dtype = "float64" if dtype == "null" else dtype
    missing = 0 if shape and not found.shape else found.missing  # a missing list is an empty one
    return Column(name=name, dtype=dtype, shape=shape, missing=missing), found


def _notes(sources: Sequence[Source]) -> tuple[str, ...]:
    origins: dict[str, dict[str, None]] = {}
    for source in sources:
        for note in source.notes:
            origins.setdefault(note, {})[split_url(source.origin)[1]] = None
    return tuple(f"{listed(names, 2)}: {note}" for note, names in origins.items())[:_MOST_NOTES]
