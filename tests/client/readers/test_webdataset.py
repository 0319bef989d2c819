"""read_webdataset, against the standard library's tarfile."""

import gzip
import io
import random
import tarfile

import pytest

import feedline as fl
from feedline.readers import tar_index
from support.compare import exact, outcomes

FORMATS = [tarfile.USTAR_FORMAT, tarfile.GNU_FORMAT, tarfile.PAX_FORMAT]


def archive(members, format=tarfile.PAX_FORMAT):
    """A member is a name with its bytes, or with a tar type and perhaps a link's target."""
    out = io.BytesIO()
    with tarfile.open(fileobj=out, mode="w", format=format) as tar:
        for name, content in members:
            info = tarfile.TarInfo(name)
            if isinstance(content, tuple):
                info.type, info.linkname, content = content[0], content[-1] if content[1:] else "gone", b""
            info.size = len(content)
            tar.addfile(info, io.BytesIO(content))
    return out.getvalue()


def pairs(count):
    """Each sample takes 2,048 bytes."""
    return [
        (f"{n}.{extension}", f"{extension}{n}".encode()) for n in range(count) for extension in ("txt", "cls")
    ]


def plain_parse(data):
    samples = {}
    with tarfile.open(fileobj=io.BytesIO(data)) as tar:
        for member in tar:
            folder, slash, base = member.name.removeprefix("./").rpartition("/")
            stem, dot, extension = base.partition(".")
            if member.isfile() and stem and dot:
                key = folder + slash + stem
                samples.setdefault(key, {"__key__": key})[extension.lower()] = tar.extractfile(member).read()
    return list(samples.values())


def write(path, data):
    path.write_bytes(gzip.compress(data) if path.suffix == ".gz" else data)
    return path


def keys_and_errors(dataset):
    found = outcomes(iter(dataset))
    if "index" in dataset.shuffle().explain():
        assert outcomes(iter(dataset.shard(2, 0))) == found[::2]
        assert outcomes(iter(dataset.shard(2, 1))) == found[1::2]
    return [value if kind == "error" else value[0][1][1] for kind, value in found]


@pytest.mark.parametrize("format", FORMATS)
@pytest.mark.parametrize("name", ["a.tar", "a.tar.gz"])
def test_shards_as_people_make_them(mode, tmp_path, format, name):
    deep = "d" * 90 + "/größe" + "x" * (60 if format == tarfile.USTAR_FORMAT else 300)
    members = [
        ("./", (tarfile.DIRTYPE,)),
        ("./v1.2", (tarfile.DIRTYPE,)),
        ("./v1.2/._a.jpg", b"fork"),
        ("./v1.2/a.JPG", b"x" * 512),
        ("./README", b"no extension"),
        ("./v1.2/._a.seg.png", b"fork"),
        ("./v1.2/a.seg.png", b""),
        (f"{deep}.txt", b"y" * 513),
    ]
    data = archive(members, format)
    expected = plain_parse(data)
    assert [sample["__key__"] for sample in expected] == ["v1.2/a", deep]
    dataset = fl.read_webdataset([write(tmp_path / name, data), write(tmp_path / f"b{name}", data)])
    assert list(dataset) == expected * 2
    assert sorted(dataset.shuffle(), key=repr) == sorted(expected * 2, key=repr)


@pytest.mark.parametrize("format", FORMATS[1:])
@pytest.mark.parametrize("name", ["a.tar", "a.tar.gz"])
def test_a_link_gives_the_bytes_of_its_file(mode, tmp_path, format, name):
    long = "d" * 150 + "/blob"
    members = [
        ("s/a.txt", (tarfile.SYMTYPE, "../c.txt")),
        (long, b"same"),
        ("b.txt", (tarfile.LNKTYPE, long)),
        ("c.txt", b"later"),
        ("c.cls", (tarfile.LNKTYPE, "./b.txt")),
    ]
    dataset = fl.read_webdataset(write(tmp_path / name, archive(members, format)))
    expected = [
        {"__key__": "s/a", "txt": b"later"},
        {"__key__": "b", "txt": b"same"},
        {"__key__": "c", "txt": b"later", "cls": b"same"},
    ]
    assert (list(dataset), list(dataset.shard(2, 0))) == (expected, expected[::2])


def test_rename_serves_shards_of_mixed_formats(mode, tmp_path):
    members = [("0.jpg", b"j"), ("0.cls", b"0"), ("1.PNG", b"p"), ("1.cls", b"1"), ("2.gif", b"g")]
    path = write(tmp_path / "a.tar", archive(members))
    dataset = fl.read_webdataset(path, rename={"image": "jpg;png"})
    (batch,) = dataset.take(2).batch(2)
    assert {name: column.tolist() for name, column in batch.items()} == {
        "__key__": ["0", "1"],
        "cls": [b"0", b"1"],
        "image": [b"j", b"p"],
    }
    assert "'2' has no jpg or png for 'image'" in keys_and_errors(dataset)[2]
    assert dataset.fingerprint() != fl.read_webdataset(path).fingerprint()
    with pytest.raises(fl.PipelineError, match="rename must be like"):
        fl.read_webdataset(path, rename=["jpg"])


def test_plain_shards_have_a_length_and_follow_their_files(mode, tmp_path):
    dataset = fl.read_webdataset(write(tmp_path / "a.tar", archive(pairs(1200))))
    assert (len(dataset), list(dataset)) == (1200, plain_parse(archive(pairs(1200))))
    write(tmp_path / "a.tar", archive(pairs(1)) + archive([("joined.txt", b"")]))
    assert keys_and_errors(dataset) == ["0", "joined"]


def test_braces_folders_and_pipeline_files(debug, tmp_path):
    for n in (8, 9, 10):
        write(tmp_path / f"s-{n:02}.tar", archive([(f"{n}.txt", b"")]))
    (tmp_path / "p.yaml").write_text("pipeline:\n  - read_webdataset: 's-{08..10}.tar'\n")
    for dataset in (fl.read_webdataset(tmp_path), fl.from_yaml(tmp_path / "p.yaml")):
        assert keys_and_errors(dataset) == ["8", "9", "10"]
    assert keys_and_errors(fl.read_webdataset(tmp_path / "s-{10,08}.tar")) == ["10", "8"]
    for pattern, message in (
        ("08..11", "no file at .*s-11"),
        ("3..1", "0 files"),
        ("0..9999999999", "at most"),
    ):
        with pytest.raises(fl.PipelineError, match=message):
            fl.read_webdataset(tmp_path / f"s-{{{pattern}}}.tar")


@pytest.mark.parametrize("name", ["a.tar", "a.tar.gz"])
@pytest.mark.parametrize(
    ("last", "key", "problem"),
    [
        (("1.json", b""), 1, "lie apart"),
        (("2.TXT", b""), 2, "'txt' twice"),
        (("2.json", (tarfile.LNKTYPE,)), 2, "the link"),
    ],
)
def test_a_sample_never_comes_as_halves(mode, tmp_path, name, last, key, problem):
    found = keys_and_errors(fl.read_webdataset(write(tmp_path / name, archive([*pairs(3), last]))))
    error = found.pop(key)
    assert found == [other for other in "012" if other != str(key)]
    assert all(part in error for part in (f"{name}, byte {2048 * key}", f"sample '{key}'", problem))


@pytest.mark.parametrize("name", ["a.tar", "a.tar.gz"])
@pytest.mark.parametrize(
    ("damage", "problem"),
    [
        (lambda data: data[: 4096 + 514], "cut short in '2.txt'"),
        (lambda data: data[: 4096 + 1024], "cut short at byte 5120"),
        (lambda data: data[:5120] + b"X" + data[5121:], "byte 5120 has a bad checksum"),
    ],
)
def test_damage_costs_only_the_rest_of_its_shard(mode, tmp_path, name, damage, problem):
    write(tmp_path / name, damage(archive(pairs(5))))
    write(tmp_path / "b.tar", archive([("end.txt", b"")]))
    *good, error, last = keys_and_errors(fl.read_webdataset(tmp_path))
    assert (good, last) == (["0", "1"], "end")
    assert f"{name}, byte 4096" in error and problem in error


def test_a_cut_compressed_stream(mode, tmp_path):
    (tmp_path / "a.tgz").write_bytes(gzip.compress(archive(pairs(500)))[:-1000])
    *good, error = keys_and_errors(fl.read_webdataset(tmp_path))
    assert good == [str(n) for n in range(len(good))] and len(good) > 400
    assert "gzip stream is cut" in error


@pytest.mark.parametrize("kind", [tarfile.REGTYPE, tarfile.GNUTYPE_LONGNAME, tarfile.XHDTYPE])
def test_a_huge_size_is_refused_on_its_header(debug, tmp_path, kind):
    info = tarfile.TarInfo("huge.bin")
    info.size, info.type = 1 << 80, kind
    (error,) = keys_and_errors(fl.read_webdataset(write(tmp_path / "a.tar", info.tobuf(tarfile.GNU_FORMAT))))
    assert "over the limit" in error


def test_samples_after_one_over_the_limit_arrive(debug, tmp_path, monkeypatch):
    monkeypatch.setattr(tar_index, "LARGEST_SAMPLE", 4096)
    path = write(tmp_path / "a.tar", archive([("big.bin", bytes(5000)), *pairs(1)]))
    error, key = keys_and_errors(fl.read_webdataset(path))
    assert "over the limit of 4,096" in error and key == "0"


def test_fuzzed_shards_give_whole_samples_or_stated_errors(debug, tmp_path):
    rng = random.Random(0)
    for turn in range(300):
        members = [
            (f"{'é' * rng.choice([0, 60])}{n}.{e}", b"\1" * rng.randrange(600))
            for n in range(4)
            for e in "ab"
        ]
        intact = archive(members, rng.choice(FORMATS[1:]))
        data, at = bytearray(intact), rng.randrange(len(intact.rstrip(b"\0")))
        if turn % 3 == 0:
            del data[at:]
        elif turn % 3 == 1:  # a header's field, under a right checksum
            at -= at % 512
            data[at + rng.choice([156, *range(124, 136)])] = rng.choice(b"\0\x80\xff-17SLxg ")
            data[at + 148 : at + 156] = b"%06o\0 " % (
                sum(data[at : at + 148] + data[at + 156 : at + 512]) + 256
            )
        else:
            data[at - at % 512 + rng.randrange(20)] = rng.randrange(256)
        dataset = fl.read_webdataset(write(tmp_path / f"{turn}.tar", data))
        found = outcomes(iter(dataset))
        assert outcomes(iter(dataset.shard(2, 1))) == found[1::2]
        assert all(
            f"{turn}.tar, byte" in text and "ValueError: the" in text
            for kind, text in found
            if kind == "error"
        )
        if turn % 3 == 0 and data:
            assert found[:-1] == list(map(exact, plain_parse(intact)))[: len(found) - 1]
            assert found[-1][0] == "error"


def test_a_cut_jpeg_names_its_shard(mode, tmp_path):
    from PIL import Image

    Image.effect_noise((64, 64), 50).save(out := io.BytesIO(), "JPEG")
    path = write(
        tmp_path / "a.tar", archive([("cut.jpg", out.getvalue()[:-200]), ("good.jpg", out.getvalue())])
    )
    images = iter(fl.read_webdataset(path).map(fl.vision.decode(), component="jpg"))
    with pytest.raises(fl.ElementError, match=r"a\.tar, byte 0"):
        next(images)
    assert next(images)["jpg"].shape == (64, 64, 3)


@pytest.mark.parametrize("name", ["a.tar", "a.tar.gz"])
def test_a_readme_is_no_sample_but_a_sample_may_have_its_name(debug, tmp_path, name):
    members = [("README.md", b"about"), *pairs(2), ("license.txt", b"plate"), ("license.cls", b"7")]
    assert keys_and_errors(fl.read_webdataset(write(tmp_path / name, archive(members)))) == [
        "0",
        "1",
        "license",
    ]
