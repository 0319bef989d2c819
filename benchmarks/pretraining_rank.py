"""One rank of `pretraining.py`. It reads some steps, saves its state, prints its figures, and waits to be killed."""

import json
import pickle
import sys
import time
from itertools import islice
from pathlib import Path

import numpy as np

from workloads import long_enough, tokenize

WEIGHTS = {"web": 0.6, "code": 0.3, "books": 0.1}
SHARDS, LENGTH, BATCH, STREAMS = 24, 2048, 8, 8


def feedline(url, folder, rank, ranks, states):
    import feedline as fl

    corpora = [
        fl.read_jsonl(f"{url}/{name}/{{00..{SHARDS - 1}}}.jsonl.gz", name=name)
        .shuffle(seed=0)
        .repeat()
        .filter(lambda row: long_enough(row["text"]))
        .map(lambda row: tokenize(row["text"]))
        for name in WEIGHTS
    ]
    mixture = fl.Dataset.sample_from_datasets(corpora, list(WEIGHTS.values()), length_fn=len)
    dataset = mixture.pack(LENGTH, eos=0).distribute(rank, ranks, streams=STREAMS).batch(BATCH)
    batches = dataset.iterator(state=fl.merge_states(states) if states else None)
    return batches, batches.state_dict


def datasets(url, folder, rank, ranks, states):
    """It mixes by documents, and cannot change its number of ranks, so it resumes two of the four."""
    import datasets
    from datasets.distributed import split_dataset_by_node

    def packed(rows):
        tokens = np.concatenate([tokenize(text) for text in rows["text"]])
        return {"tokens": list(tokens[: len(tokens) // LENGTH * LENGTH].reshape(-1, LENGTH))}

    corpora = []
    for name in WEIGHTS:
        files = [f"{url}/{name}/{shard:02}.jsonl.gz" for shard in range(SHARDS)]
        corpus = datasets.load_dataset("json", data_files=files, split="train", streaming=True)
        own = split_dataset_by_node(corpus.shuffle(seed=0), rank, len(states) or ranks)
        corpora.append(own.filter(lambda row: long_enough(row["text"])))
    mixture = datasets.interleave_datasets(
        corpora, list(WEIGHTS.values()), 0, stopping_strategy="all_exhausted"
    )
    dataset = mixture.map(packed, batched=True, remove_columns=["text"])
    if states:
        dataset.load_state_dict(states[rank])
    return dataset.iter(BATCH), dataset.state_dict


def streaming(url, folder, rank, ranks, states):
    """It has no HTTP client, so it copies its own format from a folder. It mixes by documents too.

    It cannot act as two machines on one host, so all its ranks share one cache.
    """
    import streaming

    cache = Path(folder, f"cache-{ranks}")
    streams = [
        streaming.Stream(remote=f"{folder}/mds/{name}", local=f"{cache}/{name}", proportion=weight)
        for name, weight in WEIGHTS.items()
    ]
    dataset = streaming.StreamingDataset(
        streams=streams, shuffle=True, batch_size=BATCH, num_canonical_nodes=1
    )
    if states:
        dataset.load_state_dict(states[0])
    documents = 0

    def batches():
        nonlocal documents
        held, count = [], 0
        while True:
            for row in dataset:
                documents += 1
                if long_enough(row["text"]):
                    held.append(tokenize(row["text"]))
                    count += len(held[-1])
                while count >= BATCH * LENGTH:
                    tokens = np.concatenate(held)
                    held, count = [tokens[BATCH * LENGTH :]], count - BATCH * LENGTH
                    yield tokens[: BATCH * LENGTH].reshape(BATCH, LENGTH)

    return batches(), lambda: dataset.state_dict(documents * ranks, from_beginning=False)


def main() -> None:
    loader, url, folder, rank, ranks, steps = sys.argv[1:]
    states = [pickle.loads(path.read_bytes()) for path in sorted(Path(folder).glob(f"{loader}-*.state"))]
    __import__(loader)
    print("ready", flush=True)
    sys.stdin.readline()
    began = time.monotonic()
    batches, state_dict = globals()[loader](url, folder, int(rank), int(ranks), states)
    next(batches)
    first = time.monotonic()
    read = sum(1 for _ in islice(batches, int(steps) - 1)) + 1
    figures = {"first": first - began, "seconds": time.monotonic() - began, "tokens": read * BATCH * LENGTH}
    Path(folder, f"{loader}-{rank}.state").write_bytes(pickle.dumps(state_dict()))
    print(json.dumps(figures), flush=True)
    sys.stdin.readline()


if __name__ == "__main__":
    main()
