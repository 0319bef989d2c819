"""Orientation, modes and depths."""

import io
import struct

import cv2
import numpy as np
import pytest
import skimage.data
import tifffile
from PIL import Image, ImageOps

from feedline import vision
from support.compare import exact

PHOTO = skimage.data.chelsea()[:270, :403]
DEEP = np.arange(24, dtype=np.uint16).reshape(2, 4, 3) * 2800


def saved(image, format, **options):
    (image if isinstance(image, Image.Image) else Image.fromarray(image)).save(
        out := io.BytesIO(), format, **options
    )
    return out.getvalue()


def tiff(array, **options):
    tifffile.imwrite(out := io.BytesIO(), array, **options)
    return out.getvalue()


@pytest.mark.parametrize("format", ["JPEG", "PNG", "WEBP", "TIFF"])
@pytest.mark.parametrize("orientation", range(1, 9))
def test_an_image_arrives_upright_also_on_the_cropped_path(format, orientation):
    (exif := Image.Exif())[0x0112] = orientation
    data = saved(PHOTO, format, exif=exif)
    upright = np.asarray(ImageOps.exif_transpose(Image.open(io.BytesIO(data))))
    assert exact(vision.decode()(data)) == exact(upright)
    assert exact(vision.decode(orient=False)(data)) == exact(vision.decode()(saved(PHOTO, format)))
    assert vision.decode("L")(data).shape == upright.shape[:2]
    for function in (vision.random_resized_crop((40, 50), flip=True), vision.random_crop((40, 50))):
        for seed in range(4):
            ours, expected = (function(image, np.random.default_rng(seed)) for image in (data, upright))
            assert np.abs(ours.astype(int) - expected).mean() < 2.5


@pytest.mark.parametrize("orient", [True, False])
def test_a_tiff_with_an_invalid_orientation_is_upright(orient):
    floats = np.arange(24, dtype=np.float32).reshape(4, 6)
    data = saved(floats, "TIFF", compression="tiff_lzw", tiffinfo={0x0112: 1})
    valid, invalid = (struct.pack("<HHIH", 0x0112, 3, 1, orientation) for orientation in (1, 0))
    assert valid in data
    assert exact(vision.decode("unchanged", orient=orient)(data.replace(valid, invalid))) == exact(floats)


def test_damaged_exif_never_fails_an_image():
    (exif := Image.Exif())[0x0112] = 6
    data, rng = saved(PHOTO[:8, :16], "JPEG", exif=exif), np.random.default_rng(0)
    start = data.index(b"Exif") + 6
    for _ in range(300):
        damaged = bytearray(data)
        damaged[start + rng.integers(26)] = rng.integers(256)
        assert vision.decode()(damaged).shape in ((8, 16, 3), (16, 8, 3))


def test_modes():
    palette = Image.frombytes("P", (3, 1), bytes([0, 1, 2]))
    palette.putpalette([0, 0, 0, 200, 0, 0, 0, 200, 0])
    data = saved(palette, "PNG", transparency=1)
    for mode in ("P", "unchanged", None):
        assert vision.decode(mode)(data).tolist() == [[0, 1, 2]]
    assert vision.decode("RGBA")(data).tolist() == [[[0, 0, 0, 255], [200, 0, 0, 0], [0, 200, 0, 255]]]
    assert vision.decode("L")(data).tolist() == [[0, 60, 117]]
    assert set(vision.compose(vision.decode("P"), vision.resize((1, 2)))(saved(palette, "PNG"))[0]) == {0, 2}
    with pytest.raises(ValueError, match="no palette indices"):
        vision.decode("P")(saved(PHOTO, "JPEG"))


BANDS = np.arange(104, dtype=np.uint16).reshape(2, 4, 13)
OWN = {
    "16-bit colour PNG": (cv2.imencode(".png", DEEP[..., ::-1])[1].tobytes(), DEEP),
    "16-bit grey PNG": (saved(DEEP[..., 0], "PNG"), DEEP[..., 0]),
    "16-bit colour TIFF": (tiff(DEEP), DEEP),
    "the same in LZW": (cv2.imencode(".tiff", DEEP[..., ::-1])[1].tobytes(), DEEP),
    "big-endian": (tiff(DEEP[..., 0], byteorder=">"), DEEP[..., 0]),
    "13 bands": (tiff(BANDS, photometric="minisblack", planarconfig="contig", compression="zlib"), BANDS),
    "13 planes": (tiff(BANDS.transpose(2, 0, 1), photometric="minisblack", planarconfig="separate"), BANDS),
    "5 bands of 8 bits": (
        tiff(five := BANDS[..., :5].astype(np.uint8), photometric="minisblack", planarconfig="contig"),
        five,
    ),
    **{
        name: (tiff(array := (BANDS[..., 0].astype(int) - 9 * (name[0] != "u")).astype(name)), array)
        for name in ("int8", "int16", "uint32", "int64", "float32", "float64")
    },
}


@pytest.mark.parametrize(("data", "expected"), OWN.values(), ids=OWN)
def test_a_files_own_depth_and_bands(data, expected):
    assert exact(vision.decode("unchanged")(data)) == exact(expected)
    flipped = vision.compose(vision.decode("unchanged"), vision.horizontal_flip(1), vision.resize((4, 4)))(
        data
    )
    assert (flipped.dtype, flipped.shape[2:]) == (expected.dtype, expected.shape[2:])
    assert np.allclose(flipped[0], expected[0, ::-1])


@pytest.mark.parametrize("dtype", ["uint16", "int16", "int32", "uint32"])
def test_no_integer_tiff_comes_out_black(dtype):
    assert vision.decode()(tiff(np.array([[0, 100, 255]], dtype)))[0, :, 0].tolist() == [0, 100, 255]
    with pytest.raises(ValueError, match=r"from 0 to 4,095.*mode='unchanged'"):
        vision.decode()(tiff(np.array([[0, 4095]], dtype)))


@pytest.mark.parametrize(
    ("data", "cause"),
    [
        (b"\0\0\0\x18ftypheic" + bytes(20), "HEIC format"),
        (OWN["13 bands"][0], "13 bands"),
        (OWN["float64"][0], "floats"),
    ],
    ids=range(3),
)
def test_a_sound_file_is_not_called_unreadable(data, cause):
    with pytest.raises(ValueError, match=cause):
        vision.decode()(data)


def test_hugging_faces_dict_is_an_image(tmp_path):
    (tmp_path / "a.png").write_bytes(data := saved(PHOTO, "PNG"))
    for image in ({"bytes": data, "path": "gone.png"}, {"bytes": None, "path": str(tmp_path / "a.png")}):
        assert (
            exact(vision.decode()(image)) == exact(vision.decode()({"image": image})["image"]) == exact(PHOTO)
        )


@pytest.mark.parametrize(("side", "shape"), [(100, (67, 100, 3)), (403, (270, 403, 3)), (999, (270, 403, 3))])
def test_max_side_only_shrinks(side, shape):
    assert vision.decode(max_side=side)(saved(PHOTO, "JPEG")).shape == shape
