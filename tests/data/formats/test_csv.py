import gzip
import random

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from elasticdl.data.limits import BATCH_BYTES, MAX_RECORD_BYTES
from elasticdl.data.prepare.cache import DataCache
from elasticdl.data.prepare.index import build_manifest
from elasticdl.data.read.reader import open_reader
from elasticdl.data.reading import Reading
from elasticdl.errors import InputError
from tests.data.rig import as_lists, columns_of, index, load, put
from tests.data.spellings import EVERY_SPELLING, NAMES, clean_rows, saved


@pytest.fixture
def read(tmp_path):
    return lambda content, **flags: load(put(tmp_path / "data.csv", content), **flags)


def test_the_clean_file(read):
    assert read(saved(clean_rows(4))) == {
        "user_id": [2**63 - 1, 2**63 - 2, 2**63 - 3, 2**63 - 4],
        "zip": ["00000", "00037", "00074", "00111"],
        "city": ["Zürich", "New York, NY", 'the "Loop"', "two\nlines"],
        "unit_price": [-1.0, -0.875, -0.75, -0.625],
        "discount": [0, 1, 2, None],
        "label": [0, 1, 0, 1],
    }


@pytest.mark.parametrize("spelling", EVERY_SPELLING)
def test_a_spelling_gives_the_batches_of_the_clean_file(spelling, tmp_path):
    (spell, flags), rows = EVERY_SPELLING[spelling], clean_rows(60)
    clean = index(put(tmp_path / "clean.csv", saved(rows)), tmp_path / "cache")
    spelt = index(put(tmp_path / "spelt.csv", spell(rows)), tmp_path / "cache", **flags)
    assert (spelt.records, spelt.record_bytes) == (clean.records, clean.record_bytes)
    expected, found = columns_of(clean), columns_of(spelt)
    assert len(found) == len(NAMES)
    for name in NAMES:
        np.testing.assert_array_equal(found[name], expected[name], strict=True)


@pytest.mark.parametrize(
    ("cells", "expected"),
    [
        (["1", "-2"], [1, -2]),
        (["1", "2.5", "1e3"], [1.0, 2.5, 1000.0]),
        (["1", "NA"], [1.0, None]),
        (["7", "007"], ["7", "007"]),
        (["1.50", "007"], ["1.50", "007"]),
        (["1.50", "x", "NA"], ["1.50", "x", "NA"]),
        (["1.0", f"{2**53 + 1}.0"], ["1.0", f"{2**53 + 1}.0"]),
        (["31", "0x1F"], ["31", "0x1F"]),
        (["1", str(2**64 - 1)], [1, 2**64 - 1]),
        (["-1", str(2**64 - 1)], ["-1", str(2**64 - 1)]),
        (["1", str(2**64)], ["1", str(2**64)]),
        (["0.5", str(2**53 + 1)], ["0.5", str(2**53 + 1)]),
        (["NA", str(2**53 + 1)], ["NA", str(2**53 + 1)]),
        (["TRUE", "false"], [True, False]),
        (["TRUE", "NA"], [1.0, None]),
        (["TRUE", "1"], ["TRUE", "1"]),
        (["NA", "NA"], [None, None]),
    ],
)
def test_a_type_is_the_same_in_any_order_and_across_files(cells, expected, tmp_path):
    for step in (1, -1):
        folder, ordered = tmp_path / f"order{step}", cells[::step]
        whole = put(folder / "whole.csv", "k,x\n" + "".join(f"1,{cell}\n" for cell in ordered))
        for number, cell in enumerate(ordered):
            put(folder / f"parts/{number}.csv", f"k,x\n1,{cell}\n")
        for found in (load(whole)["x"], load(folder / "parts")["x"]):
            assert list(map(repr, found)) == list(map(repr, expected[::step]))


def test_a_late_row_decides_a_type_and_quotes_span_chunks(tmp_path):
    note = "line\n" * 200 + "end"
    count = 2 * BATCH_BYTES // len(note)
    rows = [["1.50", "1", "", note]] * count + [["x", "0.5", "3", note]]
    path = put(tmp_path / "data.csv", saved(rows, [*"abcd"]))
    manifest = index(path, tmp_path / "cache")
    assert as_lists(columns_of(manifest)) == {
        "a": ["1.50"] * count + ["x"],
        "b": [1.0] * count + [0.5],
        "c": [None] * count + [3.0],
        "d": [note] * (count + 1),
    }
    assert (
        open_reader(manifest).locate(count) == f"{path}, row {count + 1} (line {201 * count + 2})"
    )


@settings(max_examples=60, derandomize=True, deadline=None, database=None)
@given(
    rows=st.lists(st.lists(st.text('uv ,;"\n\ré', max_size=5), min_size=2, max_size=2), min_size=1),
    delimiter=st.sampled_from(",;"),
    has_stray_quote=st.booleans(),
)
def test_cells_are_those_that_python_s_csv_module_wrote(
    rows, delimiter, has_stray_quote, tmp_path_factory
):
    text = saved(
        [["k", *row] for row in rows], [*"kab"], delimiter=delimiter, lineterminator="\r\n"
    )
    if has_stray_quote:  # so that the text must be rewritten for Arrow
        text, rows = text + f'k{delimiter}5"{delimiter}\n', [*rows, ['5"', ""]]
    path = put(tmp_path_factory.getbasetemp() / "random.csv", text)
    found = load(path, delimiter=delimiter, column_types="a=string,b=string")
    assert [found["a"], found["b"]] == [[row[i].strip() for row in rows] for i in (0, 1)]


@pytest.mark.parametrize(
    ("content", "message", "flags", "settled"),
    [
        ("1,2\n3,4\n", "no header: line 1.*--column-names", {"column_names": "a,x"}, [2, 4]),
        ("x,2024\nu,1\n", 'no header.*"header=True"', "header=True", ["u"]),
        (
            "a,x\n1,2\n3\n5,6\n",
            r"line 3: the row has 1 cells(.|\n)*=\[3\]",
            "skip_lines=[3]",
            [2, 6],
        ),
        ('a,x\n1,"b\n2,c\n', "line 2: a quote is never closed", "quoting=False", ['"b', "c"]),
        ('a,x\n1,"b"c\n', "line 2: a quoted cell goes on.*quoting", "quoting=False", ['"b"c']),
        ("a\tx\nk\t1,234\n", '"1,234" in column "x".*decimal=,', "thousands=,", [1234]),
        ("a;x\n1.234,5;1.200\n", '"1.200" in column "x"', "thousands=.", [1200]),
        ("a;x\n1.5;2,5\n", '"2,5" in column "x", but "1.5"', "decimal=.", ["2,5"]),
        ("a,x\nkg,m\n1,2\n3,4\n", r"line 1 and line 2.*=\[2\]", "skip_lines=[2]", [2, 4]),
        ("a,x,c\n$,-,\n1,2,u\n3,4,v\n", "line 1 and line 2", "skip_lines=[2]", [2, 4]),
        ("x,x\n1,2\n", 'two columns are called "x"', {"column_names": "a,x"}, [2]),
        ("Title\na,x\nb,c\nd,e\n", "line 2: the row has 2.*skip_lines=1", "skip_lines=1", [*"ce"]),
        ("x\nŁódź\n".encode("cp1250"), "line 2: the text.*encoding=", "encoding=cp1250", ["Łódź"]),
        ("x\n1\n".encode("utf-16-le"), "encoding=", "encoding=utf-16-le", [1]),
        (
            'x,y\n"say \\"hi\\", ok",1\n',
            "line 2.*escape=backslash",
            "escape=backslash",
            ['say "hi", ok'],
        ),
        (
            "ann,oslo\nbob,rome\n",
            "no header.*--column-names",
            {"column_names": "x,a"},
            ["ann", "bob"],
        ),
        (
            "ann,NA\nbob,1\ncy,2\n",
            "no header.*--column-names",
            {"column_names": "a,x"},
            [None, 1, 2],
        ),
        ("Sales,Q\na,x\nb,1\nc,2\n", "line 1 and line 2", "skip_lines=1", [1, 2]),
        (
            "A1 6 B3\nA2 48 B1\n",
            "--delimiter space",
            {"delimiter": "space", "column_names": "a,x,b"},
            [6, 48],
        ),
        (
            "1 12:1 40:0.5\n0 13:1\n",
            "no header.*--column-names",
            {"column_names": "x"},
            ["1 12:1 40:0.5", "0 13:1"],
        ),
        ("a,x\nb,1\nc,3\nTotal,2\n", "line 4: .* totals(.|\n)*totals=True", "totals=True", [1, 3]),
        (
            "a,x\nb,1\nc,3\nTotal,2\n",
            "line 4: .* totals(.|\n)*totals=False",
            "totals=False",
            [1, 3, 2],
        ),
        ("a,x\nb,1\nc,3\n,4\n", "line 4: .* totals", "totals=True", [1, 3]),
        ("a,x\n1,0\n2,1\n3,1\n5,1\n11,3\n", "line 6: .* totals", "totals=True", [0, 1, 1, 1]),
        ("x\n日本語\n".encode("sjis"), "line 2: the text.*encoding=", "encoding=sjis", ["日本語"]),
        (b"x\n\xc3\xa9\n\xe9\n", "line 3: the text is not", "encoding=latin-1", ["Ã©", "é"]),
    ],
)
def test_an_error_names_the_place_and_a_flag_that_settles_it(
    read, content, message, flags, settled
):
    with pytest.raises(InputError, match=f"data.csv.*{message}"):
        read(content)
    flags = {"data_reader_params": flags} if isinstance(flags, str) else flags
    assert read(content, **flags)["x"] == settled


@pytest.mark.parametrize(
    ("content", "flags", "expected"),
    [
        ("x\n1\n\n2\n", {}, {"x": [1, 2]}),
        ("x\nNew York\nLima\n", {}, {"x": ["New York", "Lima"]}),
        ("0,1,y\n.5,2,1\n", {}, {"0": [0.5], "1": [2], "y": [1]}),
        (",x\n0,5\n1,6\n", {}, {"column_1": [0, 1], "x": [5, 6]}),
        ("a,x\n1,2,\n3,4,\n", {}, {"a": [1, 3], "x": [2, 4]}),
        ("a,x,\n1,2\n3,4\n", {}, {"a": [1, 3], "x": [2, 4]}),
        ("By,me\n\na,x\n1,2\n3,4\n", {}, {"a": [1, 3], "x": [2, 4]}),
        ("x\nNA\nZA\n", {"na_values": ""}, {"x": ["NA", "ZA"]}),
        ("x\nNA\nNone\nZA\n", {}, {"x": ["NA", "None", "ZA"]}),
        ('x,y\r\n"one\r\ntwo",1\r\n"a\rb",0\r\n', {}, {"x": ["one\r\ntwo", "a\rb"], "y": [1, 0]}),
        ("a,x\n1,0.5\n2,1.25\nGrand Total,1.8\n\n", {}, {"a": [1, 2], "x": [0.5, 1.25]}),
        (
            "a,b,x\nBP,UK,1\nTotal,FR,7\n",
            {},
            {"a": ["BP", "Total"], "b": ["UK", "FR"], "x": [1, 7]},
        ),
        ("x\n1\n5\n", {"data_reader_params": "totals=True"}, {"x": [1, 5]}),
        ("x\n1\n2\n3\n", {}, {"x": [1, 2, 3]}),
        ("name,city\nann,oslo\n", {}, {"name": ["ann"], "city": ["oslo"]}),
        ("from,to\nu1,u2\n", {}, {"from": ["u1"], "to": ["u2"]}),
        ("a,2024\nb,1\n", {"column_types": "a=string"}, {"a": ["b"], "2024": [1]}),
        ("x\n007\n", {"column_types": "x=int"}, {"x": [7]}),
        ("X,A\n1,2\n", {"column_names": "a,x"}, {"x": [1], "a": [2]}),
        ("k;x\nk;1.234,5\n", {"data_reader_params": "thousands=."}, {"k": ["k"], "x": [1234.5]}),
        ('x\n"1,5"\n', {"data_reader_params": "decimal=,"}, {"x": [1.5]}),
        (
            'a::x\n"b::c"::\x0e1\x0e2\n',
            {"column_types": "a=str"},
            {"a": ["b::c"], "x": ["\x0e1\x0e2"]},
        ),
        ('a,x\n \n1,2\n""\n,,,\n3,4\n5,6\n', {}, {"a": [1, 3, 5], "x": [2, 4, 6]}),
        ("1::0104257::8\n", {"column_names": "u,m,r"}, {"u": [1], "m": ["0104257"], "r": [8]}),
    ],
)
def test_corners(read, content, flags, expected):
    assert read(content, **flags) == expected


SALES = "user,x,y\n" + "".join(f"u{n},{n * 1.5},{n % 2}\n" for n in range(1, 30))


@pytest.mark.parametrize(
    "end",
    [
        "Total,652.5,15\nAverage,22.5,0.52\n",
        "Average,22.5,0.52\nTotal,652.5,15\n",
        "Total,652.5,15\n,,\nSource: the shop,,\n",
        "Average,22.5,0.52\n",
    ],
)
def test_totals_and_their_footer_are_passed_over(read, end):
    assert read(SALES + end) == read(SALES)
    assert read((SALES + end) * 3) == read(SALES * 3)


@pytest.mark.parametrize(
    "end",
    [
        "Total 2024,22.5,15\n",
        ",22.5,15\n",
        "All,22.5,0.52\n",
        "Average,23,1\n",
        "Total,652.5,15\nCount,29,29\n",
        "Total,600,14\nCount,29,29\n",
        ",652.5,15\nMax,43.5,1\n",
    ],
)
def test_rows_that_may_be_totals_need_the_flag(read, end):
    for content in (SALES + end, SALES + end + SALES):
        with pytest.raises(InputError, match=r"line 31: .* totals(.|\n)*totals=True"):
            read(content)
        assert read(content, data_reader_params="totals=True") == read(content.replace(end, ""))
    assert len(read(SALES + end, data_reader_params="totals=False")["y"]) == 29 + end.count("\n")


@pytest.mark.parametrize(
    "label", ["Subtotal", "East Total", "Total (east)", "Zwischensumme", "小計"]
)
def test_subtotals_are_refused(read, label, tmp_path):
    rows = SALES.partition("\n")[2]
    content = SALES + f"{label},652.5,15\n{rows}" * 2
    for flags, line in (("", 31), ("totals=True", 31), ("skip_lines=[31]", 61)):
        with pytest.raises(InputError, match=rf"line {line}: .* subtotals(.|\n)*totals=False"):
            read(content, data_reader_params=flags)
    assert read(content, data_reader_params="skip_lines=[31,61]") == read(SALES + rows * 2)
    assert len(read(content, data_reader_params="totals=False")["y"]) == 89
    first_rules = Reading(record_rules=1, value_rules=1)
    path, cache = str(tmp_path / "data.csv"), DataCache(str(tmp_path / "cache"))
    assert build_manifest(path, first_rules, cache).records == 89


@pytest.mark.parametrize(
    "rows",
    [
        ["BP,UK,4", "Eni,IT,6", "Total,FR,10"],
        ["BP,UK,4", "Eni,UK,6", "Total,UK,11"],
        ["cat,en,1", "dog,en,1", "sum,en,2"],
        ["bad,en,4", "good,en,6", "totally summery,en,10"],
        ["Total,FR,3", "Eni,FR,7", "Total,FR,10"],
    ],
)
def test_a_record_is_not_taken_for_subtotals(read, rows):
    rows = [*rows, *["Shell,NL,5"] * 5]
    assert len(read("\n".join(["name,land,y", *rows]))["y"]) == len(rows)


@pytest.mark.parametrize("count", [3, 300])
def test_a_last_cell_of_text_says_nothing_of_the_decimal_mark(read, count):
    with pytest.raises(InputError, match='"1,234" in column "x"'):
        read("tags\tx\n" + "a,b\t1,234\n" * count + "1,5\t2,345\n")
    found = read("version;x\n" + "beta;2,5\n" * count + "1.5;3,5\n" * 4)
    assert (found["version"][-1], found["x"][-1]) == ("1.5", 3.5)


def test_the_byte_order_marks_of_joined_files_are_passed_over(read):
    assert read('\ufeff"name","city"\n"ann","oslo"\n' * 2)["name"] == ["ann", "ann"]
    assert read("\ufeffann,1\n" * 2, column_names="name,y")["name"] == ["ann", "ann"]


def test_totals_may_be_of_all_joined_files_or_span_chunks(read, monkeypatch):
    assert read(SALES * 2 + "Total,1305,30\n") == read(SALES * 2)
    expected = read(SALES)
    monkeypatch.setattr("elasticdl.data.formats.text.BATCH_BYTES", 30)
    assert read(SALES + "Total,652.5,15\nAverage,22.5,0.52\nSource: the shop,,\n") == expected


@pytest.mark.parametrize(
    "rows",
    [
        ["a b,0", "c d,1", "e f,0", "g h,0", "i j,1"],
        ["1.0,1", "2.0,0", "beta,1"],
        [f"u{n},{int(n in (40, 999))}" for n in range(1000)],
        ["apple,0", "cat,1", "dog,0", "run,0", "sum,1"],
        ["Good,1", "Poor,0", "Average,1"],
    ],
)
def test_a_last_record_is_not_taken_for_totals(read, rows):
    assert read("\n".join(["text,y", *rows]))["y"] == [int(row[-1]) for row in rows]


@pytest.mark.slow
def test_ordinary_small_files_are_neither_refused_nor_shortened(read):
    draw = random.Random(0)
    kinds = {
        "label": lambda n: draw.randrange(2),
        "rare": lambda n: int(draw.random() < 0.15),
        "count": lambda n: draw.choice([0, 0, 1, 1, 2, 3, 5]),
        "id": lambda n: n + 1,
        "item_id": lambda n: draw.randrange(1000),
        "user": lambda n: f"u{n}",
    }
    for _ in range(400):
        names, count = draw.sample(list(kinds), draw.randint(1, 3)), draw.randint(1, 12)
        columns = {name: [kinds[name](n) for n in range(count)] for name in names}
        assert read(saved(zip(*columns.values(), strict=True), names)) == columns


def under(first, row):
    return "\n".join([first, *map(row, range(20))])


def sentences(n):
    return f"say it {n * 'o'},so I do {n * 'o'}" if n % 9 else f"hello{n * 'o'},hi{n * 'i'}"


@pytest.mark.parametrize(
    "content",
    [
        under("alice,unknown,yes", lambda n: f"b{n},{n},no"),
        under("alice,absent,no", lambda n: f"b{n},{n},no"),
        under("Ann,absent,Oslo", lambda n: f"B{n * 'o'},{n},R{n * 'o'}"),
        under("Alice,Paris", lambda n: ["Bob,Rome", "Carl,Oslo"][n % 2]),
        under("apple", lambda n: f"item{n}"),
    ],
)
def test_a_first_record_that_stands_out_is_not_lost(read, content):
    first = content.partition("\n")[0].split(",")
    names = ",".join("abc"[: len(first)])
    for flags in ({}, {"column_names": names}):
        with pytest.raises(InputError, match=r"line 1.*header=True"):
            read(content, **flags)
    assert read(content, column_names=names, data_reader_params="header=False")["a"][0] == first[0]


def test_a_header_of_text_is_not_trained_on_under_other_names(read):
    content = under("Review,Sentiment", lambda n: f"so g{n * 'o'}d,pos")
    with pytest.raises(InputError, match=r"line 1.*header=True.*header=False"):
        read(content, column_names="text,y")
    found = read(content, column_names="text,y", data_reader_params="header=True")
    assert found["y"] == ["pos"] * 20


@pytest.mark.parametrize(
    ("header", "row"),
    [
        ("prompt,completion", sentences),
        ("english,french", lambda n: sentences(n + 1)),
        ("Asked:,Replied?", lambda n: sentences(n + 1)),
        ("src,tgt", lambda n: f"a{n * 'a'},b{n * 'b'}"),
        ("文本,标签", lambda n: f"很{n * '好'},{'正负'[n % 2]}"),
        ("Question Text,Your answer?", sentences),
        ("planet,moons", lambda n: f"a{n * 'a'},{n}"),
    ],
)
def test_an_ordinary_header_needs_no_flag(read, header, row):
    found = read(under(header, row))
    assert {name: len(cells) for name, cells in found.items()} == dict.fromkeys(
        header.split(","), 20
    )


@pytest.mark.parametrize("content", ["", "\n\n", "a,b\n", "a,b\n,\n"])
def test_a_file_without_records_is_refused(read, content):
    with pytest.raises(InputError, match="has no records"):
        read(content)


def test_too_few_names_are_refused(read):
    with pytest.raises(InputError, match=r"--column-names has 2 names.*3 cells"):
        read("1,2,3\n", column_names="a,b")


def test_what_was_guessed_is_noted(tmp_path):
    content = "Bericht\n\nname;preis\nKäse;1,5\nBrot;2\nTotal;3,5\n"
    notes = " ".join(index(put(tmp_path / "a.csv", content), tmp_path / "cache").notes)
    for guess in ("Line 3 is the header", "decimal marks", "Line 6 is totals"):
        assert guess in notes


@pytest.mark.parametrize("rest", ["4\n", ""])
def test_a_stray_word_among_numbers_is_noted(tmp_path, rest):
    [note] = index(
        put(tmp_path / "a.csv", f"x\n1\n2\n5\n#DIV/0!\n{rest}"), tmp_path / "cache"
    ).notes
    assert "is text, not numbers, because of '#DIV/0!' on line 5" in note


@pytest.mark.parametrize("amount", ["$5", "1,234.5", "(4.25)", "4.25-", "12%"])
def test_a_column_of_amounts_is_noted(tmp_path, amount):
    [note] = index(put(tmp_path / "a.csv", "x,y\n" + f'"{amount}",1\n' * 3), tmp_path / "c").notes
    assert f"is text, not numbers, because of '{amount}' on line 2" in note


@pytest.mark.slow
def test_an_endless_line_is_refused(read):
    with pytest.raises(InputError, match="line 2: a record is larger than the limit of 64 MiB"):
        read(gzip.compress(b"x\n") + gzip.compress(b"a" * (MAX_RECORD_BYTES // 16), 1) * 500)
