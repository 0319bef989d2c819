"""read_csv: files as people save them, types, splits and bad rows."""

import csv
import gzip
import io
import random
import re
from contextlib import suppress

import fsspec
import numpy as np
import pyarrow as pa
import pytest

import feedline as fl
from feedline.readers.finding import find_files
from feedline.readers.tables import csv as csv_source
from feedline.readers.tables.cells import Cells, GroupedCells
from feedline.readers.tables.dialect import Dialect
from feedline.readers.tables.header import Layout
from feedline_protocol.elements.lazy import rows_of
from support.compare import exact, outcomes, plain

TEXT = 'id,note,score\n1,"größe, ""big""\u2028",0.5\n2,null,\n9007199254740993,5" nail,2\n'
ROWS = [
    {"id": 1, "note": 'größe, "big"\u2028', "score": 0.5},
    {"id": 2, "note": "null", "score": None},
    {"id": 2**53 + 1, "note": '5" nail', "score": 2.0},
]


def write(path, data):
    path.write_bytes(data.encode() if isinstance(data, str) else data)
    return path


def source(path, size, names=None, **settings):
    layout = Layout(Dialect(), stated=True, names=names)
    return csv_source.Csv(find_files(path, "test"), layout, split_bytes=size, **settings)


def parts(table):
    return [part for split in range(table.split_count()) for part in table.read_split(split)]


def records(table):
    return [
        (number, str(row) if isinstance(row, Exception) else exact(row))
        for numbers, rows in parts(table)
        for number, row in zip(numbers.tolist(), rows, strict=True)
    ]


@pytest.mark.parametrize(
    ("data", "arguments"),
    [
        (TEXT, {}),
        ("\ufeff" + TEXT.replace("\n", "\r\n").rstrip(), {}),
        (TEXT.replace("\n", "\r\r\n"), {}),
        ("\n" + TEXT.replace("\n", "\n\n,,\n  \n"), {}),
        (TEXT.replace("\n", ",\n"), {}),
        (TEXT.encode("utf-16"), {"encoding": "utf-16"}),
        ('The "report\n\n' + TEXT, {"skip_rows": 2}),
        (TEXT.replace("\n", "\r"), {}),
        ("Scores, by day\nMade: 1 March\n\n" + TEXT, {}),
        ("Scores,,\n" + TEXT, {}),
        ("# a, b, c\n" + TEXT, {}),
        (re.sub(",(?! )", ", ", TEXT), {}),
        *((re.sub(",(?! )", each, TEXT), {}) for each in ";\t|"),
        ("sep=;\r\n" + re.sub(",(?! )", ";", TEXT).replace("0.5", "0,5"), {}),
        (
            ("Scores\r" + re.sub(",(?! )", "\t", TEXT).replace("\n", "\r")).encode("utf-16"),
            {"encoding": "utf-16"},
        ),
        (TEXT.partition("\n")[2], {"column_names": ["id", "note", "score"]}),
        (gzip.compress(TEXT.encode()), {"compression": "gzip"}),
    ],
    ids=range(19),
)
def test_files_as_people_save_them(mode, tmp_path, data, arguments):
    dataset = fl.read_csv(write(tmp_path / "a.csv", data), **arguments)
    assert plain(dataset) == ROWS
    assert sorted(plain(dataset.shuffle()), key=lambda row: row["id"]) == ROWS


@pytest.mark.parametrize(
    ("data", "advice"),
    [
        ("a b\n1 x\n2 y\n", "delimiter=' '"),
        ("Price, net;Qty, kg\n1,5;2,5\n1,5;2,5\n", "delimiter="),
        ("x\n1,5\n2,5\n", "for one column, set delimiter="),
        ("name\nSmith, Jo\nDoe, Al\nRoe, Di\n", "for one column"),
        ("url\nhttp://a/?x=1;y=2\nhttp://b/?x=1;y=3\n", "for one column"),
        ('a,b\n"r1",1,2\n"r2",3,4\n', "has 2 fields where most rows have 3"),
        ("1.5,2\n3,4\n", "column_names="),
        ("1,2,oak\n3,4,elm\n", "looks like a row of data"),
        ("2024-01-01,oak\n2024-01-02,elm\n", "looks like a row of data"),
        ("ham\thello\nspam\twin\nham\tbye\nham\tok\n", "'ham' is also a value"),
        ("a,a\nkg,m\n3,4\n5,6\n", "'a' twice"),
        ("a,a\n3,4\n", "'a' twice"),
        ("img/1.jpg,cat\nimg/2.jpg,dog\nimg/3.jpg,cow\n", "like the values below"),
        ("It was a fine day.,good\nI did not like it!,bad\n", "like the values below"),
        ("a,b,c\n1,2,3\n4,5,6\n\nx,y\n" + "7,8\n" * 9, "another table above"),
        ("year,n\n2020,2\n2021,5\n\nx,y,z\n" + "7,8,9\n" * 9, "another table above"),
        ("a,b\n1,2\n".encode("utf-16"), "encoding='utf-16'"),
        (b"gr\xf6\xdfe,b\n1,2\n", "encoding="),
    ],
)
def test_a_file_that_would_be_misread_names_the_argument(tmp_path, data, advice):
    with pytest.raises(fl.PipelineError, match=advice):
        fl.read_csv(write(tmp_path / "a.csv", data))


@pytest.mark.parametrize(
    ("data", "rows"),
    [
        ("Report\na;b\n1;2\n3;4\n", [{"a": 1, "b": 2}, {"a": 3, "b": 4}]),
        ("Sales, March\nname,n\nx,1\ny,2\n", [{"name": "x", "n": 1}, {"name": "y", "n": 2}]),
        ("Made,today\nBy,us\n\nname,n\nx,1\ny,2\n", [{"name": "x", "n": 1}, {"name": "y", "n": 2}]),
        ("Device,pump\nRate,100\nGain,2\n\nx,y,z\n" + "7,8,9\n" * 5, [{"x": 7, "y": 8, "z": 9}] * 5),
        ("Trees\n\na,b\noak,red\n", [{"a": "oak", "b": "red"}]),
        ("Prices\n\nprice\n1.5\n2.5\n3\n", [{"price": 1.5}, {"price": 2.5}, {"price": 3}]),
        ("Price, net;n\n1,5;3\n1;2\n", [{"Price, net": 1.5, "n": 3}, {"Price, net": 1, "n": 2}]),
        ("land,2019,2020\nDE,1,2\n", [{"land": "DE", "2019": 1, "2020": 2}]),
        (",0,1\n0,5,6\n", [{"index": 0, "0": 5, "1": 6}]),
        ("id,tags\n1,a|b|c\n2,d|e|f\n", [{"id": 1, "tags": "a|b|c"}, {"id": 2, "tags": "d|e|f"}]),
        ("text\nso; what\nhello\nbye\n", [{"text": "so; what"}, {"text": "hello"}, {"text": "bye"}]),
        ("prompt,answer\nwhy, because\n", [{"prompt": "why", "answer": " because"}]),
        ('a  , b\n"x" , " y, z"\n', [{"a": "x", "b": " y, z"}]),
        (
            'a\tb\n"Wait\t1\nfor\t2\nme"\t3\n',
            [{"a": '"Wait', "b": 1}, {"a": "for", "b": 2}, {"a": 'me"', "b": 3}],
        ),
        ('a\tb\n"Wait\nfor me"\t3\n', [{"a": "Wait\nfor me", "b": 3}]),
    ],
)
def test_the_dialect_and_the_header_are_found(debug, tmp_path, data, rows):
    dataset = fl.read_csv(write(tmp_path / "a.csv", data))
    assert plain(dataset) == plain(dataset.shard(1, 0)) == rows


def test_skip_rows_says_where_the_header_is(debug, tmp_path):
    assert plain(fl.read_csv(write(tmp_path / "a.csv", "7,9\n1,2\n"), skip_rows=0)) == [{"7": 1, "9": 2}]


def test_stray_quotes_after_the_sample_merge_no_rows(debug, tmp_path, monkeypatch):
    monkeypatch.setattr(csv_source, "_SAMPLE_BYTES", 10)
    path = write(tmp_path / "a.tsv", "a\tb\n" + "x\t1\n" * 9 + '"Wait\t2\nme"\t3\n')
    assert "a quote joins 2 lines" in outcomes(iter(fl.read_csv(path)))[-1][1]
    assert plain(fl.read_csv(path, quote='"'))[-1] == {"a": "Wait\t2\nme", "b": 3}


@pytest.mark.parametrize(
    ("cells", "arguments", "values"),
    [
        ("1|#DIV/0!|2.5|#REF!", {}, [1.0, ValueError, 2.5, ValueError]),
        ("kg|1|2|3|Total", {}, [ValueError, 1, 2, 3, ValueError]),
        ("1,250.50|999|1,250", {}, [1250.5, 999.0, 1250.0]),
        ("1.250,5|2,5|1.250", {}, [1250.5, 2.5, 1250.0]),
        ("1\xa0250,5|NA|2", {}, [1250.5, None, 2.0]),
        ("12,50,000|1,250|7", {}, [1_250_000, 1250, 7]),
        ("950|1,250", {}, [950, ValueError]),
        ("255,128,100|200,150,120", {}, [ValueError, ValueError]),
        ("1.100.200|1.100.201", {}, [ValueError, ValueError]),
        ("1,100,200|3,000,000", {}, [1_100_200, 3_000_000]),
        ("950|1.250", {}, [950, ValueError]),
        ("950|1,250", {"thousands": ","}, [950, 1250]),
        ("950|1.250", {"thousands": "."}, [950, 1250]),
        ("950|1,250", {"decimal": ","}, [950.0, 1.25]),
        ("950|1.250", {"decimal": "."}, [950.0, 1.25]),
        ("1,5|2,5|3.5", {}, [1.5, 2.5, ValueError]),
        ("3|8,20|4,7,9|1,2|5,6|2,3", {}, str),
        ("01067|10115|20095", {}, str),
        ("1|2|3|4|5|6|A 1|B 2|C 3|D 4|E 5", {}, str),
        ("2024-01-01|2024-01-02", {}, str),
    ],
)
def test_a_column_of_numbers_stays_numbers(debug, tmp_path, cells, arguments, values):
    cells = cells.split("|")
    dataset = fl.read_csv(
        write(tmp_path / "a.csv", "w;x\n" + "".join(f"w{n};{cell}\n" for n, cell in enumerate(cells))),
        **arguments,
    )
    found = outcomes(iter(dataset))
    assert outcomes(iter(dataset.shard(2, 0))) == found[::2]
    for line, (cell, value, (_, row)) in enumerate(
        zip(cells, cells if values is str else values, found, strict=True), 2
    ):
        if value is ValueError:
            assert f"line {line} " in row and f"the column 'x' holds {cell!r}" in row
        else:
            assert row[1][1] == exact(np.array(value)[()] if isinstance(value, int | float) else value)


def test_a_type_is_for_a_name_not_a_position(tmp_path):
    with pytest.raises(fl.PipelineError, match="by name, not 0"):
        fl.read_csv(write(tmp_path / "a.csv", "a,b\n1,2\n"), column_types={0: str})


def test_a_european_spreadsheet_and_tabs(debug, tmp_path):
    path = write(tmp_path / "a.csv", "größe;b\n1,5;x\n".encode("cp1252"))
    assert plain(fl.read_csv(path, delimiter=";", decimal=",", encoding="cp1252")) == [
        {"größe": 1.5, "b": "x"}
    ]
    path = write(tmp_path / "a.tsv", 'a\tb\n"Hi" I said\t1\n')
    assert "quote=None" in outcomes(iter(fl.read_csv(path, quote='"')))[0][1]
    assert plain(fl.read_csv(path, quote=None)) == [{"a": '"Hi" I said', "b": 1}]


def test_types(mode, tmp_path):
    text = f"zip,big,word,flag,phone\n01234,{2**53 + 1},NA,true,+49\n12345,NA,,FALSE,+1\n"
    path = write(tmp_path / "a.csv", text)
    assert exact(list(fl.read_csv(path))) == exact(
        [
            {"zip": "01234", "big": np.int64(2**53 + 1), "word": "NA", "flag": np.True_, "phone": "+49"},
            {"zip": "12345", "big": None, "word": "", "flag": np.False_, "phone": "+1"},
        ]
    )
    stated = fl.read_csv(
        path, ["word", "zip"], column_types={"zip": "int32", "word": str}, null_values=["NA"]
    )
    assert exact(list(stated)) == exact(
        [{"word": None, "zip": np.int32(1234)}, {"word": "", "zip": np.int32(12345)}]
    )
    assert "column_types=" in outcomes(iter(fl.read_csv(path, column_types={"flag": int})))[0][1]
    with pytest.raises(fl.PipelineError, match="Did you mean 'zip'"):
        fl.read_csv(path, ["Zip"])


def test_a_url(debug):
    with fsspec.open("memory://tables/a.csv", "wb") as file:
        file.write(TEXT.encode())
    assert plain(fl.read_csv("memory://tables/a.csv")) == ROWS


def test_a_value_after_the_sample_is_never_forced_into_its_column(debug, tmp_path, monkeypatch):
    monkeypatch.setattr(csv_source, "_SAMPLE_BYTES", 10)
    path = write(tmp_path / "a.csv", "a,b\n" + "1,\n" * 9 + "2.5,7\n3,null\n007,\n")
    assert plain(fl.read_csv(path).take(11))[-3:] == [
        {"a": 1, "b": None},
        {"a": 2.5, "b": 7},
        {"a": 3, "b": "null"},
    ]
    assert "the column 'a' holds '007' among numbers" in outcomes(iter(fl.read_csv(path)))[-1][1]


def test_files_are_matched_by_their_headers(mode, tmp_path):
    for name, text in {"1": "a,b\n1,\n", "2": "", "3": "a,c\n0,0\n", "4": "b,a\n2.5,2\n"}.items():
        write(tmp_path / f"{name}.csv", text)
    dataset = fl.read_csv(tmp_path)
    assert "3.csv has no column 'b'" in outcomes(iter(dataset))[1][1]
    assert plain(dataset.ignore_errors()) == [{"a": 1, "b": None}, {"a": 2, "b": 2.5}]
    assert len(plain(dataset.shuffle().ignore_errors())) == 2


def test_bad_rows_fail_alone(mode, tmp_path):
    dataset = fl.read_csv(write(tmp_path / "a.csv", b'a,b\n1,x\n2\n3,\xff\n4,"y"z\n5,w\n6,"cut'))
    errors = [text for kind, text in outcomes(iter(dataset)) if kind == "error"]
    for error, line in zip(errors, (3, 4, 5, 7), strict=True):
        assert f"a.csv, line {line} " in error
    assert sorted(row["a"] for row in dataset.shuffle().ignore_errors()) == [1, 5]


def test_an_endless_quote_is_refused(debug, tmp_path, monkeypatch):
    monkeypatch.setattr(csv_source, "LONGEST_ROW", 100)
    table = source(write(tmp_path / "a.csv", 'a\n"' + "x\n" * 200), 20)
    assert "over the limit of 100 bytes" in outcomes(iter(fl.Dataset.from_source(table)))[0][1]


def test_every_split_size_equals_the_csv_module(tmp_path):
    rng = random.Random(0)
    for _ in range(6):
        rows = [
            ["".join(rng.choices('a€,""\n\n\r ', k=rng.randrange(6))), "x"][:: rng.choice([1, -1])]
            for _ in "12345"
        ]
        csv.writer(text := io.StringIO()).writerows([["a", "b"], *rows])
        path = write(tmp_path / "a.csv", text.getvalue())
        for size in range(1, path.stat().st_size + 1):
            found = parts(source(path, size, kinds={"a": "str", "b": "str"}))
            assert [list(row.values()) for _, part in found for row in part] == rows


def test_noise_reads_alike_in_any_split_by_arrow_and_by_the_index(tmp_path):
    rng = random.Random(1)
    tokens = [
        b"a",
        b"1",
        b",",
        b",",
        b'"',
        b'"',
        b"\n",
        b"\n",
        b"\r\n",
        b"\r",
        b"\xff",
        b"\0",
        b"x,1\n",
        b"\xef\xbb\xbf",
    ]
    for _ in range(400):
        path = write(tmp_path / "a.csv", b"x,1\n" + b"".join(rng.choices(tokens, k=rng.randrange(24))))
        whole = source(path, 1000, ("a", "b"))
        expected, (file,), data = [], whole.files, path.read_bytes()
        for start, length in whole.find_spans(file, 0).tolist():
            try:
                expected.append((start, exact(whole.decode_span(data[start : start + length], file, start))))
            except ValueError as error:
                expected.append((start, str(error)))
        assert records(whole) == expected
        assert records(source(path, rng.randrange(1, 9), ("a", "b"))) == expected


@pytest.mark.parametrize("kind", ["int64", "float64", "bool", "str", "unseen"])
def test_the_fast_conversion_equals_the_rule(kind):
    rng = random.Random(2)
    tokens = [*"0011259.,-+ex ", "250", "nan", "inf", "NA", "true", "9007199254740993"]
    columns = [
        Cells("a", kind),
        Cells("a", kind, decimal=","),
        Cells("a", kind, nulls=("1",)),
        GroupedCells("a", kind),
    ]

    def converted(convert):
        try:
            return exact(list(convert()))
        except ValueError:
            return None

    for _ in range(1500):
        column = rng.choice(columns)
        texts = ["".join(rng.choices(tokens, k=rng.randrange(4))) for _ in range(rng.randrange(1, 3))]
        fast = converted(lambda c=column, t=texts: rows_of(c.column(pa.array(t)), len(t)))
        assert fast == converted(lambda c=column, t=texts: map(c.value, t)), texts


def test_noise_is_read_or_refused_whatever_its_dialect(debug, tmp_path):
    rng = random.Random(3)
    tokens = [*'ab12,,;\t|" .#\n\n\r', "sep=", "x,y\n", "1;2\n", ", "]
    for _ in range(300):
        with suppress(fl.PipelineError):
            dataset = fl.read_csv(
                write(tmp_path / "a.csv", "".join(rng.choices(tokens, k=rng.randrange(30))))
            )
            found = outcomes(iter(dataset))
            assert all("ValueError: " in text for kind, text in found if kind == "error")
            assert outcomes(iter(dataset.shard(2, 0))) == found[::2]


def test_one_file_with_quoted_newlines_comes_as_columns_in_many_splits(daemon, tmp_path):
    path = write(tmp_path / "a.csv", "n,text,x\n" + "".join(f'{n},"a\n{n}",{n}.5\n' for n in range(2000)))
    table = source(path, 1000)
    assert all(list(table.read_split(split)) for split in range(30))
    assert all(isinstance(part, fl.Columns) for _, part in parts(table))
    (batch,) = fl.Dataset.from_source(table).batch(2000)
    assert (batch["n"].tolist(), batch["text"][-1]) == (list(range(2000)), "a\n1999")
    assert len(fl.read_csv(path)) == 2000


def test_a_pipeline_file(debug, tmp_path):
    write(tmp_path / "a.csv", "a;b\n1;2\n")
    text = "pipeline:\n  - read_csv: {path: a.csv, delimiter: ';', columns: [b], column_types: {b: str}}\n"
    assert plain(fl.from_yaml(write(tmp_path / "p.yaml", text))) == [{"b": "2"}]


def test_ip_addresses_are_not_numbers_with_thousands_marks(debug, tmp_path):
    addresses = ["192.168.100.101", "192.168.100.102", "10.0.0.1"]
    assert [
        row["ip"] for row in fl.read_csv(write(tmp_path / "a.csv", "\n".join(["ip", *addresses])))
    ] == addresses


def test_a_scale_of_whole_numbers_above_fractions_is_a_header(debug, tmp_path):
    path = write(tmp_path / "a.csv", "id,400,410,420\n" + "a,0.5,1.0,2.5\n" * 2)
    assert list(fl.read_csv(path)) == [{"id": "a", "400": 0.5, "410": 1.0, "420": 2.5}] * 2


@pytest.mark.parametrize(
    ("cells", "numbers"),
    [
        ("8,20|1,2|5", None),
        ("2,3|1,4|3,7", None),
        ("8,20|1,05", [8.2, 1.05]),
        ("0,5|0,25", [0.5, 0.25]),
        ("7,5|1,25", [7.5, 1.25]),
    ],
)
def test_cells_that_may_be_pairs_are_not_read_as_fractions(debug, tmp_path, cells, numbers):
    path = write(
        tmp_path / "a.csv", "w,x\n" + "".join(f'w{n},"{x}"\n' for n, x in enumerate(cells.split("|")))
    )
    if numbers:
        assert [row["x"] for row in fl.read_csv(path)] == numbers
        return
    with pytest.raises(fl.ElementError, match=r"decimal=.*column_types="):
        list(fl.read_csv(path))
    assert [row["x"] for row in fl.read_csv(path, column_types={"x": str})] == cells.split("|")
    assert next(iter(fl.read_csv(path, decimal=",")))["x"] == float(cells.split("|")[0].replace(",", "."))


def test_a_header_that_is_repeated_among_text_is_no_row(debug, tmp_path):
    dataset = fl.read_csv(write(tmp_path / "a.csv", "a,b\noak,red\n\ufeffa,b\nelm,tan\n"))
    assert "repeats the header" in outcomes(iter(dataset))[1][1]
    assert outcomes(iter(dataset.shard(1, 0))) == outcomes(iter(dataset))
    assert [row["a"] for row in dataset.ignore_errors()] == ["oak", "elm"]
