"""`prefetch_to_device` with JAX, and the examples for JAX and Keras. JAX has threads, so each has its own process."""

import json
import os
import subprocess
import sys
from pathlib import Path

import pytest

from support.service import run_trainer

TWO_DEVICES = {"JAX_PLATFORMS": "cpu", "JAX_NUM_CPU_DEVICES": "2"}


def test_devices_and_shardings(daemon):
    script = """
        import jax
        from jax.sharding import Mesh, NamedSharding, PartitionSpec

        first, second = jax.devices()
        halves = NamedSharding(Mesh([first, second], "rows"), PartitionSpec("rows"))
        frames = fl.Dataset.range(120).map(lambda n: (np.full(1 << 16, n, np.float32), str(n))).batch(2)
        targets = [("jax", {first}), ("jax:cpu:1", {second}), (second, {second}), (halves, {first, second})]
        for target, devices in targets:
            iterator = frames.prefetch_to_device(target).iterator(0)
            kept = [next(iterator) for _ in range(5)]
            assert iterator.state_dict()["position"] == 5
            assert sum(1 for _ in iterator) == 55  # which fills again every block that was given back
            for number, (values, words) in enumerate(kept):
                assert values.devices() == devices and list(words) == [str(2 * number), str(2 * number + 1)]
                assert (np.asarray(values) == [[2 * number], [2 * number + 1]]).all()

        uneven = fl.Dataset.range(3).batch(2).prefetch_to_device(halves).iterator(0)
        print(next(uneven).tolist())
        try:
            next(uneven)
        except ValueError as error:
            print(*error.__notes__)
        try:
            iter(frames.prefetch_to_device("jax:cpu:2"))
        except fl.PipelineError as error:
            print(error)
    """
    batch, uneven, absent = run_trainer(script, env=os.environ | TWO_DEVICES).splitlines()
    assert batch == "[0, 1]" and "prefetch_to_device" in uneven and "cannot find jax:cpu:2" in absent


@pytest.mark.parametrize("name", ["train_jax.py", "train_keras.py"])
def test_the_example_learns(daemon, tmp_path, name):
    command = [sys.executable, Path(__file__).parents[2] / "examples" / name]
    environment = os.environ | TWO_DEVICES | {"KERAS_HOME": str(tmp_path)}
    done = subprocess.run(command, env=environment, capture_output=True, text=True, timeout=100)
    assert done.returncode == 0, done.stderr
    losses = [json.loads(line)["loss"] for line in done.stdout.splitlines()]
    assert len(losses) == 3 and losses[-1] < losses[0] / 2
