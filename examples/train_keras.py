"""Fit a line with Keras 3, on JAX unless KERAS_BACKEND names another. Prints a JSON line an epoch."""

import json
import os

import numpy as np

import feedline as fl


def main() -> None:
    os.environ.setdefault("KERAS_BACKEND", "jax")
    import keras

    inputs = np.random.default_rng(0).standard_normal((1024, 4), np.float32)
    targets = inputs @ np.float32([[1], [2], [3], [4]])
    batches = fl.Dataset.from_tensor_slices((inputs, targets)).shuffle(seed=0).batch(64)

    model = keras.Sequential([keras.Input((4,)), keras.layers.Dense(1)])
    model.compile(keras.optimizers.SGD(0.05), "mse")
    # Keras takes a generator, and reads the one generator through all epochs.
    endless = (batch for batch in batches.repeat())
    history = model.fit(endless, steps_per_epoch=len(batches), epochs=3, shuffle=False, verbose=0)
    for epoch, loss in enumerate(history.history["loss"]):
        print(json.dumps({"epoch": epoch, "loss": loss}))


if __name__ == "__main__":
    main()
