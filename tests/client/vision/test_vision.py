"""Image functions: their pixels against Pillow's, odd files, bad files and bad arguments."""

import io
import pickle
import platform
import subprocess
import sys
import zlib

import numpy as np
import pytest
import skimage.data
from PIL import Image

import feedline as fl
from feedline import vision
from feedline.vision import jpeg as turbojpeg
from feedline.vision.jpeg import Jpeg

CAT = Image.fromarray(skimage.data.chelsea())  # 451 x 300
BILINEAR = Image.Resampling.BILINEAR


def encode(image=CAT, format="JPEG", **options):
    file = io.BytesIO()
    image.save(file, format, **options)
    return file.getvalue()


def pillow(data):
    return Image.open(io.BytesIO(data)).convert("RGB")


def distance(ours, theirs):
    theirs = np.asarray(theirs)
    assert (ours.shape, ours.dtype) == (theirs.shape, np.uint8)
    assert ours.flags.writeable and ours.flags.c_contiguous
    return np.abs(ours.astype(int) - theirs).mean()


def segment(marker, body):
    return bytes([0xFF, marker]) + (len(body) + 2).to_bytes(2) + body


def top_crop(data):
    """Read only the first rows, as a crop near the top does."""
    return Jpeg(data).pixels(slice(0, 16), slice(0, 16))


JPEG, PNG = encode(quality=90), encode(format="PNG", compress_level=1)
GREY = CAT.convert("L")
ONE_BIT = CAT.convert("1", dither=Image.Dither.NONE)
SIXTEEN_BITS = Image.fromarray(np.asarray(GREY).astype(np.uint16) * 257)
JPEGS = {
    "4:2:0": JPEG,
    "4:2:2": encode(subsampling=1),
    "4:4:4": encode(subsampling=0),
    "progressive": encode(progressive=True),
    "restarts": encode(restart_marker_blocks=7),
    "grey": encode(GREY),
    "cmyk": encode(CAT.convert("CMYK")),
    "rgb": encode(keep_rgb=True),
    "trailer": JPEG + b"a video follows",
}
LOOKS_LIKE = {
    **{name: (data, pillow(data)) for name, data in JPEGS.items()},
    **{name: (encode(format=name), CAT) for name in ("BMP", "TIFF", "PPM")},
    "png": (PNG, CAT),
    "webp": (encode(format="WEBP", lossless=True, method=0), CAT),
    "alpha": (encode(Image.merge("RGBA", (*CAT.split(), GREY)), "PNG"), CAT),
    "grey alpha": (encode(GREY.convert("LA"), "PNG"), GREY),
    "palette": (encode(CAT.convert("P"), "PNG", transparency=bytes([0, 128])), CAT.convert("P")),
    "gif": (encode(GREY, "GIF"), GREY),
    "one bit": (encode(ONE_BIT, "PNG"), ONE_BIT),
    "16-bit png": (encode(SIXTEEN_BITS, "PNG"), GREY),
    "16-bit tiff": (encode(SIXTEEN_BITS, "TIFF"), GREY),
    "broken exif": (JPEG[:2] + segment(0xE1, b"Exif\0\0MM\0*\xff\xff\xff\xff") + JPEG[2:], pillow(JPEG)),
    "broken icc": (JPEG[:2] + segment(0xE2, b"ICC_PROFILE\0\x09\x01") + JPEG[2:], pillow(JPEG)),
    "unknown jfif": (JPEG[:11] + b"\x07" + JPEG[12:], pillow(JPEG)),
    "stray bytes": (JPEG[:20] + b"junk\xff" + JPEG[20:], pillow(JPEG)),
    "broken png chunk": (PNG[:33] + b"\0\0\0\4iCCPjunk\0\0\0\0" + PNG[33:], CAT),
    "array": (np.array(CAT), CAT),
    "grey array": (np.array(GREY), GREY),
    "rgba array": (np.array(CAT.convert("RGBA")), CAT),
    "strided array": (np.array(CAT)[:, ::-1], CAT.transpose(Image.Transpose.FLIP_LEFT_RIGHT)),
    "byte array": (np.frombuffer(JPEG, np.uint8), pillow(JPEG)),
    "pillow image": (GREY, GREY),
}


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("kind", LOOKS_LIKE)
def test_every_kind_of_image_gives_rgb(kind):
    image, expected = LOOKS_LIKE[kind]
    expected = expected.convert("RGB")
    assert distance(vision.decode()(image), expected) < 0.1
    assert distance(vision.resize((60, 90))(image), expected.resize((90, 60), BILINEAR)) < 2


@pytest.mark.parametrize("size", [(300, 451), (224, 224), (150, 225), (100, 37), (30, 30), (9, 500), (1, 1)])
def test_resize_is_close_to_pillow(size):
    expected = pillow(JPEG).resize(size[::-1], BILINEAR)
    limit = 1.5 if min(size) > 1 else 8
    assert distance(vision.resize(size)(JPEG), expected) < limit
    assert distance(vision.resize(size)(np.asarray(pillow(JPEG))), expected) < limit


@pytest.mark.parametrize("side", [200, 140, 70, 21])
def test_shrinking_does_not_alias(side):
    checks = (np.indices((400, 400)).sum(axis=0) % 2 * 255).astype(np.uint8)
    assert vision.resize(side)(checks)[1:-1, 1:-1].std() < 10


def test_center_crop():
    assert distance(vision.center_crop((100, 201))(JPEG), pillow(JPEG).crop((125, 100, 326, 200))) == 0
    expected = pillow(JPEG).resize((192, 128), BILINEAR).crop((40, 8, 152, 120))
    assert distance(vision.center_crop(112, resize=128)(JPEG), expected) < 1.5
    assert distance(vision.center_crop(112, resize=(128, 192))(JPEG), expected) < 1.5
    with pytest.raises(ValueError, match=r"\(300, 451\), too small.*resize=320"):
        vision.center_crop(320)(JPEG)


@pytest.mark.parametrize("kind", JPEGS)
@pytest.mark.parametrize("factor", [1, 2, 4, 8])
def test_a_box_has_the_pixels_of_the_whole_with_either_decoder(kind, factor, monkeypatch):
    picture, rng = Jpeg(JPEGS[kind]), np.random.default_rng(0)
    height, width = -(-picture.height // factor), -(-picture.width // factor)

    def span(side):
        start = int(rng.integers(side))
        return slice(start, min(side, start + int(rng.choice([1, 2, 17, rng.integers(1, side)]))))

    boxes = [(span(height), span(width)) for _ in range(20)]
    boxes += [(slice(0, 1), slice(0, 1)), (slice(height - 1, height), slice(width - 1, width))]
    cropped = [picture.pixels(*box, factor) for box in boxes]
    monkeypatch.setattr(turbojpeg, "_library", None)
    whole = picture.pixels(slice(0, height), slice(0, width), factor)
    for box, pixels in zip(boxes, cropped, strict=True):
        assert np.array_equal(pixels, whole[box]), box
        assert np.array_equal(picture.pixels(*box, factor), whole[box]), box


@pytest.mark.skipif(platform.machine() != "x86_64", reason="pylibjxl has no wheel")
@pytest.mark.parametrize("kind", sorted(JPEGS.keys() - {"cmyk"}))
def test_an_ordinary_jpeg_is_cropped_by_the_decoder(kind, monkeypatch):
    monkeypatch.delattr(Jpeg, "_top")
    for factor in (1, 2, 4, 8):
        assert Jpeg(JPEGS[kind]).pixels(slice(5, 30), slice(21, 50), factor).shape == (25, 29, 3)


def test_a_jpeg_does_not_reuse_tables_from_the_one_before():
    top_crop(JPEG)
    with pytest.raises(ValueError, match="Replace or remove the file"):
        top_crop(JPEG.replace(b"\xff\xdb", b"\xff\xfe"))


def test_random_crops_cover_the_asked_range():
    rows, columns = np.indices((256, 256), np.uint8)
    coordinates = np.dstack([rows, columns, rows])
    crop = vision.random_resized_crop(128, scale=(0.1, 0.3), ratio=(0.5, 2), flip=True)
    rng = np.random.default_rng(0)
    crops = np.array([crop(coordinates, rng)[::127, ::127] for _ in range(300)], int)
    first, last = crops[:, 0, 0], crops[:, 1, 1]
    heights, widths = (np.abs(last - first) + 1).T[:2]
    areas, ratios = heights * widths / 256**2, widths / heights
    assert 0.095 < areas.min() < 0.11 and 0.29 < areas.max() < 0.31
    assert 0.48 < ratios.min() < 0.55 and 1.8 < ratios.max() < 2.05
    assert first[:, 0].min() < 4 and last[:, 0].max() > 251
    assert 0.4 < (first[:, 1] > last[:, 1]).mean() < 0.6


def test_a_random_crop_depends_only_on_the_generator():
    plain, flipping = vision.random_resized_crop(64), vision.random_resized_crop(64, flip=True)
    for seed in range(10):
        crop = plain(JPEG, np.random.default_rng(seed))
        assert distance(crop, plain(JPEG, np.random.default_rng(seed))) == 0
        assert distance(crop, plain(vision.decode()(JPEG), np.random.default_rng(seed))) < 2
        flipped = flipping(JPEG, np.random.default_rng(seed))
        assert min(distance(flipped, crop), distance(flipped, crop[:, ::-1])) < 0.1


@pytest.mark.parametrize("shape", [(1, 1), (1, 900), (900, 1), (3, 70), (5, 5), (63, 63), (65, 65)])
def test_extreme_shapes(shape):
    grey = Image.new("RGB", shape, (90, 90, 90))
    for image in (encode(grey), np.asarray(grey)):
        for side in (2, 32):
            assert (vision.random_resized_crop(side)(image, np.random.default_rng(0)) == 90).all()
            assert (vision.center_crop(side, resize=side)(image) == 90).all()
            assert (vision.resize(side)(image) == 90).all()


def test_normalize():
    mean, std = (0.485, 0.456, 0.406), (0.229, 0.224, 0.225)
    expected = (np.asarray(CAT) / 255 - mean) / std
    for layout, axes in (("HWC", (0, 1, 2)), ("CHW", (2, 0, 1))):
        normalize = vision.normalize(mean, std, layout)
        out = normalize(PNG)
        assert out.dtype == np.float32 and out.flags.c_contiguous
        np.testing.assert_allclose(out, expected.transpose(axes), atol=1e-5)
        assert np.array_equal(normalize(np.stack([CAT, CAT])), [out, out])


@pytest.mark.parametrize("kind", JPEGS)
def test_a_cut_jpeg_fails_wherever_the_crop_lies(kind):
    # A thumbnail has an end marker of its own.
    data = JPEGS[kind][:2] + segment(0xE1, encode(CAT.resize((8, 8)))) + JPEGS[kind][2:]
    for length in (2, 100, 1000, len(data) // 2, len(data) - 40):
        with pytest.raises(ValueError, match="cut short"):
            top_crop(data[:length])


@pytest.mark.parametrize(
    ("image", "message"),
    [
        (JPEG[: len(JPEG) // 2] + b"\xff\xd9", "cut short or damaged"),
        (PNG[: len(PNG) // 2], "cut short or damaged"),
        (b"", "0 bytes"),
        (b"<html>Not found</html>", "<html>.*not a readable image"),
        (np.zeros((4, 4, 3), np.float32), "uint8, not float32"),
        (np.zeros((3, 8, 8), np.uint8), "channels last"),
        ("cat.jpg", "read the file first"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_bad_images_say_what_is_wrong(image, message):
    with pytest.raises((ValueError, TypeError), match=message):
        vision.decode()(image)


@pytest.mark.parametrize("progressive", [False, True])
def test_a_corrupt_jpeg_decodes_or_raises_value_error(progressive):
    rng = np.random.default_rng(0)
    small = encode(CAT.resize((80, 60)), progressive=progressive)
    crop = vision.random_resized_crop(16)
    for _ in range(500):
        data = bytearray(small)
        data[rng.integers(len(data))] = rng.choice([0, 255, rng.integers(256)])
        try:
            assert crop(data, rng).shape == vision.resize(16)(data).shape == (16, 16, 3)
        except ValueError as error:
            assert "Replace or remove the file" in str(error)


@pytest.mark.filterwarnings("ignore::PIL.Image.DecompressionBombWarning")
@pytest.mark.parametrize("side", [13_000, 60_000])
def test_a_huge_image_is_refused_on_its_header(side):
    at = JPEG.index(b"\xff\xc0") + 5
    jpeg = JPEG[:at] + side.to_bytes(2) * 2 + JPEG[at + 4 :]
    header = b"IHDR" + side.to_bytes(4) * 2 + PNG[24:29]
    png = PNG[:12] + header + zlib.crc32(header).to_bytes(4) + PNG[33:]
    for data in (jpeg, png):
        with pytest.raises(ValueError, match="limit is 150,000,000 pixels"):
            vision.resize(8)(data)


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda: vision.resize(0), "resize: size must be .* not 0"),
        (lambda: vision.resize("224"), "size must be"),
        (lambda: vision.resize(22.4), "size must be"),
        (lambda: vision.resize((3, 224, 224)), "size must be"),
        (lambda: vision.center_crop(224, resize=200), "resize must be at least"),
        (lambda: vision.random_resized_crop(8, scale=(0.5, 2)), "scale must be"),
        (lambda: vision.random_resized_crop(8, ratio=(2, 1)), "ratio must be"),
        (lambda: vision.random_resized_crop(8, flip=0.5), "flip must be"),
        (lambda: vision.normalize((124, 116, 104), 1), "mean must be .* from 0 to 1"),
        (lambda: vision.normalize(0.5, 0), "std must be above 0"),
        (lambda: vision.normalize(0.5, 0.5, "NCHW"), "layout must be"),
    ],
)
def test_bad_arguments_fail_at_once(make, message):
    with pytest.raises(fl.PipelineError, match=message):
        make()


def test_functions_are_values():
    crop = vision.center_crop([8, np.int64(6)], resize=10)
    assert pickle.loads(pickle.dumps(crop)) == crop
    assert repr(crop).startswith("CenterCrop(size=(8, 6), resize=10,")


def test_a_missing_extra_gives_the_install_command():
    script = "import sys; sys.modules['cv2'] = None; import feedline; feedline.vision"
    result = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True)
    assert 'pip install ".[vision]"' in result.stderr


def test_in_a_pipeline(mode):
    images = fl.Dataset.from_sequence([JPEG, PNG, JPEG, JPEG])
    crops = images.shuffle(seed=0).random_map(vision.random_resized_crop(32, flip=True))
    (batch,) = crops.map(vision.normalize(0.5, 0.5, "CHW")).batch(4)
    assert (batch.shape, batch.dtype) == ((4, 3, 32, 32), np.float32)
    assert len({crop.tobytes() for crop in batch}) == 4


@pytest.mark.parametrize(
    ("mistake", "advice"),
    [
        (lambda pairs: pairs.map(vision.decode()), "component="),
        (lambda pairs: pairs.random_map(vision.random_resized_crop(4)), "component="),
        (lambda pairs: pairs.map(vision.random_resized_crop(4), component=0), "with random_map"),
        (lambda pairs: pairs.random_map(vision.resize(4), component=0), "with map"),
    ],
)
def test_a_function_in_the_wrong_map_names_the_fix(debug, mistake, advice):
    pairs = fl.Dataset.from_tensors((np.zeros((8, 8, 3), np.uint8), 1))
    with pytest.raises(fl.ElementError, match=advice):
        list(mistake(pairs))
