"""read_image_folder: which files it finds, their order and labels, and its errors."""

import os
import pickle

import numpy as np
import pytest
from PIL import Image

import feedline as fl
from feedline.readers.image_folder import LabelledFiles


def write(root, *names):
    """Make files that hold their own names."""
    for name in names:
        (root / name).parent.mkdir(parents=True, exist_ok=True)
        (root / name).write_bytes(os.fsencode(name))
    return root


def contents(dataset):
    return [(os.fsdecode(data), label) for data, label in dataset]


def test_images_come_sorted_with_their_labels(mode, tmp_path):
    images = ["cat/a.jpg", "cat/b/deep/c.PNG", "cat/é 1.JPEG", "dog/\udcff.webp"]
    others = ["top.jpg", "cat/notes.txt", "cat/._a.jpg", "cat/.git/x.jpg", ".cache/x.jpg", "__MACOSX/x.jpg"]
    write(tmp_path, *reversed(images), *others)
    (tmp_path / "cow").mkdir()
    dataset = fl.read_image_folder(tmp_path)
    assert contents(dataset) == list(zip(images, [0, 0, 0, 2], strict=True))
    assert len(dataset) == 4
    assert dataset.batch(2).class_names == ["cat", "cow", "dog"]
    data, label = next(iter(dataset))
    assert (type(data), type(label)) == (bytes, np.int64)


def test_class_names_choose_the_folders_and_their_labels(debug, tmp_path):
    dataset = fl.read_image_folder(write(tmp_path, "a/1.jpg", "b/1.jpg", "c/1.jpg"), ["c", "absent", "a"])
    assert contents(dataset) == [("c/1.jpg", 0), ("a/1.jpg", 2)]
    assert dataset.class_names == ["c", "absent", "a"]


def test_several_folders_share_their_classes(debug, tmp_path):
    write(tmp_path, "x1/b/1.jpg", "x2/a/1.jpg", "x2/b/1.jpg")
    expected = [("x2/a/1.jpg", 0), ("x1/b/1.jpg", 1), ("x2/b/1.jpg", 1)]
    assert contents(fl.read_image_folder([tmp_path / "x1", tmp_path / "x2"])) == expected
    assert contents(fl.read_image_folder(tmp_path / "x*")) == expected


def test_a_relative_path_is_fixed_when_the_dataset_is_made(debug, tmp_path, monkeypatch):
    monkeypatch.chdir(write(tmp_path, "set [1]/a/1.jpg"))
    dataset = fl.read_image_folder("set [1]")
    monkeypatch.chdir("/")
    assert contents(dataset) == [("set [1]/a/1.jpg", 0)]


def test_links_are_followed_but_not_in_circles(debug, tmp_path):
    write(tmp_path, "store/1.jpg", "train/a/2.jpg")
    (tmp_path / "train/b").symlink_to(tmp_path / "store")
    (tmp_path / "train/a/up").symlink_to(tmp_path / "train")
    assert contents(fl.read_image_folder(tmp_path / "train")) == [("train/a/2.jpg", 0), ("store/1.jpg", 1)]


def test_a_bad_file_is_named_and_fails_alone(mode, tmp_path):
    write(tmp_path, "a/1-bad.jpg", "a/2-gone.jpg")
    Image.new("RGB", (5, 4)).save(tmp_path / "a/3-really-a-png.JPEG", "PNG")
    dataset = fl.read_image_folder(tmp_path).map(fl.vision.decode(), component=0)
    (tmp_path / "a/2-gone.jpg").unlink()
    with iter(dataset) as images:
        for name in ("1-bad.jpg", "2-gone.jpg"):
            with pytest.raises(fl.ElementError, match=name):
                next(images)
        assert next(images)[0].shape == (4, 5, 3)


@pytest.mark.parametrize(
    ("path", "class_names", "message"),
    [
        ("nowhere", None, "no folder matches /.*nowhere"),
        ("good/a/1.jpg", None, "is a file"),
        ("good/a", None, "has no sub-folders"),
        ("texts", None, r"no images .*\.jpg"),
        (["good", "memory://train"], None, "is a URL among"),
        ([], None, "path must be"),
        (7, None, "takes paths"),
        ("good", "a", "list of strings"),
        ("good", ["a", "a"], "a more than once"),
        ("good", ["A"], "which are a"),
    ],
)
def test_mistakes_fail_at_once(tmp_path, monkeypatch, path, class_names, message):
    monkeypatch.chdir(write(tmp_path, "good/a/1.jpg", "texts/a/1.txt"))
    with pytest.raises(fl.PipelineError, match=message):
        fl.read_image_folder(path, class_names)


def test_paths_travel_outside_the_pickle():
    files = LabelledFiles([f"/data/train/a/{n}.jpg" for n in range(10_000)], [0] * 10_000)
    assert len(pickle.dumps(files, 5, buffer_callback=[].append)) < 1000
    assert files.describe(9_999) == "/data/train/a/9999.jpg"
