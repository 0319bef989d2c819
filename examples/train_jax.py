"""Fit a line with JAX, each batch divided among this process's devices. Prints a JSON line an epoch."""

import json

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import Mesh, NamedSharding, PartitionSpec

import feedline as fl


def with_noise(x: np.ndarray, y: np.ndarray, rng: np.random.Generator) -> tuple[np.ndarray, np.ndarray]:
    return x + 0.01 * rng.standard_normal(x.shape, np.float32), y


@jax.jit
def train_step(weights: jax.Array, x: jax.Array, y: jax.Array) -> tuple[jax.Array, jax.Array]:
    loss, gradient = jax.value_and_grad(lambda w: jnp.mean((x @ w - y) ** 2))(weights)
    return weights - 0.05 * gradient, loss


def main() -> None:
    inputs = np.random.default_rng(0).standard_normal((1024, 4), np.float32)
    rows = NamedSharding(Mesh(jax.devices(), "rows"), PartitionSpec("rows"))
    batches = (
        fl.Dataset.from_tensor_slices((inputs, inputs @ np.float32([1, 2, 3, 4])))
        .shuffle(seed=0)
        .random_map(with_noise)
        .distribute()
        .batch(32 * jax.local_device_count(), drop_remainder=True)  # one shape, so one compilation
        .prefetch_to_device(rows)
    )
    weights = jnp.zeros(4)
    for epoch in range(3):
        for x, y in batches:
            weights, loss = train_step(weights, x, y)
        print(json.dumps({"epoch": epoch, "loss": float(loss)}))


if __name__ == "__main__":
    main()
