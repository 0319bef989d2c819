"""The public names, their arguments and their defaults, as a user writes them."""

import copy
import inspect

import numpy as np
import pytest
import typer
from typer.testing import CliRunner

import feedline as fl
from feedline import Dataset
from feedline_protocol import __version__
from feedline_server.cli.app import app
from support.compare import plain

# Each signature begins with these arguments, in this order.
SIGNATURES = """
batch(batch_size, drop_remainder=False, num_parallel_calls=None, deterministic=None, name=None, collate_fn=None)
batch_by_tokens(max_tokens, length_fn=None, collate_fn=None)
cache(filename='', name=None)
choose_from_datasets(datasets, choice_dataset, stop_on_empty_dataset=True)
distribute(rank=None, world_size=None, remainder='drop', replicas=1)
from_factory(make)
from_generator(generator, output_types=None, output_shapes=None, args=None, output_signature=None, name=None)
from_sequence(obj)
from_streams(make, count)
group_by_window(key_func, reduce_func, window_size=None, window_size_func=None, name=None)
ignore_errors(log_warning=False, limit=None, replace=False)
interleave(map_func, cycle_length=None, block_length=None, num_parallel_calls=None, deterministic=None, name=None)
iterator(epoch=None, state=None, strict=True)
list_files(file_pattern, shuffle=None, seed=None, name=None)
load(path, element_spec=None, compression=None, reader_func=None)
map(map_func, num_parallel_calls=None, deterministic=None, name=None, component=None, batch_size=None)
map_all_components(fn)
map_one_component(index, fn)
model(algorithm=None, cpu_budget=None, ram_budget=None)
optimize(optimizations, optimization_configs=())
pack(length, overflow='split', eos=None, pad=0)
padded_batch(batch_size, padded_shapes=None, padding_values=None, drop_remainder=False, name=None)
peek(n=1)
prefetch(buffer_size=-1, slack_period=None)
prefetch_to_device(device, buffer_size=2)
random_map(fn)
rejection_resample(class_func, target_dist, initial_dist=None, seed=None, name=None)
sample(weights, num_samples=None, replacement=True, seed=None)
sample_from_datasets(datasets, weights=None, seed=None, stop_on_empty_dataset=False)
share(name, mode='broadcast', consumers=None, timeout=300)
shuffle(buffer_size=None, seed=None, reshuffle_each_iteration=True, name=None)
snapshot(path, compression='AUTO', reader_func=None, shard_func=None, name=None)
window(size, shift=None, stride=1, drop_remainder=False, name=None)
TFRecordDataset(filenames, compression_type=None, buffer_size=None, num_parallel_reads=None, name=None)
TextLineDataset(filenames, compression_type=None, buffer_size=None, num_parallel_reads=None, name=None)
FixedLengthRecordDataset(filenames, record_bytes, header_bytes=None, footer_bytes=None, buffer_size=None)
Variable(name, initial=None)
connect(address=None)
enable_debug_mode(enabled=True)
read_text(path, encoding='utf-8')
"""

FLAGS = {
    "serve": "--workers --memory --detach --metrics-port --set",
    "publish": "--set",
    "stop": "",
    "run": "--take --trace --set",
    "peek": "-n --json --save --set",
    "check": "--set",
    "explain": "--set",
    "schema": "",
    "status": "--json",
    "top": "",
}


def parameters_of(name):
    found = inspect.signature(getattr(Dataset, name, None) or getattr(fl, name)).parameters
    return {name: parameter for name, parameter in found.items() if name != "self"}


def test_arguments_keep_their_names_places_and_defaults():
    for line in SIGNATURES.strip().splitlines():
        name, _, arguments = line[:-1].partition("(")
        wanted = arguments.split(", ")
        found = [str(each.replace(annotation=each.empty)) for each in parameters_of(name).values()]
        assert found[: len(wanted)] == wanted, name


def test_every_operator_takes_a_name():
    from feedline.config import catalog

    assert [each.name for each in catalog.everything() if "name" not in each.arguments] == ["apply"]


def test_errors_share_a_base():
    assert all(
        issubclass(kind, fl.FeedlineError) for kind in (fl.PipelineError, fl.ElementError, fl.DaemonError)
    )
    assert issubclass(fl.PipelineError, ValueError)


@pytest.mark.parametrize(
    ("args", "named", "bounds"),
    [
        ((), {"stop": 3}, (3,)),
        ((), {"start": 0, "stop": 3}, (0, 3)),
        ((), {"start": 5, "stop": 0, "step": -2}, (5, 0, -2)),
        ((7,), {"step": 3}, (0, 7, 3)),
        ((7,), {"start": 4}, (4, 7)),
        ((2,), {"stop": 5}, (2, 5)),
        ((1, 7), {"step": 2}, (1, 7, 2)),
    ],
)
def test_range_takes_names(debug, args, named, bounds):
    dataset = Dataset.range(*args, **named)
    assert plain(dataset) == list(range(*bounds))
    assert dataset.fingerprint() == Dataset.range(*bounds).fingerprint()


@pytest.mark.parametrize(
    ("args", "named", "message"),
    [
        ((), {"start": 1}, "needs a stop"),
        ((1, 2), {"stop": 3}, "stop both by position and by name"),
        ((1,), {"start": 0, "stop": 3}, "start both by position and by name"),
        ((1, 2, 3, 4), {"step": 1}, "step both by position and by name"),
        ((), {"stop": 3, "step": 0}, "not 0"),
        ((), {"stop": 1.5}, "whole number"),
    ],
)
def test_range_refuses_unclear_bounds(args, named, message):
    with pytest.raises(fl.PipelineError, match=message):
        Dataset.range(*args, **named)


def test_range_takes_names_in_a_file(debug, tmp_path):
    (tmp_path / "p.yaml").write_text("pipeline:\n  - range: {start: 1, stop: 1e1, step: 4}\n")
    assert plain(fl.from_yaml(tmp_path / "p.yaml")) == [1, 5, 9]


@pytest.mark.parametrize("keyword", ["fn", "map_func"])
def test_a_function_has_either_name(debug, keyword):
    numbers, ranges = Dataset.range(1, 3), {keyword: Dataset.range}
    assert plain(numbers.map(**{keyword: np.negative})) == [-1, -2]
    assert plain(numbers.flat_map(**ranges)) == plain(numbers.interleave(**ranges)) == [0, 0, 1]


def test_one_argument_cannot_be_given_under_both_names():
    with pytest.raises(TypeError, match="fn and map_func are one argument"):
        Dataset.range(1).map(fn=abs, map_func=abs)


def test_errors_name_the_callers_line_and_a_name_given_by_position(debug):
    with pytest.raises(fl.ElementError, match=r"'parse' at test_api\.py:\d+"):
        list(Dataset.from_sequence(["two"]).map(int, None, None, "parse"))


def test_short_keywords(daemon):
    dataset = Dataset.range(2)
    dataset.set_epoch(n=5)
    with fl.Iterator.from_structure(spec=fl.TensorSpec((), np.int64)) as iterator:
        iterator.make_initializer(ds=dataset)()
        assert (iterator.epoch, iterator.next(), iterator.get_next()) == (5, 0, 1)


def test_publish_takes_keywords(start_daemon):
    start_daemon(workers=1)
    dataset = Dataset.range(2)
    dataset.class_names = np.unique([7, 3])
    fl.connect().publish(name="two", ds=dataset)
    published = fl.connect().dataset(name="two")
    assert (len(published), published.class_names) == (2, [3, 7])


def test_a_copy_of_options_is_its_own():
    options = fl.Options(seed=1, autotune={"autotune_algorithm": "hill_climb"})
    other = copy.copy(options)
    assert other == options
    other.seed, other.autotune.enabled = 2, False
    assert (options.seed, options.autotune.enabled) == (1, True)


def test_a_function_factory_must_be_called():
    with pytest.raises(fl.PipelineError, match=r"Call it: fl\.ops\.add\("):
        Dataset.range(2).map(fl.ops.add)
    with pytest.raises(fl.PipelineError, match=r"Call it: fl\.vision\.decode\("):
        Dataset.range(2).map(fl.vision.decode)


def test_an_option_can_be_set_by_its_dotted_name():
    assert fl.Options(**{"autotune.cpu_budget": 2}) == fl.Options(autotune={"cpu_budget": 2})
    with pytest.raises(fl.PipelineError, match="Did you mean 'enabled'"):
        fl.Options(**{"autotune.enable": False})


def test_a_dotted_option_in_a_file_is_told_how_to_nest(tmp_path):
    (tmp_path / "p.yaml").write_text("pipeline: [range: 1]\noptions: {autotune.enabled: false}\n")
    with pytest.raises(fl.PipelineError, match=r"p\.yaml:2: .*`autotune: \{enabled: \.\.\.\}`"):
        fl.from_yaml(tmp_path / "p.yaml")


def test_completion_sees_options_and_lazy_names():
    assert {"seed", "autotune"} <= set(dir(fl.Options()))
    assert "cpu_budget" in dir(fl.Options().autotune)
    assert {"Dataset", "from_yaml", "ops"} <= set(dir(fl))


def test_commands_and_their_flags():
    commands = typer.main.get_command(app).commands
    for name, flags in FLAGS.items():
        assert {"--address", *flags.split()} <= {flag for each in commands[name].params for flag in each.opts}


def test_version():
    result = CliRunner().invoke(app, ["--version"])
    assert (result.exit_code, result.output) == (0, f"Feedline {__version__}\n")
