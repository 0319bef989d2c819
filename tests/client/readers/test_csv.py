"""read_csv: files as people save them, types, splits and bad rows."""

import csv
import gzip
import io
import random

import fsspec
import numpy as np
import pyarrow as pa
import pytest

import feedline as fl
from feedline.io.listing import find_files
from feedline.readers.tables import csv as csv_source
from feedline.readers.tables.cells import Cells
from feedline.readers.tables.dialect import Dialect
from feedline.readers.tables.header import Layout
from feedline.readers.tables.rows import cells
from feedline_protocol.elements.collate import stack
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
        (TEXT.partition("\n")[2], {"column_names": ["id", "note", "score"]}),
        (gzip.compress(TEXT.encode()), {"compression": "gzip"}),
    ],
    ids=range(9),
)
def test_files_as_people_save_them(mode, tmp_path, data, arguments):
    dataset = fl.read_csv(write(tmp_path / "a.csv", data), **arguments)
    assert plain(dataset) == ROWS
    assert sorted(plain(dataset.shuffle()), key=lambda row: row["id"]) == ROWS


@pytest.mark.parametrize(
    ("data", "advice"),
    [
        ("a;b\n1,5;x\n", "delimiter=';'"),
        ("a\tb\n1\tx\n", r"delimiter='\\t'"),
        ("a b\n1 x\n2 y\n", "delimiter=' '"),
        ("Report\na;b\n1;2\n3;4\n", "delimiter=';'"),
        ("a;b\n1;2\n3\n4;5\n6;7;8\n", "delimiter=';'"),
        ("Price, net;Qty, kg;n\n1,5;2,5;3\n1;2;3\n1;2;3\n", "delimiter="),
        ("Report\n\na,b\n1,2\n", "skip_rows=2"),
        ("Report,,\na,b,c\n1,2,3\n", "skip_rows=1"),
        ("1.5,2\n3,4\n", "column_names="),
        ("a,a\n3,4\n", "'a' twice"),
        ("a,b\n1,2\n".encode("utf-16"), "encoding='utf-16'"),
        (b"gr\xf6\xdfe,b\n1,2\n", "encoding="),
    ],
)
def test_a_file_that_would_be_misread_names_the_argument(tmp_path, data, advice):
    with pytest.raises(fl.PipelineError, match=advice):
        fl.read_csv(write(tmp_path / "a.csv", data))


def test_a_type_is_for_a_name_not_a_position(tmp_path):
    with pytest.raises(fl.PipelineError, match="by name, not 0"):
        fl.read_csv(write(tmp_path / "a.csv", "a,b\n1,2\n"), column_types={0: str})


def test_a_european_spreadsheet_and_tabs(debug, tmp_path):
    path = write(tmp_path / "a.csv", "größe;b\n1,5;x\n".encode("cp1252"))
    assert plain(fl.read_csv(path, delimiter=";", decimal=",", encoding="cp1252")) == [
        {"größe": 1.5, "b": "x"}
    ]
    path = write(tmp_path / "a.tsv", 'a\tb\n"Hi" I said\t1\n')
    assert "quote=None" in outcomes(iter(fl.read_csv(path)))[0][1]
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


def test_numbers_that_one_cell_turns_into_text_are_pointed_out(tmp_path):
    with pytest.warns(UserWarning, match="'b' as text because of '#DIV/0!'") as caught:
        fl.read_csv(write(tmp_path / "a.csv", "a,b\n01,1\n2,#DIV/0!\n3,2.5\n"))
    assert [warning.filename for warning in caught] == [__file__]


def test_a_url(debug):
    with fsspec.open("memory://tables/a.csv", "wb") as file:
        file.write(TEXT.encode())
    assert plain(fl.read_csv("memory://tables/a.csv")) == ROWS


def test_a_value_after_the_sample_is_never_forced_into_its_column(debug, tmp_path, monkeypatch):
    monkeypatch.setattr(csv_source, "_SAMPLE_BYTES", 10)
    path = write(tmp_path / "a.csv", "a,b\n" + "1,\n" * 9 + "2.5,7\n007,null\n")
    assert plain(fl.read_csv(path))[-3:] == [
        {"a": 1, "b": None},
        {"a": 2.5, "b": 7},
        {"a": "007", "b": "null"},
    ]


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


@pytest.mark.filterwarnings("ignore:read_csv reads the column")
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
    tokens = [*"0011259.-+ex ", "nan", "inf", "NA", "true", "9007199254740993"]
    for _ in range(1500):
        column = Cells("a", kind)
        texts = ["".join(rng.choices(tokens, k=rng.randrange(5))) for _ in range(rng.randrange(1, 3))]
        found = cells(column.column(pa.array(texts)), len(texts))
        assert exact(list(found)) == exact(list(map(column.value, texts))), texts


def test_one_file_with_quoted_newlines_comes_as_columns_in_many_splits(daemon, tmp_path):
    path = write(tmp_path / "a.csv", "n,text,x\n" + "".join(f'{n},"a\n{n}",{n}.5\n' for n in range(2000)))
    table = source(path, 1000)
    assert all(list(table.read_split(split)) for split in range(30))
    for _, part in parts(table):
        assert exact(part.arrays) == exact(stack(list(part)))
    (batch,) = fl.Dataset.from_source(table).batch(2000)
    assert (batch["n"].tolist(), batch["text"][-1]) == (list(range(2000)), "a\n1999")
    assert len(fl.read_csv(path)) == 2000


def test_a_pipeline_file(debug, tmp_path):
    write(tmp_path / "a.csv", "a;b\n1;2\n")
    text = "pipeline:\n  - read_csv: {path: a.csv, delimiter: ';', columns: [b], column_types: {b: str}}\n"
    assert plain(fl.from_yaml(write(tmp_path / "p.yaml", text))) == [{"b": "2"}]
