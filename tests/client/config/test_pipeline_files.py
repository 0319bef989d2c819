"""Pipeline files: what they build, the functions that they name, and what their errors say."""

import inspect
import json
import pickle
import re
import subprocess
import sys
import textwrap
from collections.abc import Callable, Sequence
from typing import Any, Literal

import cloudpickle
import numpy as np
import pytest
from numpy.typing import DTypeLike
from PIL import Image

import feedline as fl
from feedline.config import catalog
from feedline.config.schema import json_schema
from feedline.io.files import PathNames

pytestmark = pytest.mark.usefixtures("debug")

TRANSFORMS = """
def double(x):
    return x * 2

def add(x, amount=0):
    return x + amount

def scaler(factor):
    return lambda x: x * factor

def show(x, value=None, flag=False, label: str = ""):
    return value, flag, label
"""


@pytest.fixture
def write(tmp_path):
    def write(text, name="p.yaml"):
        path = tmp_path / name
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_bytes(text if isinstance(text, bytes) else textwrap.dedent(text).lstrip("\n").encode())
        return path

    write(TRANSFORMS, "transforms.py")
    return write


def steps(*lines):
    return "pipeline:\n" + "".join(f"  - {line}\n" for line in lines)


def values(dataset):
    return [np.asarray(element).tolist() for element in dataset]


def refusal(path, **params):
    with pytest.raises(fl.PipelineError) as caught:
        fl.from_yaml(path, **params)
    return str(caught.value)


def save_photos(folder, classes):
    for name in classes:
        (folder / name).mkdir(parents=True)
        Image.new("RGB", (40, 30), "red").save(folder / name / "0.jpg")


def test_a_file_gives_what_the_same_python_gives(write):
    path = write("""
        params: {size: 4}
        options: {seed: 3, autotune: {enabled: false}}
        pipeline:
          - range: [2, 40, 3]
          - shuffle
          - map: {fn: transforms:double, num_parallel_calls: auto}
          - batch: {batch_size: "${size}", drop_remainder: true}
          - prefetch: auto
    """)
    for size, params in (4, {}), (5, {"size": 5}):
        expected = fl.Dataset.range(2, 40, 3).shuffle().map(lambda x: x * 2).batch(size, drop_remainder=True)
        assert values(fl.from_yaml(path, **params)) == values(expected.with_options(fl.Options(seed=3)))


def test_photos_are_found_beside_the_file_or_the_caller(write, tmp_path, monkeypatch):
    save_photos(tmp_path / "project/train", ["cat", "no"])
    save_photos(tmp_path / "shell/train", ["dog"])
    monkeypatch.chdir(tmp_path / "shell")
    text = """
        params: {root: train, size: 16}
        pipeline:
          - read_image_folder: ${root}
          - random_map:
              fn: feedline.vision:random_resized_crop
              with: {size: "${size}", flip: yes, scale: [0.5, 1]}
              component: 0
          - batch: 2
    """
    path = write(text, "project/p.yaml")
    assert fl.from_yaml(path).peek()[0][0].shape == (2, 16, 16, 3)
    assert list(fl.from_yaml(path).class_names) == ["cat", "no"]
    assert list(fl.from_yaml(path, root="train").class_names) == ["dog"]


def test_parameters_nest_join_and_take_python_objects(write):
    path = write("""
        params: {a: 1, b: "${a}0", bounds: [0, "${b}"], fn: transforms:double}
        pipeline:
          - range: ${bounds}
          - map: ${fn}
    """)
    assert len(fl.from_yaml(path)) == 10
    assert len(fl.from_yaml(path, a=2)) == 20
    assert values(fl.from_yaml(path, bounds=(1, 3), fn=lambda x: -x)) == [-1, -2]
    assert "Did you mean 'bounds'?" in refusal(path, bound=1)


def test_anchors_and_merges(write):
    first = "map: &add {fn: transforms:add, kwargs: {amount: 1}}"
    path = write(steps("range: 2", first, "map: *add", "map: {<<: *add, kwargs: {amount: 10}}"))
    assert values(fl.from_yaml(path)) == [12, 13]


@pytest.mark.parametrize(
    ("key", "text", "expected"),
    [
        ("value", "1e-3", 0.001),
        ("value", "1_000", 1000),
        ("value", "-.inf", -np.inf),
        ("value", "12:30", "12:30"),
        ("value", "2024-01-02", "2024-01-02"),
        ("value", '"no"', "no"),
        ("value", "!!str 010", "010"),
        ("value", '"$${HOME}"', "${HOME}"),
        ("value", "{0: [True, ~, a]}", {0: [True, None, "a"]}),
        ("flag", "no", False),
        ("label", "no", "no"),
        ("label", "010", "010"),
        ("label", "1.10", "1.10"),
    ],
)
def test_a_scalar_is_read_as_its_argument_asks(write, key, text, expected):
    path = write(steps("range: 1", f"map: {{fn: transforms:show, kwargs: {{{key}: {text}}}}}"))
    found = dict(zip(["value", "flag", "label"], fl.from_yaml(path).peek()[0], strict=True))[key]
    assert (found, type(found)) == (expected, type(expected))


def test_a_key_that_looks_like_a_number_can_name_a_column(write):
    write("city,2020\nOslo,1\n", "years.csv")
    path = write(steps("read_csv: {path: years.csv, column_types: {2020: float32}}"))
    assert fl.from_yaml(path).peek()[0]["2020"].dtype == np.float32


def test_numeric_options_are_read_like_numeric_arguments(write):
    path = write('options: {seed: "3", autotune: {ram_budget: 1e9}}\n' + steps("range: 1"))
    assert fl.from_yaml(path).options() == fl.Options(seed=3, autotune={"ram_budget": 10**9})


def test_an_annotation_that_is_not_a_type_is_ignored(write):
    write("def add(x, amounts: [int]):\n    return x + sum(amounts)", "loose.py")
    assert values(
        fl.from_yaml(write(steps("range: 1", "map: {fn: loose:add, kwargs: {amounts: [1, 2]}}")))
    ) == [3]


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
@pytest.mark.parametrize("newline", ["\n", "\r\n"])
def test_files_as_editors_save_them(write, encoding, newline):
    text = "---\n# café\n" + steps("range: 1e1", "take: 03 ") + "---"
    assert values(fl.from_yaml(write(text.replace("\n", newline).encode(encoding)))) == [0, 1, 2]


MISTAKES = [
    (steps("range: 3", "shufle"), 3, "Did you mean 'shuffle'?"),
    (steps("rnage: 3"), 2, "Did you mean 'range'?"),
    (steps("batch: 3"), 2, "batch needs a source"),
    (steps("range: 3", "range: 3"), 3, "must be the first step"),
    (steps("range: 3", "peek"), 3, "'peek' is not an operator"),
    (steps("range: 3", "batch"), 3, "batch needs batch_size"),
    (steps("range: 3", "batch:2"), 3, "`batch: 2`"),
    (steps("range: 3", "batch: 0"), 3, "batch"),
    (steps("range: 3", "batch: 2.5"), 3, "must be a whole number, not '2.5'"),
    (steps("range: 3", "batch:\n      size: 2"), 4, "Did you mean 'batch_size'?"),
    (steps("range: 3", "batch:\n    batch_size: 2"), 4, "Indent it further"),
    (steps("range: 3", "batch: {batch_size: ${n}}"), 3, "put quotes round a parameter"),
    (steps("range: 3", "rebatch:\n    - 1\n    - x"), 5, "an item of rebatch's batch_size must be a whole"),
    (steps("zip:\n    - pipeline:\n      - rnage: 3"), 4, "Did you mean 'range'?"),
    (steps("range: 3", "map: {fn: math:sqrt, map_func: math:sqrt}"), 3, "are one argument"),
    ("options: {autotune.enabled: false}\n" + steps("range: 1"), 1, "is nested"),
    (steps("from_tensor_slices: {x: [1]}"), 2, "put it under"),
    (steps("from_tensor_slices: [no, se]"), 2, 'Write false, or "no"'),
    (steps("from_tensor_slices: [010]"), 2, 'Write 10, or "010"'),
    (steps("from_sequence: transforms:rows"), 2, "must be a list, not 'transforms:rows'"),
    (steps("read_image_folder: absent"), 2, "absent"),
    (steps("range: 3", "map: transform:double"), 3, "Did you mean 'transforms'?"),
    (steps("range: 3", "map: transforms:duble"), 3, "transforms has no 'duble'. Did you mean 'double'?"),
    (steps("range: 3", "map: transforms.double"), 3, "Did you mean 'transforms:double'?"),
    (steps("range: 3", "map: transforms.py:double"), 3, "Did you mean 'transforms:double'?"),
    (steps("range: 3", "map: feedline.visoin:decode"), 3, "Did you mean 'feedline.vision'?"),
    (steps("range: 3", "map: feedline.vision:decode"), 3, "with: {}"),
    (steps("range: 3", "map: math:pi"), 3, "must be a function"),
    (steps("range: 3", "map: {fn: transforms:add, kwargs: {amont: 1}}"), 3, "Did you mean 'amount'?"),
    (steps("range: 3", "map: {fn: transforms:add, with: {amount: 1}}"), 3, "use `kwargs:`"),
    (steps("range: 3", "map: {fn: transforms:add, with: {x: 1}}"), 3, "returned int"),
    (steps("range: 3", "map: {with: {x: 1}}"), 3, "add `fn: module:function`"),
    ("params: {size: 1}\n" + steps("range: ${szie}"), 3, "Did you mean 'size'?"),
    ("params: {n: x}\n" + steps("range: 1", "take: ${n}"), 4, "came from ${n}"),
    ("params:\n  a: ${b}\n  b: ${a}\n" + steps("range: ${a}"), 3, "a -> b -> a"),
    ("options:\n  sede: 1\n" + steps("range: 1"), 2, "Did you mean 'seed'?"),
    ("options:\n  deterministic: true\n  seed: x\n" + steps("range: 1"), 3, "seed"),
    ("options: {autotune: {enable: true}}\n" + steps("range: 1"), 1, "Did you mean 'enabled'?"),
    ("name: a\npipline: []", 2, "Did you mean 'pipeline'?"),
    ("name: a\nname: b\n", 2, "duplicate key 'name'"),
    ("name: a\n", 1, "`pipeline:` is missing"),
    ("pipeline: []", 1, "no steps"),
    ("pipeline:\n  range: 3", 2, "starting with '- '"),
    ("- range: 3", 1, "holds a list"),
    ("pipeline:\n\t- range: 3", 2, "indent with spaces"),
    (steps("range: 1") + "---\n" + steps("range: 2"), 4, "second YAML document"),
    ("name: a\n# café\n".encode("cp1252"), 2, "Save the file as UTF-8"),
    ("name:\N{NO-BREAK SPACE}a\npipeline: []", 2, "no-break space"),
    ("```yaml\npipeline: []\n```", 1, "Markdown fence"),
    ("pipeline: &self [*self]", 1, "finished anchor"),
]


@pytest.mark.parametrize(("text", "line", "advice"), MISTAKES, ids=[advice for *_, advice in MISTAKES])
def test_a_mistake_is_named_with_its_line(write, text, line, advice):
    path = write(text)
    message = refusal(path)
    assert message.startswith(f"{path}:{line}: ")
    assert advice in message


def test_absent_and_empty_files(write, tmp_path):
    assert "No such file" in refusal(tmp_path / "absent.yaml")
    assert "the file is empty" in refusal(write("# nothing yet\n"))


def test_a_python_tag_runs_nothing(write, tmp_path):
    path = write(f"pipeline: !!python/object/apply:os.mkdir [{tmp_path}/made]")
    assert "tag !!python/object/apply:os.mkdir is not allowed" in refusal(path)
    assert not (tmp_path / "made").exists()


def doubling(link):
    lines = "".join(f"  a{i + 1}: &a{i + 1} {link.replace('#', f'a{i}')}\n" for i in range(30))
    return f"params:\n  a0: &a0 x\n{lines}" + steps("from_tensors: ${a30}")


@pytest.mark.timeout(10)
@pytest.mark.parametrize(
    ("text", "limit"),
    [
        (doubling("[*#, *#]"), "100,000 values"),
        (doubling('"${#}${#}"'), "100,000 values"),
        (doubling("[[[*#]]]"), "64 deep"),
        ("pipeline: " + "[" * 500_000, "nest"),
        ("pipeline: [" + "1," * 200_000 + "]", "100,000 values"),
        ("#" * 2_000_000, "1 MiB"),
    ],
    ids=["aliases", "parameters", "deep aliases", "deep", "wide", "long"],
)
def test_huge_files_are_refused(write, text, limit):
    assert limit in refusal(write(text))


def test_an_error_in_a_module_names_both_lines(write):
    module = write("x = 1\nimport not_installed_anywhere\n", "broken.py")
    path = write(steps("range: 3", "map: broken:f"))
    assert refusal(path).startswith(f"{path}:3: importing broken failed at {module}:2: ModuleNotFoundError")


def project(write, folder, offset):
    write(f"OFFSET = {offset}", f"{folder}/lib/settings.py")
    write(
        "def shift(x):\n    import lib.settings\n    return x + lib.settings.OFFSET",
        f"{folder}/transforms.py",
    )
    return write(steps("range: 2", "map: transforms:shift"), f"{folder}/p.yaml")


def test_two_projects_each_have_a_transforms_module(write):
    before = list(sys.path)
    one, two = fl.from_yaml(project(write, "v1.0", 10)), fl.from_yaml(project(write, "v1", 20))
    assert (values(one), values(two)) == ([10, 11], [20, 21])
    assert sys.path == before
    assert "transforms" not in sys.modules


def test_a_data_folder_does_not_hide_an_installed_module(write):
    write("{}", "json/labels.json")
    write("import json\ndef text(x):\n    return json.dumps(int(x))", "uses.py")
    assert list(fl.from_yaml(write(steps("range: 1", "map: uses:text")))) == ["0"]


def test_workers_run_each_project_and_its_latest_edit(write, daemon):
    fl.enable_debug_mode(False)
    for folder, offset in ("a", 10), ("b", 20), ("a", 30):
        assert values(fl.from_yaml(project(write, folder, offset))) == [offset, offset + 1]


@pytest.fixture
def probe(monkeypatch, write):
    """An operator of the kind that is yet to be written. Returns the arguments that a step gives it."""
    seen = {}

    def probe(
        self,
        key_func: Callable[..., Any] | None = None,
        *more: Any,
        reduce_func: Callable[..., Any] | None = None,
        other: fl.Dataset | None = None,
        others: Sequence[fl.Dataset] = (),
        files: PathNames = "",
        dtype: DTypeLike | None = None,
        mode: Literal["drop", "pad"] = "drop",
        cycle_length: int | None = None,
        output_signature: Any = None,
    ) -> fl.Dataset:
        seen.update(locals())
        return self

    def arguments(text):
        fl.from_yaml(write(steps("range: 1", f"probe: {text}")))
        return seen

    monkeypatch.setattr(fl.Dataset, "probe", probe, raising=False)
    catalog.find.cache_clear()
    yield arguments
    catalog.find.cache_clear()


def test_a_new_operator_is_understood_from_its_annotations(probe, tmp_path):
    nested = "{pipeline: [range: 2]}"
    seen = probe("{fn: transforms:double, reduce_func: {fn: transforms:scaler, with: {factor: 3}}}")
    assert (seen["key_func"](1), seen["reduce_func"](1)) == (2, 3)
    seen = probe(f"{{other: {nested}, others: [{nested}], more: [{{x: {nested}}}, 5]}}")
    assert values(seen["other"]) == values(seen["others"][0]) == values(seen["more"][0]["x"]) == [0, 1]
    seen = probe("{files: [010, 's3://bucket/a', /b], dtype: uint8, mode: pad, cycle_length: auto}")
    assert seen["files"] == [f"{tmp_path}/010", "s3://bucket/a", "/b"]
    assert (seen["dtype"], seen["mode"], seen["cycle_length"]) == (np.uint8, "pad", fl.AUTOTUNE)
    seen = probe("{output_signature: {x: {shape: [null, 3], dtype: float32}}}")
    assert seen["output_signature"] == {"x": fl.TensorSpec((None, 3), np.float32)}
    for text, advice in ("{dtype: flaot32}", "float32"), ("{mode: padd}", "pad"):
        with pytest.raises(fl.PipelineError, match=f"Did you mean '{advice}'"):
            probe(text)
    assert "probe" in json_schema()["definitions"]["Operator"]["properties"]


def test_installed_functions_are_not_wrapped(probe):
    assert probe("numpy:sqrt")["key_func"] is np.sqrt


def test_functions_and_their_results_unpickle_where_the_folder_is_not_on_the_path(probe, write):
    write("import typing\nclass Box(typing.NamedTuple):\n    x: int\n", "boxes.py")
    function = probe("boxes:Box")["key_func"]
    assert function.__name__ == "Box"
    code = "import pickle, sys; box, make = pickle.load(sys.stdin.buffer); print(box, make(2))"
    for dumps in pickle.dumps, cloudpickle.dumps:
        done = subprocess.run(
            [sys.executable, "-c", code], input=dumps((function(1), function)), capture_output=True
        )
        assert done.stdout == b"Box(x=1) Box(x=2)\n", done.stderr


def test_the_schema_has_every_operator_with_its_arguments():
    definitions = json.loads(json.dumps(json_schema()))["definitions"]
    sources, operators = (definitions[key]["properties"] for key in ("Source", "Operator"))
    assert {"range", "from_tensor_slices", "read_image_folder"} <= sources.keys()
    assert {"map", "random_map", "shuffle", "batch", "prefetch", "with_options"} <= operators.keys()
    assert not {"from_yaml", "peek", "explain"} & {*sources, *operators}
    batch = definitions["batch"]
    assert list(batch["properties"])[-1] == list(inspect.signature(fl.Dataset.batch).parameters)[-1]
    assert batch["required"] == ["batch_size"]
    assert operators["batch"]["description"] == inspect.getdoc(fl.Dataset.batch).splitlines()[0]
    assert "seed" in definitions["Options"]["properties"]
    assert set(re.findall(r'"#/definitions/(\w+)"', json.dumps(definitions))) == definitions.keys()


def test_a_worker_imports_a_folders_function_without_pydantic_or_yaml():
    code = "import sys, feedline.config.folders; assert not {'pydantic', 'yaml'} & sys.modules.keys()"
    subprocess.run([sys.executable, "-c", code], check=True)
