"""read_arrow."""

import json

import numpy as np
import pyarrow as pa
import pytest
from pyarrow import feather
from test_parquet import KINDS

import feedline as fl
from feedline.readers.tables import arrow
from support.compare import exact, plain


def write_stream(table, path, rows=2):
    with pa.ipc.new_stream(path, table.schema) as writer:
        writer.write_table(table, rows)


WRITERS = {
    "stream": write_stream,
    "file": lambda table, path: feather.write_feather(table, path, "uncompressed", chunksize=2),
    "compressed": lambda table, path: feather.write_feather(table, path, chunksize=2),
}


@pytest.mark.parametrize("write", WRITERS.values(), ids=WRITERS)
def test_rows_are_the_same_in_order_and_at_any_position(mode, tmp_path, write):
    for name in "ab":
        write(pa.table({name: array for name, (array, _) in KINDS.items()}), tmp_path / f"{name}.arrow")
    expected = [{name: values[row] for name, (_, values) in KINDS.items()} for row in range(3)] * 2
    dataset = fl.read_arrow(tmp_path)
    assert (len(dataset), exact(list(dataset))) == (6, exact(expected))
    assert exact(list(dataset.shard(2, 1))) == exact(expected[1::2])
    assert "index" in dataset.shuffle().explain()


def test_a_shuffle_permutes_all_rows_of_many_parts(mode, tmp_path, monkeypatch):
    monkeypatch.setattr(arrow, "_PART_BYTES", 1000)
    write_stream(pa.table({"n": range(1000), "x": [None, *range(1, 1000)]}), tmp_path / "a.arrow", 30)
    dataset = fl.read_arrow(tmp_path, fill_nulls=0)
    assert [row["n"] for row in dataset] == list(range(1000))
    (batch,) = dataset.shuffle(seed=1).batch(1000)
    order = np.array(list(fl.Dataset.range(1000).shuffle(seed=1)))
    assert exact(batch) == exact({"n": order, "x": order})
    assert {batch["x"].dtype for batch in fl.read_arrow(tmp_path).shuffle().batch(100)} == {np.dtype(object)}


def test_a_function_may_write_to_its_row(mode, tmp_path):
    write_stream(pa.table({"v": [[1, 2], [3]]}), tmp_path / "a.arrow")

    def doubled(row):
        row["v"] *= 2
        return row["v"]

    dataset = fl.read_arrow(tmp_path)
    for rows in (dataset, dataset.shard(2, 0), dataset):
        assert plain(rows.map(doubled))[0] == [2, 4]


def test_a_folder_from_save_to_disk(debug, tmp_path):
    (folder := tmp_path / "train").mkdir()
    for number, name in enumerate(["data-9.arrow", "data-10.arrow", "cache-of-a-map.arrow"]):
        write_stream(pa.table({"n": [number]}), folder / name)
    (folder / "dataset_info.json").write_text("{}")
    (folder / "state.json").write_text(
        json.dumps({"_data_files": [{"filename": f"data-{n}.arrow"} for n in (9, 10)]})
    )
    assert plain(fl.read_arrow(folder)) == [{"n": 0}, {"n": 1}]
    (tmp_path / "dataset_dict.json").write_text("{}")
    with pytest.raises(fl.PipelineError, match=f"Give the folder of one, such as {folder}"):
        fl.read_arrow(tmp_path)
    (folder / "data-9.arrow").unlink()
    with pytest.raises(fl.PipelineError, match=r"data-9\.arrow"):
        fl.read_arrow(folder)


@pytest.mark.parametrize("write", WRITERS.values(), ids=WRITERS)
def test_a_file_that_is_cut_or_of_another_kind_is_named(tmp_path, write):
    write(pa.table({"n": range(100)}), path := tmp_path / "a.arrow")
    for data in (path.read_bytes()[:1003], b"a,b\n1,2\n", b""):
        path.write_bytes(data)
        with pytest.raises(fl.PipelineError, match=r"cannot read .*a\.arrow"):
            fl.read_arrow(path)


def test_views_of_text_are_shuffled_and_filled(debug, tmp_path):
    words = [f"a word that is too long to be inline, {n}" for n in range(40)]
    text, lists = (
        pa.array([None, *words[1:]], pa.string_view()),
        pa.array([[w] for w in words], pa.list_(pa.string_view())),
    )
    write_stream(pa.table({"n": range(40), "text": text, "list": lists}), tmp_path / "a.arrow", 20)
    (batch,) = fl.read_arrow(tmp_path, fill_nulls={"text": words[0]}).shuffle(seed=0).batch(40)
    assert list(batch["text"]) == [each for (each,) in batch["list"]] == [words[n] for n in batch["n"]]
