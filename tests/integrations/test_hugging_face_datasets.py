"""`from_sequence` over a Hugging Face dataset."""

import io

import datasets
import PIL.Image

import feedline as fl


def test_it_is_read_in_batches(daemon):
    class Telling(datasets.Dataset):
        def __getitems__(self, keys):
            return [row | {"among": len(keys)} for row in super().__getitems__(keys)]

        def __getitem__(self, key):
            return super().__getitem__(key) | ({"among": 1} if isinstance(key, int) else {})

    rows = Telling(datasets.Dataset.from_dict({"n": range(4096)}).data)
    (batch,) = fl.Dataset.from_sequence(rows).batch(4096)
    assert batch["n"].tolist() == list(range(4096)) and batch["among"].max() > 1


def test_a_bad_record_fails_alone(daemon):
    PIL.Image.new("L", (2, 2)).save(file := io.BytesIO(), "PNG")
    images = [{"bytes": b"torn" if n == 5 else file.getvalue(), "path": None} for n in range(32)]
    rows = datasets.Dataset.from_dict({"n": range(32), "image": images}).cast_column(
        "image", datasets.Image()
    )
    iterator = fl.Dataset.from_sequence(rows).map(lambda row: row["n"]).ignore_errors().iterator(0)
    assert list(iterator) == [n for n in range(32) if n != 5]
    assert len(iterator.stats()["skipped"]) == 1


def test_a_transform_sees_one_row_at_a_time(daemon):
    rows = datasets.Dataset.from_dict({"n": range(512)})
    rows = rows.with_transform(lambda batch: {"among": [len(batch["n"])] * len(batch["n"])})
    (batch,) = fl.Dataset.from_sequence(rows).batch(512)
    assert batch["among"].tolist() == [1] * 512


def test_a_batch_keeps_each_list_in_its_row(daemon):
    say = {"role": "user", "content": "hello"}
    columns = {"ids": [[1, 2], [3, 4]], "words": [["a", "b"], ["c"]], "messages": [[say], [say, say]]}
    (batch,) = fl.Dataset.from_sequence(datasets.Dataset.from_dict(columns)).batch(2)
    assert {name: column.tolist() for name, column in batch.items()} == columns
