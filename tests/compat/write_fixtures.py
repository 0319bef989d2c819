"""Writes the fixtures that `stored/` lacks. Run it with the release that they should stand for on the import path.

python tests/compat/write_fixtures.py [states] [loaders] [caches] [saves] [fingerprints]
"""

import gzip
import json
import shutil
import subprocess
import sys
import tempfile
from contextlib import chdir, contextmanager
from itertools import islice
from pathlib import Path

import feedline as fl

HERE = Path(__file__).absolute().parent
STORED = HERE / "stored"


def as_json(value):
    return json.dumps(value, default=lambda array: array.tolist()) + "\n"


def missing(folder, names, suffix=""):
    (STORED / folder).mkdir(exist_ok=True)
    paths = {name: STORED / folder / f"{name}{suffix}" for name in names}
    return [(name, path) for name, path in paths.items() if not path.exists()]


@contextmanager
def in_a_project():
    with (
        tempfile.TemporaryDirectory() as folder,
        chdir(shutil.copytree(HERE / "project", f"{folder}/project")),
    ):
        yield


def states():
    from released_states import PIPELINES

    makers = PIPELINES | {"to-torch": lambda: PIPELINES["indexed"]().to_torch()}
    for name, path in missing("states", makers, ".json"):
        dataset = makers[name]()
        dataset.set_epoch(1)
        iterator = iter(dataset)
        list(islice(iterator, 3))
        state = (dataset if name == "to-torch" else iterator).state_dict()
        path.write_text(as_json({"state": state, "rest": list(iterator), "next_epoch": list(dataset)}))


def loaders():
    from released_loaders import LOADERS

    for name, path in missing("loader-states", LOADERS, ".json.gz"):
        loader = LOADERS[name]()
        list(loader)
        if hasattr(loader.sampler, "set_epoch"):
            loader.sampler.set_epoch(1)
        iterator = iter(loader)
        list(islice(iterator, 2))
        saved = {"state": loader.state_dict(), "rest": list(iterator)}
        path.write_bytes(gzip.compress(as_json(saved).encode(), mtime=0))


def caches():
    for _, path in missing("caches", ["python-{}.{}".format(*sys.version_info)]):
        with in_a_project():
            expected = subprocess.check_output(
                [sys.executable, HERE / "released_caches.py", "debug", "write"]
            )
            shutil.copytree("caches", path)
        (path / "expected.json").write_bytes(expected)


def saves():
    from released_saves import DATASETS, PIPELINE_FILES

    for name, path in missing("saves", DATASETS):
        DATASETS[name]().save(path, "GZIP" if name == "pickled" else None)
    for name, path in missing("saves", PIPELINE_FILES):
        with in_a_project():
            fl.from_yaml(PIPELINE_FILES[name]).save(path)


def fingerprints():
    for _, path in missing("fingerprints", ["python-{}.{}".format(*sys.version_info)], ".json"):
        with in_a_project():
            path.write_bytes(subprocess.check_output([sys.executable, HERE / "released_fingerprints.py"]))


if __name__ == "__main__":
    fl.enable_debug_mode()
    writers = {writer.__name__: writer for writer in (states, loaders, caches, saves, fingerprints)}
    for kind in sys.argv[1:] or writers:
        writers[kind]()
