import pickle
from collections import namedtuple

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import feedline as fl
from feedline import ops
from feedline.variable import Variable
from feedline_protocol.elements.columns import Columns
from feedline_protocol.elements.structure import call
from support.compare import exact, plain

i8, i32, i64, u8, f32, f64 = np.int8, np.int32, np.int64, np.uint8, np.float32, np.float64
GRID = np.arange(6, dtype=i32).reshape(2, 3)
Point = namedtuple("Point", "x y")

MEANINGS = [
    (ops.add(1), u8(255), u8(0)),
    (ops.add(1), 2, i64(3)),
    (ops.add([1, 2, 3]), GRID, i32([[1, 3, 5], [4, 6, 8]])),
    (ops.add(), (GRID, i32(1)), GRID + 1),
    (ops.add(), Point(f32(1), f32(2)), f32(3)),
    (ops.add(".jpg"), b"a\0", b"a\0.jpg"),
    (ops.subtract(x=1), f32(0.25), f32(0.75)),
    (ops.multiply([0.5, 2]), f32(3), f32([1.5, 6])),
    (ops.multiply(0.5), i32(3), f64(1.5)),
    (ops.divide(255), u8([0, 255]), f32([0, 1])),
    (ops.divide(256), u8(64), f32(0.25)),
    (ops.divide([256.0]), u8(64), f32([0.25])),
    (ops.divide(2), i32(3), f64(1.5)),
    (ops.floormod(3), i8(-1), i8(2)),
    (ops.equal(0.1), f32(0.1), np.True_),
    (ops.not_equal(""), b"", np.False_),
    (ops.not_equal(None), None, np.False_),
    (ops.not_equal(None), 3, np.True_),
    (ops.less([300, -1]), u8(3), np.array([True, False])),
    (ops.less_equal(3), 3, np.True_),
    (ops.greater(), (2, 1), np.True_),
    (ops.greater_equal(4), 3, np.False_),
    (ops.add_n(), (i8(1), i8(2), i8(3)), i8(6)),
    (ops.add_n(), {"a": GRID, "b": GRID}, GRID * 2),
    (ops.prod(), i8([2, 3]), i8(6)),
    (ops.prod(-1, keepdims=True), GRID, i32([[0], [60]])),
    (ops.sqrt(), u8(4), f32(2)),
    (ops.cast("int32"), [1.9, -1.9], i32([1, -1])),
    (ops.cast(f32), 1 + 2j, f32(1)),
    (ops.concat(axis=-1), (GRID, GRID), np.hstack([GRID, GRID])),
    (ops.tile([2, 1]), GRID, np.vstack([GRID, GRID])),
    (ops.reshape(-1), GRID, GRID.ravel()),
    (ops.reshape([]), i8([4]), i8(4)),
    (ops.shape(), GRID, i32([2, 3])),
    (ops.shape("int64"), "text", i64([])),
    (ops.strided_slice([0, None], [1, None], [1, -1]), GRID, GRID[:1, ::-1]),
    (ops.strided_slice([1, 1], [0, 2], begin_mask=2, end_mask=1), GRID, GRID[1:, :2]),
    (ops.strided_slice([0, 0, -1], [0, 0, 0], None, 0, 0, 2, 1, 4), GRID, GRID[None, ..., -1]),
    (ops.identity(), (1, "a"), (1, "a")),
    (ops.select("c", "a"), {"a": 1, "b": 2, "c": 3}, {"c": 3, "a": 1}),
    (ops.select(keys=["a"]), {"a": 1, "b": 2}, {"a": 1}),
    (ops.select("a", unwrap=True), {"a": 1, "b": 2}, 1),
    (ops.select(["b", "a"], unwrap=True), {"a": 1, "b": 2}, (2, 1)),
    (ops.select(-1, 0), (1, 2, 3), (3, 1)),
    (ops.select("y"), Point(1, 2), (2,)),
    (ops.fill([2]), f32(7), f32([7, 7])),
    (ops.fill(value=1, dtype="uint8"), i64([1, 2]), u8([[1, 1]])),
    (ops.fill(2, "a"), {"ignored": 0}, np.array(["a", "a"], object)),
    (ops.fill(), (2, 0.5), f64([0.5, 0.5])),
    (ops.fill(), i32(2), i32([2, 2])),
    (ops.one_hot(3), 1, f32([0, 1, 0])),
    (ops.one_hot(2, 5, -1, axis=0), i8([1, -1, 2]), i32([[-1, -1, -1], [5, -1, -1]])),
    (ops.one_hot(2, "y", "n"), 0, np.array(["y", "n"], object)),
]


@pytest.mark.parametrize(("op", "element", "expected"), MEANINGS, ids=[repr(row[0]) for row in MEANINGS])
def test_meaning(op, element, expected):
    assert exact(call(pickle.loads(pickle.dumps(op)), element)) == exact(expected)


DTYPES = ["?", "i1", "i2", "i4", "i8", "u1", "u2", "u4", "u8", "f2", "f4", "f8", "c8", "c16"]
PAIRWISE = ["add", "subtract", "multiply", "divide", "floormod"]
PAIRWISE += ["equal", "not_equal", "less", "less_equal", "greater", "greater_equal"]
BATCHED = sorted(set(ops.__all__) - {"random_standard_normal", "unpad"})


def random_array(rng, shape, dtype):
    """Small numbers, or any bits at all: NaNs with any bits, infinities and the ends of each range."""
    if dtype == "O":
        return rng.choice(np.array(["", "a", "é", b"a", b"b\0"], object), shape or (1,)).reshape(shape)
    if dtype != "?" and rng.random() < 0.4:
        count = np.dtype(dtype).itemsize * int(np.prod(shape))
        return (
            rng.choice(u8([0, 1, 127, 128, 255, 255, *rng.integers(0, 256, 3)]), count)
            .view(dtype)
            .reshape(shape)
        )
    return np.asarray(rng.uniform(0, 5, shape) * (1 + 0.3j if dtype[0] == "c" else 1)).astype(dtype)


def random_case(name, rng, count, shape):
    """Return an op, and a batch of elements that mostly suit it."""

    def pick(*choices):
        return choices[rng.integers(len(choices))]

    def batch(shape=shape, dtypes=(*DTYPES, "O")):
        array = random_array(rng, (count, *shape), pick(*dtypes))
        return pick(array, array[::-1], np.asfortranarray(array))

    def numbers(low, high):
        return rng.integers(low, high, len(shape)).tolist()

    make, axis = getattr(ops, name), int(rng.integers(-len(shape), max(len(shape), 1)))
    if name in PAIRWISE:
        other = pick(shape, shape[1:], (), (2, *shape))
        array = random_array(rng, other, pick(*DTYPES, "O"))
        constant = pick(3, -2, 0.1, float("nan"), "a", array, array.tolist())
        on_the_left = make(x=constant) if name in PAIRWISE[:5] else make(constant)
        return pick((make(constant), batch()), (on_the_left, batch()), (make(), (batch(), batch(other))))
    several = pick((batch(), batch(), batch()), [batch(), batch()], {"a": batch(), "b": batch()})
    dims = pick(np.full((count, 2), 2), rng.integers(0, 3, count))
    cases = {
        "add_n": lambda: (make(), several),
        "concat": lambda: (make(axis), several),
        "identity": lambda: (make(), several),
        "select": lambda: (
            make("b" if isinstance(several, dict) else [1, 0], unwrap=pick(True, False)),
            several,
        ),
        "prod": lambda: (make(pick(None, axis, []), pick(True, False)), batch()),
        "sqrt": lambda: (make(), batch()),
        "cast": lambda: (make(pick(*DTYPES)), batch()),
        "tile": lambda: (make(numbers(0, 3)), batch()),
        "reshape": lambda: (make(pick([-1], shape[::-1], [1, *shape], [])), batch()),
        "shape": lambda: (make(pick("int32", "int64")), batch()),
        "strided_slice": lambda: (
            make(
                *(numbers(-2, 3), numbers(-3, 4), [step or 1 for step in numbers(-2, 3)]),
                *(pick(0, 1, 2) for _ in range(5)),
            ),
            batch(),
        ),
        "fill": lambda: pick(
            (make(shape, dtype=pick(None, *DTYPES)), batch(())),
            (make(value=pick(1, 0.5, "a")), dims),
            (make(shape, 7), several),
            (make(), (dims, batch(()))),
            (make(), dims),
        ),
        "one_hot": lambda: (
            make(pick(0, 3, 300), *pick((None, None), (2, 1), (0.9, 0.1), ("y", "n")), axis),
            batch(dtypes=DTYPES[1:9]),
        ),
    }
    return cases[name]()


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("name", BATCHED)
def test_a_batch_gives_the_bytes_of_each_element(name):
    taken = []

    # The counts and sizes lie on both sides of the widths of numpy's vector loops.
    @settings(max_examples=60)
    @given(
        st.integers(0, 2**32),
        st.sampled_from([1, 2, 3, 19]),
        st.lists(st.sampled_from([2, 1, 3, 0, 9]), max_size=2),
    )
    def check(seed, count, shape):
        op, batch = random_case(name, np.random.default_rng(seed), count, tuple(shape))
        before = exact(batch)
        try:
            result = call(op.batched, batch)
        except (ArithmeticError, LookupError, TypeError, ValueError):
            result = NotImplemented
        taken.append(result is not NotImplemented)
        if taken[-1]:
            assert exact(list(Columns(count, result))) == exact(
                [call(op, row) for row in Columns(count, batch)]
            )
        assert exact(batch) == before

    check()
    assert sum(taken) >= len(taken) // 5


def test_an_elements_nans_keep_the_fast_path():
    assert exact(ops.add(1).batched(f32([1, np.nan]))) == exact(f32([2, np.nan]))


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize(
    ("op", "batch"),
    [
        (ops.prod(), f32([[1, 2]])),
        (ops.multiply(1j), f32([1])),
        (ops.add(), (f32([np.nan]), f32([-np.nan]))),
        (ops.cast("uint32"), f32([-5])),
        (ops.fill(), i64([1, 2])),
        (ops.add(1), np.array([1, 2], object)),
        (ops.cast("int8"), [i64([1]), i64([2])]),
    ],
)
def test_a_batch_is_declined_where_bytes_could_differ(op, batch):
    assert call(op.batched, batch) is NotImplemented


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda: ops.add({"a": 1}), "ops.add's y must be a number"),
        (lambda: ops.add([[1], [1, 2]]), "rows of one length"),
        (lambda: ops.subtract(1, x=2), "x and y are both given"),
        (lambda: ops.less(None), "ops.less's y"),
        (lambda: ops.cast("flaot32"), "ops.cast's dtype .* 'flaot32'"),
        (lambda: ops.cast(str), "such as float32"),
        (lambda: ops.reshape([-1, -1]), "at most one -1"),
        (lambda: ops.tile([1.5]), "whole number"),
        (lambda: ops.fill([2], [1, 2]), "one number"),
        (lambda: ops.select([]), "at least one"),
        (lambda: ops.strided_slice([0], [1, 2]), "one length"),
        (lambda: ops.strided_slice([0], [1], [0]), "above or below 0"),
        (lambda: ops.one_hot(-1), "at least 0"),
        (lambda: ops.one_hot(2, "yes"), "both text"),
        (lambda: ops.one_hot(2, 300, dtype="uint8"), "do not fit uint8"),
        (lambda: ops.random_standard_normal([2], "int32"), "float16, float32 or float64"),
    ],
)
def test_bad_arguments_are_refused_at_once(make, message):
    with pytest.raises(fl.PipelineError, match=message):
        make()


@pytest.mark.parametrize(
    ("op", "element", "message"),
    [
        (ops.add(1), (1, 2), r"ops.add\(y=1\) .* a tuple of 2. Pass component="),
        (ops.sqrt(), {"a": 1}, r"\['a'\]. Pass component="),
        (ops.add(), 1, "takes a pair, .* Pass y="),
        (ops.add([1, 2]), GRID, r"\(2, 3\) and \(2,\) do not broadcast"),
        (ops.equal(3), "3", "text and a number"),
        (ops.floormod(), (1, 0), "divisor is 0"),
        (ops.add_n(), (GRID, 1), "one shape"),
        (ops.concat(), (1, 2), "no axis 0 in 0 dimensions"),
        (ops.concat(), (["a"], [1]), "both text and numbers"),
        (ops.reshape([4]), GRID, "has 6 values"),
        (ops.tile([2]), GRID, "one multiple for each axis"),
        (ops.select("b"), {"a": 1}, r"no 'b' in a dict with the keys \['a'\]"),
        (ops.one_hot(3), 1.0, "needs integers, not float64"),
        (ops.random_standard_normal([2]), 1, "with random_map"),
    ],
)
def test_errors_name_the_op_and_the_remedy(op, element, message):
    with pytest.raises(Exception, match=message):
        call(op, element)


def test_a_constant_is_copied():
    offsets = i64([1, 2])
    op = ops.add(offsets)
    offsets[0] = 9
    assert op(0).tolist() == [1, 2]


def test_variables_are_read_at_each_call():
    size = Variable("ops_size", 1)
    made = ops.multiply(size), ops.fill([size, 1], size), ops.one_hot(size)
    assert [op(1).tolist() for op in made] == [1, [[1]], [0]]
    size.assign(2)
    assert [op(1).tolist() for op in made] == [2, [[2], [2]], [0, 1]]


def test_tensors_stay_tensors():
    torch = pytest.importorskip("torch")
    tensor = torch.tensor([1, 2], dtype=torch.int16)
    result = ops.strided_slice([None], [None], [-1])(ops.add(1)(tensor))
    assert (result.dtype, result.tolist()) == (torch.int16, [3, 2])
    assert ops.add(1).batched(tensor) is NotImplemented
    with pytest.raises(TypeError, match="bfloat16"):
        ops.add(1)(tensor.bfloat16())


def test_in_a_pipeline(debug):
    rows = fl.Dataset.from_tensor_slices({"a": [1, 2], "b": [3, 4], "c": [5, 6]})
    ds = rows.map(ops.multiply(10), component="a").map(ops.select("a", "b")).map(ops.add())
    assert plain(ds) == [13, 24]
    assert "map(multiply)" in ds.explain()


def test_normal_draws_follow_the_seed(debug):
    ds = fl.Dataset.range(2).random_map(ops.random_standard_normal([2000]), seed=0)
    first, second = ds.iterator(epoch=0)
    assert first.dtype == f32 and abs(first.mean()) < 0.1 and abs(first.std() - 1) < 0.1
    assert exact(first) == exact(next(ds.iterator(epoch=0))) != exact(second)
    assert ops.random_standard_normal()(i64([2, 3]), np.random.default_rng(0)).shape == (2, 3)


def test_from_a_pipeline_file(debug, tmp_path):
    (tmp_path / "ops.yaml").write_text("""
pipeline:
  - range: 2
  - map: {fn: "feedline.ops:add", with: {y: 1}}
  - map: {fn: "feedline.ops:one_hot", with: {depth: 3, on_value: 4, dtype: uint8}}
  - map: {fn: "feedline.ops:strided_slice", with: {begin: [1], end: [null]}}
  - map: {fn: "feedline.ops:multiply", with: {y: [1, 4]}}
  - map: {fn: "feedline.ops:sqrt", with: {}}
  - map: {fn: "feedline.ops:reshape", with: {shape: [1, -1]}}
  - map: {fn: "feedline.ops:cast", with: {dtype: int8}}
  - map: {fn: "feedline.ops:select", with: {keys: [0, 0]}}
  - map: {fn: "feedline.ops:concat", with: {axis: 1}}
""")
    assert exact(list(fl.from_yaml(tmp_path / "ops.yaml"))) == exact([i8([[2, 0, 2, 0]]), i8([[0, 4, 0, 4]])])
