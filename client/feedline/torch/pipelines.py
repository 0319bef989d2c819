"""A DataLoader's epoch as Feedline pipelines."""

from collections.abc import Iterator
from typing import Any

from torch.utils.data import IterableDataset

import feedline
from feedline.dataset import Dataset
from feedline.debug import runs_in_place
from feedline.options import Options
from feedline.torch.fetching import Fetcher
from feedline.torch.loader_states import Progress
from feedline.torch.sampling import stretches
from feedline.torch.streaming import Streamer
from feedline_protocol.hashing import mix
from feedline_protocol.operators.batching import FetchBatch
from feedline_protocol.plan import Payload


def open_parts(loader: Any, progress: Progress) -> Iterator[feedline.Iterator]:
    """Yield iterators that, one after another, give the rest of an epoch."""
    settings = Options(deterministic=loader.in_order, element_timeout=loader.timeout or None)
    parts = _streamed if isinstance(loader.dataset, IterableDataset) else _fetched
    for part in parts(loader, progress):
        yield part.with_options(loader.options).with_options(settings).iterator(0)


def _fetched(loader: Any, progress: Progress) -> Iterator[Dataset]:
    # One payload for all epochs, so that the dataset is sent again only if it has changed.
    payload = loader._fetching = loader._fetching or Payload(None)
    payload.value = fetcher = Fetcher(
        loader.dataset,
        loader.collate_fn,
        loader._auto_collation,
        loader.num_workers,
        loader.worker_init_fn,
        runs_in_place(),
    )
    title = f"DataLoader({type(loader.dataset).__name__})"
    salt = mix(progress.base_seed, progress.epoch if loader.persistent_workers else 0)
    for stretch in stretches(loader._index_sampler, progress.batches, progress.base_seed, salt):
        orders = Dataset.from_source(stretch, name="sampler")
        yield orders._then(FetchBatch, title, None, payload=payload, size=1)
        fetcher.unchanged = True


def _streamed(loader: Any, progress: Progress) -> Iterator[Dataset]:
    streamer = Streamer(
        loader.dataset,
        loader.collate_fn,
        loader.batch_size,
        loader.drop_last,
        loader.num_workers,
        loader.worker_init_fn,
        runs_in_place(),
    )
    count = max(1, loader.num_workers)
    first_seed = progress.base_seed + (progress.epoch * count if loader.persistent_workers else 0)
    workers = Dataset.from_sequence([(n, first_seed + n) for n in range(count)], name="workers")
    yield workers.interleave(streamer, count, name=type(loader.dataset).__name__).skip(progress.batches)
