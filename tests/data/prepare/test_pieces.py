"""Data that is scanned in many pieces, by several workers, gives what one pass over it gives."""

import json
import random
import re

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from elasticdl.data.formats import detection, text
from elasticdl.data.listing import list_files
from elasticdl.data.options import DataOptions
from elasticdl.data.prepare import pieces, survey
from elasticdl.data.prepare.cache import DataCache
from elasticdl.data.prepare.index import build_manifest
from elasticdl.data.prepare.registry import restore_stage
from elasticdl.data.prepare.scan_stage import ScanStage
from elasticdl.data.read.reader import open_reader
from elasticdl.data.reading import Reading
from elasticdl.errors import InputError
from tests.data.rig import (
    WRITERS,
    as_lists,
    columns_of,
    index,
    put,
    recordio_chunk,
    tfrecord_frame,
    with_helpers,
    write_jsonl,
)
from tests.data.spellings import EVERY_SPELLING, clean_rows, saved


@pytest.fixture
def scanned(monkeypatch):
    """The cut of each piece that was scanned, or None for a whole one, and the types given."""
    calls, do = [], ScanStage.do

    def record(stage, piece, *rest):
        calls.append((stage._work.pieces[piece][2], stage._work.types))
        return do(stage, piece, *rest)

    monkeypatch.setattr(ScanStage, "do", record)
    return calls


def shared(source, cache, **flags):
    options = DataOptions.from_flags(**flags)
    return with_helpers(cache, lambda c: build_manifest(str(source), options, c), restore_stage)


def outcome(indexer, path, cache, **flags):
    try:
        manifest = indexer(path, cache, **flags)
    except InputError as error:
        return type(error), str(error)
    reader = open_reader(manifest)
    places = [reader.locate(n) for n in range(0, manifest.records, manifest.records // 9 + 1)]
    facts = manifest.model_dump(exclude={"parts"})
    # A note on decimal commas quotes the first that it saw, and reads a batch column by column.
    facts["notes"] = sorted(re.sub(", as in .*", "", note) for note in manifest.notes)
    return facts, repr(as_lists(columns_of(manifest))), places, reader.locate(manifest.records - 1)


@pytest.fixture
def compare(tmp_path, monkeypatch, scanned):
    """Reads a file whole, and in so many pieces. Returns the outcome, which must be the same."""

    def compare(path, count, **flags):
        whole = outcome(index, path, tmp_path / "whole", **flags)
        scanned.clear()
        with monkeypatch.context() as patch:
            patch.setattr(pieces, "PIECE_BYTES", path.stat().st_size // count + 1)
            assert outcome(shared, path, tmp_path / "cut", **flags) == whole
        return whole

    return compare


NEVER_CUT = ("utf-16", "gzip", "a mark and another encoding")


@pytest.mark.parametrize("spelling", EVERY_SPELLING)
@pytest.mark.slow
def test_every_spelling_of_a_table(spelling, compare, scanned, tmp_path):
    (spell, flags), draw = EVERY_SPELLING[spelling], random.Random(spelling)
    path = put(tmp_path / "data.csv", spell(clean_rows(draw.randrange(30, 60))))
    facts, *_ = compare(path, draw.randrange(3, 8), **flags)
    assert facts["records"] >= 30
    assert (scanned[0][0] is None) == spelling.startswith(NEVER_CUT)
    assert (scanned[-1][0] is None) == (scanned[0][0] is None or spelling == "totals")


def messy_table(draw):
    """Lines of CSV with quoted line breaks and some of the things that go wrong, and its flags."""
    texts = ["a", '"b,c"', '"d\ne"', '"f\n1,2,g\n3,4,h\n"', '"i""\n""j"', "k'\"", "é", "", "NA"]
    lines = [f"{n},{n % 7}.5,{draw.choice(texts)}" for n in range(100, draw.randrange(130, 170))]
    params = {}
    for line in draw.sample(
        ["", "id,x,text", "007,1,late", "1,NA,gap", "1,2", "1,2,\udcff", '1,2,"a"b', "Total,,"],
        draw.randrange(3),
    ):
        is_error = line in ("1,2", "1,2,\udcff", '1,2,"a"b')
        if not (is_error and params):  # of two errors, either may be named
            lines.insert(draw.choice([len(lines), draw.randrange(20, len(lines))]), line)
        params |= {"header": True} if is_error else {}
    table = "\n".join(["id,x,text", *lines, ""])
    if "\n1,2\n" in table and draw.random() < 0.5:
        params["skip_lines"] = [table[: table.index("\n1,2\n")].count("\n") + 2]
    types = {"column_types": "x=float32"} if draw.random() < 0.3 else {}
    content = table.replace("\n", draw.choice(["\n", "\r\n"])).encode(errors="surrogateescape")
    return content, {"data_reader_params": params, **types}


@pytest.mark.parametrize("seed", range(40))
@pytest.mark.slow
def test_messy_tables(seed, compare, tmp_path):
    content, flags = messy_table(draw := random.Random(seed))
    compare(put(tmp_path / "data.csv", content), draw.randrange(2, 12), **flags)


def test_a_cut_inside_quotes_is_joined_to_the_next_and_the_others_stand(compare, scanned, tmp_path):
    rows = [[str(n), "text"] for n in range(100, 200)]
    rows[50][1] = "1,text\n" * 10
    compare(put(tmp_path / "data.csv", saved(rows, ["id", "text"])), 6)
    first, again = [cut for cut, _ in scanned[:6]], [cut for cut, _ in scanned[6:]]
    starts = sorted(cut.start for cut in first)
    assert [(cut.start, cut.end) for cut in again] == [(starts[2], starts[4])]


@pytest.mark.parametrize(
    ("last", "flags", "expected"),
    [
        ("1;2;3", {}, "line 62: the row has 3 cells"),
        ('1;"2', {}, "line 62: a quote is never closed"),
        ("x;1,5", {"column_types": "id=int64"}, 'row 61 (line 62): column "id"'),
        ("1;1.5", {}, "could begin the decimals"),
        ("Alle;90", {}, "line 62: the row may be one of totals"),
        ("Subtotal;90" + "\n1;1,5" * 4, {}, "line 62: the row may be one of subtotals"),
        ("Total;90", {"column_types": "id=int64"}, "Line 62 is totals"),
        ("1;1,5\n" * 9 + "#REF!;1,5", {}, " on line 71. Write"),
        ("1;2;3", {"data_reader_params": "skip_lines=[5,30,62]"}, "'records': 58"),
    ],
)
def test_the_last_piece_knows_what_came_before(last, flags, expected, compare, tmp_path):
    table = "id;x\n" + "".join(f"{n};1,5\n" for n in range(10, 70)) + last + "\n"
    assert expected in str(compare(put(tmp_path / "data.csv", table), 5, **flags))


def test_lines_to_skip_in_every_piece_take_few_rounds(compare, scanned, tmp_path):
    path = put(tmp_path / "data.csv", "id,x\n" + "1,2\n1,2\n1,2,3\n" * 60)
    params = {"skip_lines": list(range(4, 182, 3))}
    assert compare(path, 30, data_reader_params=params)[0]["records"] == 120
    last = scanned[-1][0]
    assert len(scanned) <= 40 and last.start < last.size / 2 and last.end == last.size


def test_very_wide_text_is_parsed_in_longer_chunks(compare, scanned, tmp_path, monkeypatch):
    monkeypatch.setattr(text, "BATCH_BYTES", 100_000)
    keys = [f"{n:060}" for n in range(1100)]
    write_jsonl(path := tmp_path / "data.jsonl", dict.fromkeys(keys, np.arange(4)))
    assert compare(path, 8)[0]["records"] == 4
    assert len(scanned) == 2
    [file] = list_files(str(path))
    chunks = list(text.text_chunks(file, None))
    assert len(chunks) > 1 and list(text.with_enough_lines(chunks, '":')) == ["".join(chunks)]


def test_a_header_in_doubt_is_an_error_of_discovery(compare, tmp_path):
    kind, _ = compare(put(tmp_path / "data.csv", "1,2\n" * 40), 3)
    assert kind.__name__ == "HeaderError"


@pytest.mark.parametrize("is_damaged", [False, True])
@pytest.mark.parametrize("name", WRITERS)
def test_every_format(name, is_damaged, compare, scanned, tmp_path):
    path = put(tmp_path / "data", b"")
    WRITERS[name](path, {"id": np.arange(400), "x": np.arange(400) / 8})
    if is_damaged:
        put(path, path.read_bytes()[: -9 if "sv" in name else -3])
    result = compare(path, 4)
    if not is_damaged:
        assert len(scanned) == (1 if "gzip" in name or name == "npz" else 4)
    assert (result[0] is InputError) == is_damaged


def test_large_parquet_records_are_read_where_they_lie(compare, tmp_path):
    table = pa.table({"x": np.random.default_rng(0).random((90, 100)).tolist()})
    pq.write_table(table, path := tmp_path / "data.parquet", row_group_size=7)
    compare(path, 5)
    [part] = index(path, tmp_path / "whole").parts
    assert (part.layout, part.records) == ("parquet", 90)


@pytest.mark.parametrize("frame", [tfrecord_frame, lambda record: recordio_chunk([record])])
def test_a_record_that_holds_records_is_one_record(frame, compare, scanned, tmp_path):
    inner = frame(b"\xffinner") * 30
    path = put(tmp_path / "data", b"".join(map(frame, [b"\xff"] * 30 + [inner] + [b"\xff"] * 30)))
    assert compare(path, 6)[0]["records"] == 61
    assert len(scanned) > 6


def test_json_keys_and_types_that_come_late(compare, scanned, tmp_path):
    rows = [{"id": n, "x": 1.5, "o": None} for n in range(100, 160)]
    rows += [{"id": "late", "o": {"k": 1}, "tags": [1, 2]}]
    path = put(tmp_path / "data.jsonl", "\n\n".join(map(json.dumps, rows)))
    assert compare(path, 5)[-1] == f"{path}, row 61 (line 121)"


def test_only_pieces_with_numbers_are_read_again_as_text(compare, scanned, tmp_path):
    path = put(tmp_path / "data.csv", "id,y\n" + "1.50,1\n" * 16 + "word,1\n" * 60)
    assert "'1.50'" in compare(path, 5)[1]
    assert [cut.start for cut, types in scanned if types] == [0]


def test_many_small_files_become_one_part_that_knows_each(tmp_path, monkeypatch):
    monkeypatch.setattr(pieces, "PIECE_SOURCES", 20)
    monkeypatch.setattr(survey, "PIECE_FILES", 25)
    for n in range(40):
        put(tmp_path / f"data/day={n}/{n:02}.csv", "id,y\n\n" + f"{n},1\n" * (n % 3))
    manifest = shared(tmp_path / "data", tmp_path / "cache")
    assert len(manifest.parts) == 2
    columns, reader, seen = columns_of(manifest), open_reader(manifest), []
    assert columns["id"].tolist() == columns["day"].tolist()
    for record, n in enumerate(columns["id"].tolist()):
        row = 1 + seen.count(n)
        assert reader.locate(record).endswith(f"/{n:02}.csv, row {row} (line {row + 2})")
        seen.append(n)
    assert len(seen) == 39

    monkeypatch.setattr(detection, "open_stream", None)
    monkeypatch.setattr(ScanStage, "do", None)
    assert shared(tmp_path / "data", tmp_path / "cache") == manifest


def test_one_odd_file_among_many_is_named(tmp_path):
    for n in range(30):
        put(tmp_path / f"data/{n:02}.csv", "id,y\n1,2\n" if n != 17 else "id,z\n1,2\n")
    with pytest.raises(InputError, match=r'"y" is in .*/00.csv, but not in .*/17.csv'):
        index(tmp_path / "data", tmp_path / "cache")


def test_the_head_is_indexed_without_helpers(tmp_path, monkeypatch):
    write_jsonl(path := tmp_path / "data.jsonl", {"id": np.arange(50)})
    cache = DataCache(str(tmp_path / "cache"), has_helpers=True)
    assert not build_manifest(str(path), Reading(head_only=True), cache).options.head_only
    monkeypatch.setattr(pieces, "PIECE_SOURCES", 1)
    put(tmp_path / "more.jsonl", "damaged")
    head = build_manifest(str(tmp_path / "*.jsonl"), Reading(head_only=True), cache)
    assert (head.options.head_only, columns_of(head)["id"].tolist()) == (True, [*range(50)])


@pytest.mark.parametrize("name", ["csv", "parquet"])
def test_only_the_columns_in_use_are_copied(name, tmp_path):
    WRITERS[name](path := tmp_path / "data", {"id": [1, 2], "Text": ["a", "b"], "y": [0, 1]})
    cache = DataCache(str(tmp_path / "cache"))
    manifest = build_manifest(str(path), Reading(used_columns=("y", "text")), cache)
    assert as_lists(columns_of(manifest)) == {"Text": ["a", "b"], "y": [0, 1]}
    assert manifest.unused_columns == ("id",)
    assert len(build_manifest(str(path), Reading(used_columns=("other",)), cache).columns) == 3
