"""read_parquet."""

import datetime
import gzip
import shutil
import subprocess
import sys
from decimal import Decimal

import fsspec
import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.parquet as pq
import pytest
from pyarrow import feather

import feedline as fl
from feedline.readers.finding import find_files
from feedline.readers.tables import parquet
from feedline.readers.tables.filters import RowFilter
from feedline_protocol.elements.collate import stack
from feedline_protocol.elements.structure import ListValue
from support.compare import exact, in_debug_mode, on_daemon, outcomes, plain

DAY = datetime.date(2020, 1, 2)
TENSORS = np.arange(12, dtype=np.uint8).reshape(3, 2, 2)
BITS = pa.fixed_shape_tensor(pa.bool_(), [1, 2])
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
    "words": (pa.array([["a", None], None, []]), [["a", None], None, []]),
    "cost": (pa.array([Decimal("0.10"), None, Decimal("-2.00")]), [Decimal("0.10"), None, Decimal("-2.00")]),
    "clock": (pa.array([datetime.time(1), None, None]), [datetime.time(1), None, None]),
    "mask": (
        pa.ExtensionArray.from_storage(BITS, pa.array([[True, False]] * 3, BITS.storage_type)),
        [np.array([[True, False]])] * 3,
    ),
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


BATCHES = {
    "batch": lambda rows, size: rows.batch(size),
    "padded": lambda rows, size: rows.padded_batch(size),
    "ragged": lambda rows, size: rows.ragged_batch(size),
}


@pytest.mark.parametrize("batch", BATCHES.values(), ids=BATCHES)
@pytest.mark.parametrize("read", [fl.read_parquet, fl.read_arrow])
def test_batches_of_columns_equal_those_of_rows(daemon, tmp_path, read, batch):
    rows = np.random.default_rng(0).integers(3, size=40)
    table = pa.table({name: array for name, (array, _) in KINDS.items()} | {"n": [1, 2, 3]}).take(rows)
    pq.write_table(table, tmp_path / "a.parquet", row_group_size=7)
    feather.write_feather(table, tmp_path / "a.feather", "uncompressed", chunksize=7)
    for name in KINDS:
        dataset = read(tmp_path, ["n", name])
        for batches in (batch(dataset, 2), batch(dataset.shuffle(seed=0).cache(), 16)):
            assert on_daemon(batches) == in_debug_mode(batches), name


@pytest.mark.parametrize("batch", BATCHES.values(), ids=BATCHES)
def test_a_column_with_a_null_has_one_dtype_in_every_batch(mode, tmp_path, batch):
    numbers, times = [2**53 + 1, 2, None, 4], pa.array([1, 2, None, 4], pa.timestamp("ns"))
    path = write(
        tmp_path / "a.parquet", {"n": numbers, "t": times, "s": [{"x": n} for n in numbers], "d": range(4)}, 2
    )
    batches = batch(fl.read_parquet(path).repeat(1).prefetch(1), 2)
    assert [[(b["n"].dtype, b["t"].dtype, b["s"]["x"].dtype, b["d"].dtype)] for b in batches] == [
        [(object,) * 3 + (np.int64,)]
    ] * 2
    assert [n for b in batches for n in b["n"]] == numbers and batches.element_spec["n"].dtype == object
    assert batches.peek()[0]["t"][0] == np.datetime64(1, "ns")
    for kept in (
        fl.read_parquet(path, filter=pc.field("n") > 0),
        fl.read_parquet(path).filter(lambda row: row["n"] is not None),
    ):
        assert {b["n"].dtype for b in batch(kept, 2)} == {np.dtype(np.int64)}


def test_a_null_that_no_statistics_announce_is_an_error(mode, tmp_path):
    path = write(tmp_path / "a.parquet", {"n": [1, 2, None, 4]}, write_statistics=False)
    first, (_, error) = outcomes(iter(fl.read_parquet(path).batch(2)))
    assert first == exact({"n": np.array([1, 2])}) and "fill_nulls={'n': 0}" in error


def test_null_lists_batch_as_empty_ones_of_their_dtype(mode, tmp_path):
    path = write(tmp_path / "a.parquet", {"v": pa.array([[1, 2], None, None, None], pa.list_(pa.int8()))})
    assert exact([batch["v"] for batch in fl.read_parquet(path).padded_batch(2)]) == exact(
        [np.int8([[1, 2], [0, 0]]), np.empty((2, 0), np.int8)]
    )
    ragged = [batch["v"] for batch in fl.read_parquet(path).ragged_batch(2)]
    assert [(rows.to_list(), rows.values.dtype) for rows in ragged] == [
        ([[1, 2], []], np.int8),
        ([[], []], np.int8),
    ]


def test_fill_nulls(mode, tmp_path):
    columns = {
        "n": pa.array([1, None], pa.int8()),
        "text": ["a", None],
        "cost": [Decimal("1.5"), None],
        "s": [{"x": 0.5}, None],
        "v": [[1, None], None],
        "e": pa.array([[1, 2], [None, 3]], pa.list_(pa.float32(), 2)),
    }
    path = write(tmp_path / "a.parquet", columns, 1)
    assert plain(fl.read_parquet(path, fill_nulls=-1)) == [
        {"n": 1, "text": "a", "cost": Decimal("1.5"), "s": {"x": 0.5}, "v": [1, -1], "e": [1, 2]},
        {"n": -1, "text": None, "cost": Decimal(-1), "s": {"x": -1}, "v": [], "e": [-1, 3]},
    ]
    named = fl.read_parquet(path, ["n", "text"], fill_nulls={"n": 0, "text": "?"}).batch(1)
    assert [(batch["n"].dtype, batch["text"][0]) for batch in named] == [(np.int8, "a"), (np.int8, "?")]
    for fill, message in (
        ({"n": 300}, "300 for the column 'n'"),
        (np.nan, "nan for the column 'n'"),
        ({"m": 0}, "no column 'm'"),
    ):
        with pytest.raises(fl.PipelineError, match=message):
            fl.read_parquet(path, fill_nulls=fill)


def test_partition_folders_are_columns(mode, tmp_path):
    table = pa.table(
        {"n": [1, 2, 3], "year": [2024, 2024, None], "town": ["a/b é", "007", "007"], "month": ["01"] * 3}
    )
    pq.write_to_dataset(table, top := tmp_path / "run=3" / "table", partition_cols=["year", "town", "month"])
    (top / "_logs").mkdir()
    write(top / "_logs" / "a.parquet", {"other": [0]})
    expected = [row | {"month": 1} for row in table.to_pylist()]
    for path in (
        top,
        top / "*/*/*/*.parquet",
        sorted(top.glob("y*/*/*/*")),
        f"zip://table::{shutil.make_archive(top, 'zip', top.parent, 'table')}",
    ):
        assert sorted(plain(fl.read_parquet(path)), key=lambda row: row["n"]) == expected
    assert plain(fl.read_parquet(top, ["year"]).batch(2)) == [{"year": [2024, 2024]}, {"year": [None]}]
    assert list(fl.read_parquet(top / "year=2024").peek()[0]) == ["n", "town", "month"]


@pytest.mark.parametrize(
    ("data", "marker", "kind"),
    [
        ("y=1", "_delta_log/0.json", "Delta"),
        ("y=1", ".hoodie/x", "Hudi"),
        ("data", "metadata/v1.metadata.json", "Iceberg"),
    ],
)
def test_a_table_with_a_log_is_refused_unless_its_files_are_named(debug, tmp_path, data, marker, kind):
    for name in (f"{data}/a.parquet", marker):
        (tmp_path / name).parent.mkdir()
        write(tmp_path / name, {"n": [1]})
    for path in (tmp_path, tmp_path / data, tmp_path / "*/*.parquet"):
        with pytest.raises(fl.PipelineError, match=f"a {kind} table"):
            fl.read_parquet(path)
    assert plain(fl.read_parquet([tmp_path / data / "a.parquet"])) == [{"n": 1}]


def test_a_filter_skips_partitions_and_row_groups(mode, tmp_path):
    for year in (2024, 2025, 2026):
        (tmp_path / f"year={year}").mkdir()
        path = write(tmp_path / f"year={year}/a.parquet", {"n": range(100), "odd": np.arange(100) % 2}, 10)
    path.write_bytes(b"damaged")
    wanted = (pc.field("year") == 2025) & (pc.field("n") >= 75) & (pc.field("odd") == 1)
    for filter in (wanted, [("year", "=", 2025), ("n", ">=", 75), ("odd", "=", 1)]):
        dataset = fl.read_parquet(tmp_path, ["n"], filter=filter)
        assert plain(dataset.iterator()) == [{"n": n} for n in range(75, 100, 2)]
        assert dataset._plan.user.split_count() == 3
    assert not list(fl.read_parquet(tmp_path, filter=pc.field("year") < 0).iterator())
    assert (
        dataset.fingerprint()
        != fl.read_parquet(tmp_path, ["n"], filter=wanted & (pc.field("n") < 99)).fingerprint()
    )
    (tmp_path / "p.yaml").write_text(
        "pipeline:\n  - read_parquet: {path: year=2024, filter: [[n, '<', 1]], fill_nulls: 0}"
    )
    assert plain(fl.from_yaml(tmp_path / "p.yaml").iterator()) == [{"n": 0, "odd": 0}]
    for filter, message in (
        (pc.field("yaer") == 1, "cannot apply.*yaer"),
        ("n > 1", "must be a pyarrow expression"),
    ):
        with pytest.raises(fl.PipelineError, match=message):
            fl.read_parquet(tmp_path, filter=filter)


def test_int96_timestamps_keep_far_dates_and_nanoseconds(debug, tmp_path):
    far, fine = np.array(["9999-12-31", "0001-01-01"], "datetime64[us]"), np.array([1, 2], "datetime64[ns]")
    for name, times in (("1", fine), ("2", far)):
        path = write(
            tmp_path / f"{name}.parquet",
            {"t": times},
            use_deprecated_int96_timestamps=True,
            store_schema=False,
        )
        assert exact([row["t"] for row in fl.read_parquet(path)]) == exact(list(times))
    assert "no dtype holds both" in outcomes(iter(fl.read_parquet(tmp_path)))[2][1]


def test_a_large_row_group_is_streamed_as_columns(mode, tmp_path, monkeypatch):
    monkeypatch.setattr(parquet, "_BATCH_BYTES", 10_000)
    numbers = np.arange(3000)
    columns = {"n": numbers, "v": [[n, 0.5] for n in range(3000)], "s": [{"t": str(n)} for n in numbers]}
    path = write(tmp_path / "a.parquet", columns | {"when": numbers.astype("datetime64[ms]")})
    for _, part in parquet.Parquet(find_files(path, "test")).read_split(0):
        assert len(part) < 500
        assert isinstance(part, fl.Columns)
    dataset = fl.read_parquet(path)
    assert exact(list(dataset.batch(3000))) == exact([stack(list(dataset))])
    assert next(iter(dataset.batch(7)))["v"].flags.writeable
    assert (len(dataset), sorted(row["n"] for row in dataset.shuffle())) == (3000, numbers.tolist())


def test_files_whose_schemas_differ(mode, tmp_path):
    write(tmp_path / "1.parquet", {"a": [None], "b": [1]})
    write(tmp_path / "2.parquet", {"b": [2.5], "a": [2], "c": [0.5]})
    write(tmp_path / "3.parquet", {"a": pa.array([], pa.int64())})
    assert plain(fl.read_parquet(tmp_path)) == [{"a": None, "b": 1, "c": None}, {"a": 2, "b": 2.5, "c": 0.5}]
    assert [batch["b"].dtype for batch in fl.read_parquet(tmp_path).batch(1)] == [np.float64] * 2
    write(tmp_path / "4.parquet", {"b": ["x"]})
    with pytest.raises(fl.PipelineError, match=r"'b' is int64 in .*1\.parquet but .*string in .*4\.parquet"):
        fl.read_parquet(tmp_path)
    assert plain(fl.read_parquet(tmp_path, ["c"])) == [{"c": None}, {"c": 0.5}, {"c": None}]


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
        patch.delattr(parquet, "read_footer")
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


X, INNER = pc.field("x"), pc.field("nest", "y")


@pytest.mark.parametrize(
    "test", [X != 1, X.is_nan(), ~(X < 2), X.is_nan() & INNER.is_nan(), INNER != 1, X > 1, INNER > 1], ids=str
)
def test_a_filter_sees_the_nans_that_statistics_leave_out(debug, tmp_path, test):
    values = [1, np.nan, 1, 1, 2, 3]
    table = pa.table({"n": range(6), "x": np.float32(values), "nest": [{"y": each} for each in values]})
    pq.write_table(table, tmp_path / "a.parquet", row_group_size=2)
    assert [row["n"] for row in fl.read_parquet(tmp_path, filter=test)] == table.filter(test)["n"].to_pylist()


def test_a_filter_that_no_nan_passes_skips_row_groups_of_floats(tmp_path):
    pq.write_table(pa.table({"x": np.arange(6, dtype="f4")}), tmp_path / "a.parquet", row_group_size=2)
    assert parquet.Parquet(find_files(tmp_path, "test"), filter=RowFilter(X > 3)).split_count() == 1


def test_a_filter_reads_views_of_text(debug, tmp_path):
    pq.write_table(pa.table({"x": pa.array(["a", None, "b"], pa.string_view())}), tmp_path / "a.parquet")
    assert list(fl.read_parquet(tmp_path, filter=X == "b")) == [{"x": "b"}]
