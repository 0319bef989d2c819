"""A small pipeline for every operator and reader. Most are unseeded, and any process can build them."""

import gzip
import io
import json
import tarfile

import numpy as np

import feedline as fl
from feedline import Dataset
from support.pipelines import draw_noise, fail_sometimes, inner, is_odd, number, tokens


def write_files(folder):
    import pyarrow as pa
    import pyarrow.parquet as pq

    from support.tfrecords import framed

    for part in range(2):
        words = [f"word {part} {n}" for n in range(4)]
        text = "".join(f"{word}\n" for word in words).encode()
        (folder / f"{part}.txt").write_bytes(text)
        (folder / f"{part}.txt.gz").write_bytes(gzip.compress(text))
        (folder / f"{part}.csv").write_bytes(b"word\n" + text)
        (folder / f"{part}.jsonl").write_text("".join(json.dumps({"word": word}) + "\n" for word in words))
        (folder / f"{part}.tfrecord").write_bytes(framed(*map(str.encode, words)))
        np.save(folder / f"{part}.npy", np.arange(8).reshape(4, 2) + part)
        pq.write_table(pa.table({"word": words}), folder / f"{part}.parquet", row_group_size=3)
        (folder / "images" / str(part)).mkdir(parents=True)
        with tarfile.open(folder / f"{part}.tar", "w") as archive:
            for word in words:
                (folder / "images" / str(part) / f"{word}.jpg").write_text(word)
                member = tarfile.TarInfo(f"{word}.txt")
                member.size = len(word)
                archive.addfile(member, io.BytesIO(word.encode()))
    Dataset.range(7).save(str(folder / "saved"))


def cases(folder):
    rows = Dataset.range(9).shuffle()
    odd = Dataset.range(16).shuffle().filter(is_odd)
    documents = odd.map(tokens)
    seeded = Dataset.range(30).shuffle(seed=1)
    readers = {
        "txt": fl.read_text,
        "txt.gz": fl.read_text,
        "csv": fl.read_csv,
        "jsonl": fl.read_jsonl,
        "tfrecord": fl.read_tfrecord,
        "parquet": fl.read_parquet,
        "tar": fl.read_webdataset,
        "npy": fl.read_npy,
    }
    files = {suffix: read(f"{folder}/*.{suffix}") for suffix, read in readers.items()}
    return {
        **files,
        **{f"shuffled {suffix}": dataset.shuffle() for suffix, dataset in files.items()},
        "image folder": fl.read_image_folder(f"{folder}/images").shuffle(),
        "list_files": Dataset.list_files(f"{folder}/*.txt").interleave(fl.TextLineDataset, 2),
        "load": Dataset.load(f"{folder}/saved"),
        "empty": Dataset.range(0),
        "from_tensor_slices": Dataset.from_tensor_slices({"x": np.arange(10.0).reshape(5, 2)}),
        "from_tensors": Dataset.from_tensors([1, 2]),
        "from_generator": Dataset.from_generator(lambda: iter("abcde")).shuffle(2),
        "from_sequence": Dataset.from_sequence(list("abcde")),
        "from_factory": Dataset.from_factory(lambda: range(5)),
        "from_streams": Dataset.from_streams(lambda n: Dataset.counter(9 * n).filter(is_odd), 3).take(7),
        "counter": Dataset.counter(3, 2).take(5),
        "random": Dataset.random().take(5),
        "map": odd.map(fail_sometimes),
        "map in order": rows.map(number, num_parallel_calls=1),
        "map of lists": odd.map(lambda some: [n + len(some) for n in some], batch_size=3),
        "components": odd.enumerate(4).map_one_component(1, number).map_all_components(number),
        "random_map": odd.random_map(draw_noise),
        "seed_globals": odd.map(lambda _: np.random.rand()).with_options(fl.Options(seed_globals=True)),
        "flat_map": rows.take(5).flat_map(inner),
        "interleave": rows.take(5).interleave(inner, 3, 2),
        "scan": odd.scan(0, lambda total, n: (total + n, total)),
        "unique": rows.map(lambda n: n % 5).unique(),
        "rejection_resample": rows.rejection_resample(is_odd, [0.3, 0.7]),
        "ignore_errors": rows.map(fail_sometimes).ignore_errors(),
        "replaced errors": rows.map(fail_sometimes).ignore_errors(replace=True),
        "shuffle buffer": odd.shuffle(3),
        "whole shuffle": odd.shuffle(),
        "slices": odd.skip(1).shard(2, 1).take(3),
        "take_while": rows.take_while(lambda n: n != 4),
        "repeat": odd.take(3).repeat(3).shuffle(2),
        "concatenate": odd.take(3).concatenate(rows.take(3)),
        "zip": Dataset.zip(rows, odd),
        "sample_from_datasets": Dataset.sample_from_datasets([rows.take(4), odd.take(4)], [1, 2]),
        "choose_from_datasets": Dataset.choose_from_datasets([rows, odd], rows.map(is_odd)),
        "sample": rows.sample(np.arange(9) + 1, 6),
        "batch": odd.batch(3),
        "collate_fn": odd.batch(3, collate_fn=sum),
        "padded_batch": documents.padded_batch(3),
        "ragged_batch": documents.ragged_batch(3),
        "unbatch": odd.batch(3).unbatch(),
        "rebatch": odd.batch(3).rebatch([1, 2]),
        "window": odd.window(3, 2),
        "group_by_window": odd.group_by_window(lambda n: n % 3, lambda _, window: window.batch(2), 3),
        "buckets": documents.bucket_by_sequence_length(len, [3, 8], [3, 2, 2]),
        "pack": documents.pack(8, eos=99),
        "batch_by_tokens": documents.batch_by_tokens(24),
        "prefetch": odd.prefetch(2),
        "cache": odd.cache().shuffle(3),
        "cache on disk": odd.cache(f"{folder}/cache").shuffle(3),
        "snapshot": odd.snapshot(f"{folder}/snapshot").shuffle(),
        "distribute": seeded.filter(is_odd).distribute(1, 2, "mask").batch(2),
        "share": seeded.take(6).share("every step"),
    }
