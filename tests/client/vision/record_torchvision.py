"""Records what torchvision does, for test_recipes.py. Run it where torchvision is installed, to write recorded.npz.

A transform is stored as its class's name and its attributes, which is all that `from_torchvision` looks at.
"""

import json
from pathlib import Path

import numpy as np
from PIL import Image

RECORDED = Path(__file__).with_name("recorded.npz")
DRAWS, SHARES = 3000, np.linspace(0, 1, 101)
MEAN, STD = (0.485, 0.456, 0.406), (0.229, 0.224, 0.225)


def picture():
    """Return smooth colours that differ in every corner, with an edge and some grain."""
    y, x = np.mgrid[:36, :48]
    waves = [60 + 3 * x + 20 * np.sin(y / 3), 200 - 4 * y + 15 * np.cos(x / 4), 40 + 2 * (x + y) * (x > 15)]
    return (np.stack(waves, axis=2) + (x * y % 7)[..., None]).clip(0, 255).astype(np.uint8)


def batch():
    return np.stack([np.full((3, 20, 30), level, np.float32) for level in (0, 1)]), np.array([0, 1])


def measures(image):
    """Return a few numbers, each on a scale of about 0 to 255, that every kind of draw changes."""
    image = np.asarray(image, float)
    image = np.atleast_3d(image.transpose(1, 2, 0) * 60 if len(image) == 3 else image)
    halves = image[: len(image) // 2], image[:, : image.shape[1] // 2]
    edges = np.abs(np.diff(image, axis=1)).mean()
    return [
        image.mean(),
        image.std(),
        image[..., 0].mean(),
        *map(np.mean, halves),
        255 * (image == 0).mean(),
        edges,
    ]


def mixed_measures(images, labels):
    first = np.asarray(images[0])
    return [
        255 * float(value)
        for value in (first.mean(), first[:, :10].mean(), first[..., :5].mean(), labels[0, 0])
    ]


def described(value):
    if type(value).__module__.startswith("torchvision") and callable(value):
        public = {name: described(each) for name, each in vars(value).items() if not name.startswith("_")}
        return {"class": [type(value).__module__, type(value).__name__], "attributes": public}
    if isinstance(value, list | tuple):
        return list(map(described, value))
    return value if isinstance(value, int | float | str | None) else getattr(value, "value", str(value))


def rebuilt(value):
    """Return a stand-in for a transform that `described` has stored."""
    if isinstance(value, dict):
        module, name = value["class"]
        stand_in = type(name, (), {"__module__": module, "__call__": lambda self, image: image})
        vars(made := stand_in()).update({name: rebuilt(each) for name, each in value["attributes"].items()})
        return made
    return list(map(rebuilt, value)) if isinstance(value, list) else value


def transforms(t):
    """Return those of `t`, which is v1 or v2, that draw nothing, and those that draw."""
    import torch

    bilinear, bicubic = t.InterpolationMode.BILINEAR, t.InterpolationMode.BICUBIC
    fixed = {
        "shorter side": t.Resize(24),
        "bicubic": t.Resize((20, 60), bicubic),
        "nearest": t.Resize((20, 31), t.InterpolationMode.NEAREST),
        "padded centre": t.CenterCrop((41, 21)),
        "flips": t.Compose([t.RandomHorizontalFlip(1), t.RandomVerticalFlip(1)]),
        "brightness": t.ColorJitter(brightness=(1.3, 1.3)),
        "contrast": t.ColorJitter(contrast=(0.6, 0.6)),
        "saturation": t.ColorJitter(saturation=(1.7, 1.7)),
        "hue": t.ColorJitter(hue=(-0.1, -0.1)),
        "grey": t.Grayscale(3),
        "one channel": t.Compose([t.Grayscale(), t.ToTensor(), t.Normalize((0.5,), (0.25,))]),
        "blur": t.GaussianBlur((5, 9), 1.5),
        "solarize": t.RandomSolarize(100, 1),
        "padding": t.RandomCrop((42, 52), (1, 2, 3, 4), fill=9),
        "reflection": t.RandomCrop((40, 50), (1, 2), padding_mode="reflect"),
        "tensor": t.PILToTensor(),
        "validation": t.Compose([t.Resize(30), t.CenterCrop(24), t.ToTensor(), t.Normalize(MEAN, STD)]),
    }
    finish = [t.PILToTensor(), t.ConvertImageDtype(torch.float32), t.Normalize(MEAN, STD)]
    random = {
        "resized crop": t.RandomResizedCrop(24),
        "crop": t.RandomCrop(40, 1, pad_if_needed=True),
        "horizontal flip": t.RandomHorizontalFlip(0.3),
        "vertical flip": t.RandomVerticalFlip(),
        "jitter": t.RandomApply([t.ColorJitter(0.4, 0.4, 0.4, 0.1)], 0.8),
        "sometimes grey": t.RandomGrayscale(0.2),
        "some blur": t.GaussianBlur(9),
        "sometimes solarize": t.RandomSolarize(128, 0.2),
        "trivial augment": t.TrivialAugmentWide(interpolation=bilinear),
        "rand augment": t.RandAugment(),
        "erasing": t.Compose([*finish, t.RandomErasing(0.7)]),
        "noise": t.Compose([*finish, t.RandomErasing(1, value="random")]),
    }
    return fixed, random


def main():
    import torch
    from torchvision import transforms as v1
    from torchvision.transforms import v2

    torch.manual_seed(0)
    image, arrays, descriptions = Image.fromarray(picture()), {}, {}
    for version, module in (("v1", v1), ("v2", v2)):
        for group in transforms(module):
            descriptions |= {f"{version} {name}": described(each) for name, each in group.items()}
    fixed, random = transforms(v2)
    arrays |= {f"pixels {name}": np.asarray(transform(image)) for name, transform in fixed.items()}
    for name, transform in random.items():
        arrays[f"draws {name}"] = np.quantile(
            [measures(transform(image)) for _ in range(DRAWS)], SHARES, axis=0
        )
    for kind in (v2.MixUp, v2.CutMix):
        mix, given = kind(alpha=0.7, num_classes=2), list(map(torch.from_numpy, batch()))
        found = [mixed_measures(*mix(*given)) for _ in range(DRAWS)]
        arrays[f"mixed {kind.__name__.lower()}"] = np.quantile(found, SHARES, axis=0)
    for kind in (v2.TrivialAugmentWide, v2.RandAugment):
        tables = {name: make(31, 36, 48) for name, (make, _) in kind._AUGMENTATION_SPACE.items()}
        descriptions[kind.__name__] = {
            name: None if each is None else each.tolist() for name, each in tables.items()
        }
    policy = v2.TrivialAugmentWide()
    for name, table in descriptions["TrivialAugmentWide"].items():
        for interpolation in (v2.InterpolationMode.NEAREST, v2.InterpolationMode.BILINEAR):
            made = policy._apply_image_or_video_transform(
                image, name, table[11] if table else 0, interpolation, policy._fill
            )
            arrays[f"operation {name} {interpolation.value}"] = np.asarray(made)
    arrays = {
        name: array.astype(np.float32) if array.dtype == float else array for name, array in arrays.items()
    }
    np.savez_compressed(RECORDED, descriptions=json.dumps(descriptions).encode(), **arrays)


if __name__ == "__main__":
    main()
