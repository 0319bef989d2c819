"""read_image_folder and read_files: which files they find, their order and labels, and their errors."""

import os
import pickle
import shutil

import numpy as np
import pytest
from PIL import Image

import feedline as fl
from feedline.readers.whole_files import LabelledFiles
from support.web import Site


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


@pytest.mark.parametrize("name", ["2.heic", "IMG_2", "2.jpg.gz"])
def test_a_file_that_may_be_an_image_is_named(tmp_path, name):
    with pytest.raises(fl.PipelineError, match=f"{tmp_path}/b/{name} beside .jpg"):
        fl.read_image_folder(write(tmp_path, "a/1.jpg", "a/1.xml", f"b/{name}"))


@pytest.mark.parametrize("read", [fl.read_image_folder, fl.read_files])
def test_a_folder_has_the_same_classes_and_labels_at_a_url(debug, tmp_path, read):
    top = write(
        tmp_path / "top",
        "hot dog/1.jpg",
        "hot dog/é.jpg",
        "hot dog/z.jpg",
        "hot/1.jpg",
        "éclair/1.jpg",
        "z&y/1.jpg",
    )
    (top / "empty").mkdir()

    def labelled(dataset):
        return dataset.class_names, [tuple(row.values())[1:] if type(row) is dict else row for row in dataset]

    with Site(tmp_path) as site:
        for url in (f"{site.url}/top", f"zip://top::{shutil.make_archive(top, 'zip', tmp_path, 'top')}"):
            assert labelled(read(url)) == labelled(read(top))
    assert labelled(read(f"zip://t*::{top}.zip"))[0] == (
        read(top).class_names if read is fl.read_image_folder else ["top"]
    )


def test_read_files_labels_the_files_of_class_folders(mode, tmp_path):
    write(tmp_path, "dog/deep/1.wav", "cat/2.wav", "cat/README.md", "labels.csv")
    for path in (tmp_path, tmp_path / "**/*.wav"):
        dataset = fl.read_files(path)
        assert (dataset.class_names, len(dataset)) == (["cat", "dog"], 2)
        assert list(dataset) == [
            {"path": str(tmp_path / name), "bytes": name.encode(), "label": label}
            for label, name in enumerate(["cat/2.wav", "dog/deep/1.wav"])
        ]
    assert [row["label"] for row in fl.read_files(tmp_path, ["cow", "dog"])] == [1]


def test_read_files_gives_no_labels_to_files_outside_class_folders(debug, tmp_path):
    write(tmp_path, "a.wav", "more/b.wav")
    assert [list(row.values())[1:] for row in fl.read_files(tmp_path)] == [[b"a.wav"], [b"more/b.wav"]]
    assert list(fl.read_files(tmp_path / "a.wav")) == [{"path": str(tmp_path / "a.wav"), "bytes": b"a.wav"}]
    with pytest.raises(fl.PipelineError, match=r"a\.wav is in no class folder"):
        fl.read_files(tmp_path, ["more"])


@pytest.mark.parametrize(
    "names", [("a.bin", "b.bin", "meta/labels.csv"), ("a.wav", "more/b.flac", "more/c.flac")]
)
def test_data_beside_a_sub_folder_is_not_left_out(debug, tmp_path, names):
    rows = list(fl.read_files(write(tmp_path, *names)))
    assert rows == [{"path": str(tmp_path / name), "bytes": name.encode()} for name in names]


def test_names_that_only_start_like_a_document_are_data(debug, tmp_path):
    write(tmp_path, "license_plate_1.txt", "readme_1.txt", "LICENSE-MIT", "README_zh.md")
    assert [row["bytes"] for row in fl.read_files(tmp_path)] == [b"license_plate_1.txt", b"readme_1.txt"]


def test_download_marks_and_descriptions_are_not_data(debug, tmp_path):
    write(tmp_path, "a/1.jpg", "a/1.jpg:Zone.Identifier", "table/a.csv", "table/data_description.txt")
    assert contents(fl.read_image_folder(tmp_path)) == [("a/1.jpg", 0)]
    assert list(fl.read_csv(tmp_path / "table")) == []


def test_a_content_encoding_is_undone_with_a_cache_too(debug, tmp_path):
    with Site(write(tmp_path / "site", "a.wav")) as site:
        site.always_gzip = True
        rows = fl.read_files(f"{site.url}/a.wav", cache_dir=tmp_path / "cache")
        assert [row["bytes"] for row in rows] == [b"a.wav"]


def test_several_images_beside_the_class_folders_are_named(debug, tmp_path):
    write(tmp_path, "cat/1.jpg", "2.jpg", "3.png")
    with pytest.raises(fl.PipelineError, match=r"2 images that are in no class folder, such as 2\.jpg"):
        fl.read_image_folder(tmp_path)
    assert contents(fl.read_image_folder(tmp_path, ["cat"])) == [("cat/1.jpg", 0)]
