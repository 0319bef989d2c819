"""The augmentations, against the pixels and draws that record_torchvision.py has recorded."""

import io
import json

import numpy as np
import pytest
import torch
from PIL import Image
from record_torchvision import RECORDED, SHARES, batch, measures, mixed_measures, picture, rebuilt

import feedline as fl
from feedline import vision
from feedline.vision import policies
from feedline.vision.sample import Sample
from support.compare import exact, in_debug_mode, on_daemon

ARRAYS = dict(np.load(RECORDED))
DESCRIPTIONS = json.loads(ARRAYS["descriptions"].item())
IMAGE = picture()
NORMALIZE = vision.normalize((0.485, 0.456, 0.406), (0.229, 0.224, 0.225), "CHW")
#: The mean difference from torchvision that is allowed, in levels. Others must be within a twentieth of one.
LOOSE = {
    "shorter side": 1,
    "bicubic": 0.2,  # Pillow's own versions differ by a level in some pixels.
    "validation": 1 / 58,
    "hue": 1.5,
    "blur": 0.5,
    "saturation": 0.2,
    "Color": 0.2,
    "Sharpness": 0.2,
}


def recorded(kind):
    return [name.removeprefix(f"{kind} ") for name in ARRAYS if name.startswith(kind)]


def translated(name, version="v2"):
    function = vision.from_torchvision(rebuilt(DESCRIPTIONS[f"{version} {name}"]))
    assert function.note() == "runs no torchvision code"
    return function


def encoded(image, format="PNG"):
    Image.fromarray(image).save(out := io.BytesIO(), format)
    return out.getvalue()


def rng(seed=0):
    return np.random.default_rng(seed)


def assert_same_distribution(samples, quantiles):
    """Each of our quantiles lies between torchvision's that are 5 in 100 to either side."""
    ours = np.quantile(samples, SHARES, axis=0)[5:-5]
    assert (quantiles[:-10] - 1.5 <= ours).all() and (ours <= quantiles[10:] + 1.5).all()


@pytest.mark.parametrize("version", ["v1", "v2"])
@pytest.mark.parametrize("name", recorded("pixels"))
def test_pixels_are_torchvisions(name, version):
    ours, theirs = translated(name, version)(encoded(IMAGE), rng()), ARRAYS[f"pixels {name}"]
    assert (ours.shape, ours.dtype) == (theirs.shape, theirs.dtype)
    assert np.abs(ours.astype(float) - theirs).mean() < LOOSE.get(name, 0.05)


@pytest.mark.parametrize("name", recorded("draws"))
def test_draws_are_torchvisions(name):
    function, generator = translated(name), rng()
    assert translated(name, "v1") == function
    assert_same_distribution(
        [measures(function(IMAGE, generator)) for _ in range(1500)], ARRAYS[f"draws {name}"]
    )


@pytest.mark.parametrize("case", recorded("operation"))
def test_a_policys_operations_are_torchvisions(case):
    name, interpolation = case.split()
    table = DESCRIPTIONS["TrivialAugmentWide"][name]
    policies.operate(sample := Sample(IMAGE), name, table[11] if table else 0, interpolation, (0, 0, 0))
    differences = np.abs(sample.result().astype(float) - ARRAYS[f"operation {case}"])
    if name.startswith(("Shear", "Rotate")):  # Along the uncovered edge, OpenCV blends where Pillow does not.
        assert np.quantile(differences, 0.93) <= 1
    else:
        assert differences.mean() < LOOSE.get(name, 0.05)


@pytest.mark.parametrize(
    ("policy", "function"),
    [("TrivialAugmentWide", vision.trivial_augment), ("RandAugment", vision.rand_augment)],
)
def test_a_policys_magnitudes_are_torchvisions(policy, function, monkeypatch):
    drawn, generator = {}, rng()
    monkeypatch.setattr(
        policies, "operate", lambda _, name, size, *rest: drawn.setdefault(name, set()).add(abs(size))
    )
    steps = (
        [function()] * 31 if policy != "RandAugment" else [function(1, magnitude) for magnitude in range(31)]
    )
    for step in steps * 200:
        step.apply(Sample(IMAGE), generator)
    expected = {name: sorted(set(table or [0])) for name, table in DESCRIPTIONS[policy].items()}
    assert {name: pytest.approx(sorted(sizes), abs=1e-4) for name, sizes in drawn.items()} == expected


@pytest.mark.parametrize("name", ["mixup", "cutmix"])
def test_mixing_draws_as_torchvision_does(name):
    mix, generator = getattr(vision, name)(2, alpha=0.7), rng()
    mixed = [mix(*batch(), generator) for _ in range(1500)]
    assert_same_distribution([mixed_measures(*each) for each in mixed], ARRAYS[f"mixed {name}"])
    assert all(np.allclose(images.mean(axis=(1, 2, 3)), labels[:, 1], atol=1e-5) for images, labels in mixed)


def test_mixing_takes_dicts_of_uint8_and_names_bad_labels(debug):
    rows = {"image": np.stack([IMAGE, ~IMAGE] * 8), "label": np.arange(16) % 2, "n": np.arange(16)}
    for mixed in fl.Dataset.from_tensor_slices(rows).batch(2).random_map(vision.mixup_or_cutmix(3), seed=0):
        assert (mixed["image"].dtype, mixed["image"].shape, mixed["n"].shape) == (
            np.uint8,
            (2, 36, 48, 3),
            (2,),
        )
        assert np.allclose(mixed["label"].sum(axis=0), [1, 1, 0])
    with pytest.raises(ValueError, match="below num_classes=1"):
        vision.mixup(1)(*batch(), rng())


STEPS = [
    vision.random_resized_crop(32, flip=True),
    vision.random_crop(30, 4),
    vision.vertical_flip(),
    vision.color_jitter(0.4, 0.4, 0.4, 0.1),
    vision.solarize(),
    vision.rand_augment(3),
    vision.gaussian_blur(3, p=0.3),
    vision.random_erasing(),
    NORMALIZE,
    vision.random_erasing(value="random"),
]


def test_a_composed_recipe_equals_its_steps_one_by_one():
    for seed in range(200):
        image, generator = (given := IMAGE.copy()), rng(seed)
        for step in STEPS:
            image = step(image, generator) if step.may_draw else step(image)
        assert exact(vision.compose(*STEPS)(given, rng(seed))) == exact(image)
        assert np.array_equal(given, IMAGE)


@pytest.mark.parametrize(
    "ending", [lambda ds: ds.batch(8), lambda ds: ds.batch(8).prefetch(1), lambda ds: ds.batch(1)]
)
def test_results_that_are_written_straight_into_their_batch(daemon, ending):
    recipe = vision.views(vision.compose(vision.resize(64), *STEPS[2:]), vision.trivial_augment(), count=2)
    images = fl.Dataset.from_sequence([(encoded(IMAGE, "JPEG"), n) for n in range(20)])
    rows = images.random_map(recipe, seed=0, component=0)
    assert (
        on_daemon(ending(rows))
        == in_debug_mode(ending(rows))
        == on_daemon(ending(rows.map(lambda *row: row)))
    )
    (first, second, *_), _ = rows.peek()[0]
    assert first.shape == (3, 64, 64) and not np.array_equal(first, second)


GEOMETRIC = [
    vision.resize(shorter=72),
    vision.center_crop(30, resize=40, interpolation="bicubic"),
    vision.random_resized_crop(50, (0.5, 1), flip=True),
    vision.random_crop((40, 30), 6),
    vision.horizontal_flip(1),
    vision.compose(
        vision.vertical_flip(1), vision.random_crop(34), vision.resize(68, interpolation="nearest")
    ),
    vision.trivial_augment(),
]


@pytest.mark.parametrize("function", GEOMETRIC, ids=lambda function: type(function).__name__)
def test_masks_boxes_and_keypoints_move_with_the_image(function):
    mask = np.zeros((36, 48), np.uint8)
    mask[12:22, 16:30] = 7
    given = {
        "image": encoded((mask > 0) * np.uint8(255)),
        "boxes": [[16, 12, 30, 22]],
        "keypoints": [[23, 17, 2]],
    }
    for seed in range(60):
        arguments = [rng(seed)] * function.may_draw
        moved = function({**given, "mask": encoded(mask), "id": 5}, *arguments)
        assert (moved["id"], moved["boxes"].dtype, moved["mask"].shape) == (
            5,
            np.float32,
            moved["image"].shape[:2],
        )
        assert set(np.unique(moved["mask"])) <= {0, 7}
        rows, columns = np.nonzero(moved["mask"])
        (box,), ((x, y, visible),) = moved["boxes"], moved["keypoints"]
        if not isinstance(function, policies.TrivialAugment):
            assert np.abs(box - [columns.min(), rows.min(), columns.max() + 1, rows.max() + 1]).max() <= 1
            assert ((moved["image"][..., 0] > 127) == (moved["mask"] > 0)).mean() > 0.97
        assert (box[0] - 1 <= columns).all() and (columns <= box[2]).all() and (box[1] - 1 <= rows).all()
        assert (
            not visible
            or moved["mask"][min(int(y), len(moved["mask"]) - 1), min(int(x), moved["mask"].shape[1] - 1)]
        )
        each = function(
            {"image": given["image"], "mask": np.stack([mask, mask]).astype(bool)},
            *[rng(seed)] * function.may_draw,
        )
        assert exact(each["mask"]) == exact(np.stack([moved["mask"] > 0] * 2))


def test_boxes_are_clipped_and_keep_their_rows():
    given = {"image": IMAGE, "boxes": np.array([[0, 0, 5, 5], [10, 10, 99, 99]]), "keypoints": [[[1, 1, 2]]]}
    cut = vision.center_crop(20)(given)
    assert (cut["boxes"].tolist(), cut["keypoints"].tolist()) == (
        [[0, 0, 0, 0], [0, 2, 20, 20]],
        [[[-13, -7, 0]]],
    )
    assert vision.resize(8)({"image": IMAGE, "boxes": []})["boxes"].shape == (0, 4)
    padded = vision.random_crop((38, 50), 1, mask_fill=255)(
        {"image": IMAGE, "mask": IMAGE[..., 0] * 0}, rng()
    )
    assert padded["mask"][:2, :2].tolist() == [[255, 255], [255, 0]]
    with pytest.raises(ValueError, match="orient=False"):
        vision.resize(8)({"image": IMAGE, "mask": np.zeros((48, 36))})


def test_a_clip_gets_one_draw():
    recipe = vision.compose(*STEPS)
    for seed in range(20):
        frames = [recipe(frame, rng(seed)) for frame in (IMAGE, ~IMAGE)]
        assert exact(recipe(np.stack([IMAGE, ~IMAGE]), rng(seed))) == exact(np.stack(frames))


class Shift:
    def __call__(self, image):
        shift = int(torch.randint(100, ()))
        return image.point(lambda level: level // 2 + shift)


def with_unknown_step(name):
    transform = rebuilt(DESCRIPTIONS[f"v2 {name}"])
    transform.transforms.insert(1, Shift())
    return vision.from_torchvision(transform)


def test_an_unknown_step_runs_as_it_is_and_is_named(debug):
    function = with_unknown_step("validation")
    assert "runs as it is: Shift" in fl.Dataset.from_sequence([IMAGE]).random_map(function).explain()
    first, again, other = (function(IMAGE, rng(seed)) for seed in (0, 0, 1))
    assert exact(first) == exact(again) != exact(other) and first.shape == (3, 24, 24)
    with pytest.raises(TypeError, match="could not move a mask"):
        function({"image": IMAGE, "boxes": []}, rng())


def test_as_a_datasets_transform_it_gives_tensors_and_follows_torchs_seed():
    def drawn(seed):
        torch.manual_seed(seed)
        return translated("noise")(encoded(IMAGE))

    assert (
        drawn(0).dtype == torch.float32
        and torch.equal(drawn(0), drawn(0))
        and not torch.equal(drawn(0), drawn(1))
    )
    assert isinstance(translated("crop")(Image.fromarray(IMAGE)), Image.Image)


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda: vision.compose(NORMALIZE, vision.resize(8)), "only random_erasing can follow"),
        (lambda: vision.compose(vision.resize(8), vision.decode()), "only the first step"),
        (lambda: vision.compose(len), "one of fl.vision's functions"),
        (lambda: vision.compose(vision.views(NORMALIZE)), "cannot hold views"),
        (lambda: vision.resize(8, shorter=8), "left out beside shorter"),
        (lambda: vision.color_jitter(hue=0.6), "hue must be"),
        (lambda: vision.color_jitter(brightness=-1), "brightness must be"),
        (lambda: vision.gaussian_blur(4), "odd"),
        (lambda: vision.rand_augment(magnitude=31), "from 0 to 30"),
        (lambda: vision.horizontal_flip(50), "from 0 to 1"),
        (lambda: vision.random_crop(8, (1, 2, 3)), "one, two or four"),
        (lambda: vision.decode("BGR"), '"RGB" or'),
        (lambda: vision.from_torchvision([]), "a torchvision transform"),
    ],
)
def test_a_wrong_argument_fails_at_once(make, message):
    with pytest.raises(fl.PipelineError, match=message):
        make()


def test_images_that_are_made_together_equal_those_made_alone(daemon):
    recipe = vision.compose(
        vision.random_resized_crop(24),
        vision.grayscale(p=0.3),
        vision.horizontal_flip(),
        vision.center_crop(20),
        vision.normalize(0.5, 0.2),
    )
    files = [b"no image" if n == 70 else encoded(IMAGE) for n in range(200)]
    source = fl.Dataset.from_sequence([(file, n) for n, file in enumerate(files)])
    together, alone = (
        source.random_map(fn, component=0, seed=0).ignore_errors().batch(200).peek()[0]
        for fn in (recipe, lambda image, rng: recipe(image, rng))
    )
    assert exact(together) == exact(alone)
    assert 70 not in together[1]
