"""The pipelines of the stored caches. As a script, it reads them in a copy of `project/`, the working folder.

It prints each one's elements and fingerprint as JSON. Its arguments are the mode and, to leave some caches
partly filled, "write".
"""

import json
import os
import sys
from importlib import metadata

import numpy as np

import feedline as fl
from feedline import Dataset

# Keys hold the paths of files. This one is the same wherever the copy lies.
HERE = "/proc/self/cwd"
VERSIONS = {"numpy": "2.0.0"}


def script_step(n):
    return int(n) + len(VERSIONS)


def inputs():
    import user_steps as steps

    def numbers(count=8):
        return Dataset.range(count)

    picture = (np.arange(8 * 8 * 3) % 251).astype(np.uint8).reshape(1, 8, 8, 3)
    return {
        "range": numbers(),
        "module-globals": numbers().map(steps.shifted),
        "object": numbers().map(steps.Scaler(5), num_parallel_calls=2),
        "script": numbers().map(script_step).map(lambda n: n * n),
        "filter-batch": numbers(20).filter(steps.is_odd).batch(3),
        "seeded": numbers().shuffle(seed=7).random_map(steps.jittered),
        "unseeded": numbers().shuffle().random_map(steps.jittered),
        "shuffle-take": numbers().shuffle(seed=7).take(5),
        "options": numbers().shuffle().with_options(fl.Options(seed=3, seed_globals=True)),
        "scan": numbers().scan(0, lambda total, n: (total + int(n), total)),
        "zip": Dataset.zip(numbers(), numbers(4).concatenate(numbers(4))),
        "arrays": Dataset.from_tensor_slices({"x": np.arange(200_000).reshape(4, -1)}).map(
            lambda e: e["x"][:2]
        ),
        "sequence": Dataset.from_sequence(["abc", "de", "fgh"]).map(steps.encoded),
        "padded": Dataset.from_sequence(["abc", "de", "fgh"]).map(steps.encoded).padded_batch(2),
        "packed": Dataset.from_sequence(["abc", "de", "fgh"]).map(steps.encoded).pack(4, eos=9),
        "by-tokens": Dataset.from_sequence(["abc", "de", "fgh"]).map(steps.encoded).batch_by_tokens(6),
        "paths": Dataset.from_sequence(["lines.txt"]).map(steps.read_name),
        "listed": Dataset.list_files(f"{HERE}/*.txt", shuffle=False).map(steps.read_name),
        "text": fl.read_text(f"{HERE}/lines.txt").map(steps.encoded),
        "ops": numbers().map(fl.ops.one_hot(8)).map(fl.ops.cast("int16")),
        "vision": Dataset.from_tensor_slices(picture).map(fl.vision.center_crop(2)),
        "partial": numbers(40).map(steps.with_maker),
        "partial-unseeded": numbers(40).shuffle().filter(steps.is_odd).map(steps.with_maker),
    }


def pipelines():
    made = inputs()
    return {name: dataset.cache(f"caches/{name}") for name, dataset in made.items()} | {
        "snapshot": made["module-globals"].snapshot("caches/snapshot", "GZIP"),
        "yaml": fl.from_yaml(f"{HERE}/cached.yaml"),
    }


def main(mode, action="read"):
    sys.path.insert(0, os.getcwd())
    os.utime("lines.txt", ns=(10**18, 10**18))
    installed = metadata.version
    metadata.version = lambda name: VERSIONS.get(name) or installed(name)
    fl.enable_debug_mode(mode == "debug")
    found = {}
    for name, dataset in pipelines().items():
        elements = dataset.peek(5) if action == "write" and name.startswith("partial") else list(dataset)
        found[name] = {"fingerprint": dataset.fingerprint(), "elements": elements}
    print(json.dumps(found, default=lambda value: value.tolist()))


if __name__ == "__main__":
    main(*sys.argv[1:])
