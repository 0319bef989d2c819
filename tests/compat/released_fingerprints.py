"""A pipeline for each operator, reader and public function, to show that no stored name has changed.

As a script, it runs in a copy of `project/`. It prints each pipeline's fingerprint, and what a state says
of it, as JSON.
"""

import json
import os
from importlib import metadata
from pathlib import Path

import numpy as np

import feedline as fl
from feedline import Dataset

# Fingerprints hold the paths of files. This one is the same wherever the copy lies.
FILES = "/proc/self/cwd/files"


def operators():
    numbers, rows = Dataset.range(8), Dataset.from_sequence([[1, 2], [3]])
    return {
        "counter": Dataset.counter(),
        "random": Dataset.random(3),
        "from_tensors": Dataset.from_tensors(np.arange(3)),
        "from_factory": Dataset.from_factory(lambda: [1, 2]),
        "from_generator": Dataset.from_generator(lambda: [1], output_signature=fl.TensorSpec([], np.int64)),
        "map-signature": numbers.map(int, output_signature=fl.TensorSpec([], np.int64)),
        "map-lists": numbers.map(list, batch_size=2),
        "map_one_component": numbers.enumerate().map_one_component(1, int),
        "map_all_components": numbers.map_all_components(int),
        "flat_map": numbers.flat_map(Dataset.range),
        "interleave": rows.interleave(Dataset.from_tensor_slices, 2),
        "take_while": numbers.take_while(bool),
        "unique": numbers.unique(),
        "rejection_resample": numbers.rejection_resample(lambda n: n % 2, [0.5, 0.5], seed=1),
        "ignore_errors": numbers.ignore_errors(replace=True),
        "slices": numbers.shard(2, 1).skip(1).take(2).repeat(2),
        "sample": numbers.sample([1] * 8, 4, seed=1),
        "mixture": Dataset.sample_from_datasets([numbers, numbers], [1, 2], seed=1),
        "changing-mixture": Dataset.sample_from_datasets([numbers, numbers], rows.take(1), seed=1),
        "choose": Dataset.choose_from_datasets([numbers, numbers], Dataset.range(2)),
        "collate_fn": numbers.batch(2, collate_fn=list),
        "rebatch": numbers.batch(4).unbatch().batch(2).rebatch([1, 3]),
        "window": numbers.window(2).flat_map(lambda window: window),
        "group_by_window": numbers.group_by_window(lambda n: n % 2, lambda key, window: window, 2),
        "ragged_batch": rows.ragged_batch(2),
        "bucket": rows.bucket_by_sequence_length(len, [2], [1, 1]),
        "cache": numbers.cache().prefetch(2),
        "disk-cache": numbers.cache("/proc/self/cwd/cache").map(int),
        "distribute": numbers.distribute(0, 2),
        "share": numbers.share("numbers"),
        "load": Dataset.load(f"{FILES}/saved"),
        "load-spec": Dataset.load(f"{FILES}/saved", fl.TensorSpec([], np.float32)),
    }


def readers():
    text, records = f"{FILES}/rows.csv", f"{FILES}/rows.tfrecord"
    return {
        "csv": fl.read_csv(text),
        "csv-arguments": fl.read_csv(text, columns=["a"], column_types={"a": "float32"}, encoding="cp1252"),
        "csv-shuffled": fl.read_csv(text).shuffle(seed=1),
        "jsonl": fl.read_jsonl(f"{FILES}/rows.jsonl"),
        "parquet": fl.read_parquet(f"{FILES}/rows.parquet", columns=["a"]),
        "tfrecord": fl.read_tfrecord(records).map(fl.parse_example),
        "npy": fl.read_npy(f"{FILES}/rows.npy"),
        "npz": fl.read_npy(f"{FILES}/rows.npz"),
        "webdataset": fl.read_webdataset(f"{FILES}/rows.tar"),
        "images": fl.read_image_folder(f"{FILES}/images"),
        "remote-text": fl.read_text(f"tar://a.txt::{FILES}/rows.tar"),
        "remote-images": fl.read_image_folder(f"zip://images::{FILES}/images.zip"),
        "TextLineDataset": fl.TextLineDataset(text),
        "TFRecordDataset": fl.TFRecordDataset([records, records], num_parallel_reads=2),
        "FixedLengthRecordDataset": fl.FixedLengthRecordDataset(Dataset.from_sequence([text]), 1),
    }


def functions():
    ops, vision = fl.ops, fl.vision
    binary = "add subtract multiply divide floormod equal not_equal less less_equal greater greater_equal"
    made = [
        *(getattr(ops, name)(2) for name in binary.split()),
        *(ops.add_n(), ops.prod(), ops.sqrt(), ops.cast("int8"), ops.concat(), ops.tile([2]), ops.shape()),
        *(ops.reshape([-1]), ops.strided_slice([0], [1]), ops.identity(), ops.select("a"), ops.fill([2])),
        *(ops.one_hot(3), ops.random_standard_normal(), ops.add(fl.Variable("gain", 2))),
        *(vision.decode(), vision.resize(4), vision.center_crop(4), vision.random_resized_crop(4)),
        vision.normalize((0, 0, 0), (1, 1, 1)),
    ]
    return {f"function {number}": Dataset.range(2).map(fn) for number, fn in enumerate(made)}


def public_names(names):
    """A user's function may hold any public object, or an instance of a public class."""

    def holding(value):
        return Dataset.range(2).map(lambda n: (n, value)[0])

    def found(name):
        value = fl
        for part in name.split(".")[1:]:
            value = getattr(value, part)
        return value

    instances = {
        "a Ragged": fl.Ragged(np.arange(3), np.array([0, 3])),
        "a DatasetSpec": fl.DatasetSpec(fl.TensorSpec([2], np.int8)),
        "an algorithm": fl.AutotuneAlgorithm.DEFAULT,
        "Options": fl.Options(seed=1),
    }
    return {name: holding(value) for name, value in ({n: found(n) for n in names} | instances).items()}


def in_a_state(outline):
    inputs = [in_a_state(each) for each in outline.get("inputs", ())]
    return [outline["op"], outline["settings"], outline.get("content"), *inputs]


def main():
    for path in Path("files").rglob("*"):
        os.utime(path, ns=(10**18, 10**18))
    metadata.version = lambda name: "1.0"
    fl.enable_debug_mode()
    names = Path("files/public-names.txt").read_text().split()
    found = {}
    for name, dataset in (operators() | readers() | functions() | public_names(names)).items():
        with dataset.iterator(0) as iterator:
            found[name] = [dataset.fingerprint(), in_a_state(iterator.state_dict()["pipeline"])]
    lines = (f"{json.dumps(name)}: {json.dumps(value)}" for name, value in found.items())
    print("{\n" + ",\n".join(lines) + "\n}")


if __name__ == "__main__":
    main()
