"""Mix two corpora, tokenise and pack them, and change the mixture's weights half-way without repeating a document.

    python examples/language_model.py

It needs `pip install "tokenizers>=1.0"`, and downloads a tokenizer.
It prints a JSON line a step, with the batch as text.
"""

import argparse
import json
import tempfile
from itertools import islice
from pathlib import Path

import numpy as np
from tokenizers import CompiledTokenizer, Tokenizer

import feedline as fl

TEMPLATES = {
    "stories": "Story {n}: the ferry left at dawn with {n} crates of pears.",
    "code": "def add_{n}(x): return x + {n}",
}


def write_corpora(folder: Path) -> None:
    for name, template in TEMPLATES.items():
        lines = (json.dumps({"text": template.format(n=n)}) + "\n" for n in range(2000))
        (folder / f"{name}.jsonl").write_text("".join(lines))


def make_dataset(folder: Path, tokenizer: CompiledTokenizer, weights: dict[str, float]) -> fl.Dataset:
    def tokenise(rows: list[dict[str, str]]) -> list[np.ndarray]:
        encodings = tokenizer.encode_batch([row["text"] for row in rows])
        return [np.array(encoding.ids, np.int32) for encoding in encodings]

    # A state finds each source by its name.
    sources = [
        fl.read_jsonl(folder / f"{name}.jsonl", name=name).shuffle(seed=0).repeat() for name in weights
    ]
    return (
        fl.Dataset.sample_from_datasets(sources, list(weights.values()), seed=0)
        .map(tokenise, batch_size=32)
        .pack(128, eos=tokenizer.token_to_id("<|endoftext|>"))
        .distribute()
        .batch(4)
    )


def train(batches: fl.Iterator, tokenizer: CompiledTokenizer, steps: int) -> None:
    """Print what a model would be given."""
    for batch in islice(batches, steps):
        texts = [tokenizer.decode(row.tolist(), skip_special_tokens=False) for row in batch["tokens"]]
        print(json.dumps({"shape": batch["tokens"].shape, "text": "".join(texts)}))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument(
        "--tokenizer", default="distilbert/distilgpt2", help="a model on the Hugging Face Hub"
    )
    parser.add_argument("--steps", type=int, default=10, help="with each set of weights")
    arguments = parser.parse_args()
    tokenizer = Tokenizer.from_pretrained(arguments.tokenizer).compile()

    with tempfile.TemporaryDirectory() as name:
        write_corpora(folder := Path(name))
        with iter(make_dataset(folder, tokenizer, {"stories": 0.9, "code": 0.1})) as batches:
            train(batches, tokenizer, arguments.steps)
            saved = json.dumps(batches.state_dict())

        mostly_code = make_dataset(folder, tokenizer, {"stories": 0.2, "code": 0.8})
        with mostly_code.iterator(state=json.loads(saved), strict=False) as batches:
            train(batches, tokenizer, arguments.steps)


if __name__ == "__main__":
    main()
