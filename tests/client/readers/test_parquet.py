"""read_parquet."""

import datetime
import gzip
import subprocess
import sys
from decimal import Decimal

import fsspec
import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

import feedline as fl
from feedline.io.listing import find_files
from feedline.readers.tables import parquet
from feedline_protocol.elements.collate import stack
from feedline_protocol.elements.structure import ListValue
from support.compare import exact, outcomes, plain

DAY = datetime.date(2020, 1, 2)
TENSORS = np.arange(12, dtype=np.uint8).reshape(3, 2, 2)
#: Arrow's column, and the rows' values.
KINDS = {
    "big": (pa.array([2**53 + 1, None, 3]), [np.int64(2**53 + 1), None, np.int64(3)]),
    "text": (pa.array(["null", None, "größe"]), ["null", None, "größe"]),
    "bytes": (pa.array([b"a\0", b"", b"c"]), [b"a\0", b"", b"c"]),
    "class": (pa.array(["a", None, "a"]).dictionary_encode(), ["a", None, "a"]),
    "flag": (pa.array([True, None, False]), [np.True_, None, np.False_]),
    "day": (pa.array([DAY, None, DAY]), [np.datetime64(DAY), None, np.datetime64(DAY)]),
    "price": (pa.array([Decimal("1.5")] * 3), [Decimal("1.5")] * 3),
    "tokens": (pa.array([[1, 2], [], None]), [np.array([1, 2]), np.array([], np.int64), None]),
    "holes": (pa.array([[1, None], [2], [3]]), [[np.int64(1), None], np.array([2]), np.array([3])]),
    "boxes": (
        pa.array([[[1, 2]], [[1], [2, 3]], []]),
        [np.array([[1, 2]]), ListValue([np.array([1]), np.array([2, 3])]), np.empty((0, 0), np.int64)],
    ),
    "chat": (pa.array([[{"say": "a"}], [], [None]]), [[{"say": "a"}], [], [None]]),
    "nest": (pa.array([{"a": 0.5}, None, {"a": None}]), [{"a": np.float64(0.5)}, None, {"a": None}]),
    "map": (pa.array([{"a": "b"}, {}, None], pa.map_(pa.string(), pa.string())), [{"a": "b"}, {}, None]),
    "tensor": (pa.FixedShapeTensorArray.from_numpy_ndarray(TENSORS), list(TENSORS)),
}


def write(path, columns, group=None, **options):
    pq.write_table(pa.table(columns), path, row_group_size=group, **options)
    return path


@pytest.mark.parametrize("group", [1, 2, 3])
def test_values_do_not_depend_on_the_row_groups(mode, tmp_path, group):
    path = write(tmp_path / "a.parquet", {name: array for name, (array, _) in KINDS.items()}, group)
    expected = [{name: values[row] for name, (_, values) in KINDS.items()} for row in range(3)]
    assert exact(list(fl.read_parquet(path))) == exact(expected)
    for name, (_, values) in KINDS.items():
        assert exact([row[name] for row in fl.read_parquet(path, [name])]) == exact(values), name


def test_a_large_row_group_is_streamed_as_columns(mode, tmp_path, monkeypatch):
    monkeypatch.setattr(parquet, "_BATCH_BYTES", 10_000)
    numbers = np.arange(3000)
    columns = {"n": numbers, "v": [[n, 0.5] for n in range(3000)], "s": [{"t": str(n)} for n in numbers]}
    path = write(tmp_path / "a.parquet", columns | {"when": numbers.astype("datetime64[ms]")})
    for _, part in parquet.Parquet(find_files(path, "test")).read_split(0):
        assert len(part) < 500
        assert exact(part.arrays) == exact(stack(list(part)))
    dataset = fl.read_parquet(path)
    assert exact(list(dataset.batch(3000))) == exact([stack(list(dataset))])
    assert next(iter(dataset.batch(7)))["v"].flags.writeable
    assert (len(dataset), sorted(row["n"] for row in dataset.shuffle())) == (3000, numbers.tolist())


def test_files_whose_schemas_differ(mode, tmp_path):
    write(tmp_path / "1.parquet", {"a": [None], "b": [1]})
    write(tmp_path / "2.parquet", {"b": ["x"], "a": [2], "c": [0.5]})
    write(tmp_path / "3.parquet", {"a": pa.array([], pa.int64())})
    assert plain(fl.read_parquet(tmp_path)) == [{"a": None, "b": 1, "c": None}, {"a": 2, "b": "x", "c": 0.5}]
    assert plain(fl.read_parquet(tmp_path, ["c"])) == [{"c": None}, {"c": 0.5}]


def test_only_the_columns_asked_for_are_read(debug, tmp_path):
    path = write(tmp_path / "a.parquet", {"broken": range(100), "label": range(100)})
    with open(path, "r+b") as file:
        file.write(b"PAR1" + b"\xff" * 50)
    assert [row["label"] for row in fl.read_parquet(path, ["label"])] == list(range(100))
    assert "rows 0 to 99" in outcomes(iter(fl.read_parquet(path)))[0][1]
    with pytest.raises(fl.PipelineError, match="Did you mean 'label'"):
        fl.read_parquet(path, ["lable"])


def test_bad_files_and_rows_cost_no_others(mode, tmp_path):
    good = write(tmp_path / "2.parquet", {"a": pa.array([b"x", b"\xff", b"y"]).view(pa.string())})
    (tmp_path / "1.parquet").write_bytes(good.read_bytes()[:-10])
    cut, _, bad, _ = outcomes(iter(fl.read_parquet(tmp_path)))
    assert "1.parquet" in cut[1] and "cut short" in cut[1]
    assert "2.parquet, row 1" in bad[1]
    assert list(fl.read_parquet(tmp_path).ignore_errors()) == [{"a": "x"}, {"a": "y"}]


def test_deep_nesting_is_refused(debug, tmp_path):
    value = 1
    for _ in range(70):
        value = {"a": value}
    path = write(tmp_path / "a.parquet", {"a": [value]}, store_schema=False)
    assert "64 levels" in outcomes(iter(fl.read_parquet(path)))[0][1]


def test_footers_are_read_again_only_when_a_file_changes(debug, tmp_path, monkeypatch):
    dataset = fl.read_parquet(write(tmp_path / "a.parquet", {"a": [1]}))
    with monkeypatch.context() as patch:
        patch.delattr(parquet, "_read_footer")
        assert plain(dataset) == plain(dataset) == [{"a": 1}]
    write(tmp_path / "a.parquet", {"a": [2, 3]}, 1)
    assert (plain(dataset), len(dataset)) == ([{"a": 2}, {"a": 3}], 2)


def test_a_url(debug):
    with fsspec.open("memory://tables/a.parquet", "wb") as file:
        write(file, {"a": [1, 2]}, 1)
    assert plain(fl.read_parquet("memory://tables/a.parquet")) == [{"a": 1}, {"a": 2}]


def test_importing_feedline_does_not_import_pyarrow():
    subprocess.run(
        [sys.executable, "-c", "import feedline, sys; assert 'pyarrow' not in sys.modules"], check=True
    )


@pytest.mark.parametrize(("name", "compression"), [("a.parquet.gz", None), ("a.parquet", "gzip")])
def test_a_file_that_is_compressed_as_a_whole(mode, tmp_path, name, compression):
    inside, path = tmp_path / "inside.parquet.gz", tmp_path / name
    pq.write_table(pa.table({"n": range(10)}), inside, row_group_size=3, compression="gzip")
    path.write_bytes(gzip.compress(inside.read_bytes()))
    dataset = fl.read_parquet([path, inside], compression=compression)
    assert len(dataset) == 20
    assert [row["n"] for row in dataset.iterator(0)] == [*range(10)] * 2
    path.write_bytes(path.read_bytes()[:-20])
    with pytest.raises(fl.ElementError, match=name):
        list(fl.read_parquet(path, compression=compression).iterator(0))
