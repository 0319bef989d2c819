"""Time a whole language-model run beside Hugging Face's streaming `datasets` and Mosaic's `streaming`.

Three corpora on a web server are filtered, tokenised, mixed and packed for four ranks on two machines. All are then
killed, and two ranks resume.
"""

import argparse
import gzip
import json
import os
import subprocess
import sys
import tempfile
from contextlib import ExitStack
from importlib.util import find_spec
from pathlib import Path

import numpy as np
from rich.console import Console
from rich.table import Table

from pretraining_rank import SHARDS, WEIGHTS
from race import HERE, private_daemon
from web_server import Site, serving

WORDS_IN_A_DOCUMENT = {"web": 300, "code": 1000, "books": 4000}
WORDS_IN_A_SHARD = 400_000


def write_corpora(folder: Path, with_mds: bool) -> None:
    rng, words = np.random.default_rng(0), [f"w{n}" for n in range(20_000)]
    for name, mean in WORDS_IN_A_DOCUMENT.items():
        (folder / name).mkdir()
        rows = []
        for shard in range(SHARDS):
            lengths = rng.integers(1, 2 * mean, WORDS_IN_A_SHARD // mean)
            own = [
                {"text": " ".join(map(words.__getitem__, rng.integers(20_000, size=n).tolist()))}
                for n in lengths
            ]
            text = "".join(json.dumps(row) + "\n" for row in own)
            (folder / name / f"{shard:02}.jsonl.gz").write_bytes(gzip.compress(text.encode(), 1))
            rows += own * with_mds
        if with_mds:
            from streaming import MDSWriter

            settings = {"columns": {"text": "str"}, "compression": "gz:1", "size_limit": len(text)}
            with MDSWriter(out=str(folder / "mds" / name), keep_local=True, **settings) as writer:
                for row in rows:
                    writer.write(row)


def run(loader: str, site: Site, folder: Path, ranks: int, steps: int) -> dict[str, float]:
    """Run the ranks on two machines, which here are two daemons, and then kill them."""
    site.sent.clear()
    with ExitStack() as stack:
        processes = []
        for rank in range(ranks):
            if loader == "feedline" and rank % (ranks // 2) == 0:
                stack.enter_context(private_daemon())
            place = {"RANK": rank, "WORLD_SIZE": ranks, "LOCAL_RANK": rank, "LOCAL_WORLD_SIZE": ranks}
            place |= {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": 29_500 + ranks, "GLOO_SOCKET_IFNAME": "lo"}
            settings = {
                "HF_HOME": folder / "hf",
                "HF_UPDATE_DOWNLOAD_COUNTS": 0,
                "HF_HUB_DISABLE_TELEMETRY": 1,
            }
            variables = {
                name: str(value)
                for name, value in (settings | (place if loader == "streaming" else {})).items()
            }
            arguments = [loader, f"http://127.0.0.1:{site.server_port}", folder, rank, ranks, steps]
            command = [sys.executable, HERE / "pretraining_rank.py", *map(str, arguments)]
            pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
            processes.append(
                stack.enter_context(subprocess.Popen(command, text=True, env=os.environ | variables, **pipes))
            )
            stack.callback(processes[-1].kill)
        for process in processes:
            process.stdout.readline()
        for process in processes:
            print(file=process.stdin, flush=True)
        results = [
            json.loads(next(line for line in process.stdout if line.startswith("{"))) for process in processes
        ]
    sizes = {
        path.relative_to(folder / "mds").with_suffix(""): path.stat().st_size
        for path in folder.glob("mds/*/*.gz")
    }
    copied = sum(sizes[Path(*path.parts[-2:])] for path in folder.glob(f"cache-{ranks}/*/*.mds"))
    return {
        "rate": sum(result["tokens"] for result in results) / max(result["seconds"] for result in results),
        "first": max(result["first"] for result in results),
        "bytes": copied if loader == "streaming" else sum(site.sent),
    }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--loaders", nargs="+", default=["feedline", "datasets", "streaming"])
    parser.add_argument("--steps", type=int, default=200, help="of each rank, before the kill (default: 200)")
    args = parser.parse_args()
    loaders = list(filter(find_spec, args.loaders))
    table = Table("loader", "tokens/s", "first batch, s", "MB fetched", "resume, s", "MB to resume")
    with tempfile.TemporaryDirectory(prefix="feedline-bench-") as name, serving(folder := Path(name)) as site:
        write_corpora(folder, "streaming" in loaders)
        size = sum(path.stat().st_size for corpus in WEIGHTS for path in (folder / corpus).iterdir())
        for loader in loaders:
            before, after = run(loader, site, folder, 4, args.steps), run(loader, site, folder, 2, 1)
            figures = [
                f"{each[key] / unit:.1f}"
                for each in (before, after)
                for key, unit in (("first", 1), ("bytes", 1e6))
            ]
            table.add_row(loader, f"{before['rate']:,.0f}", *figures)
    Console(highlight=False).print(f"The corpora have {size / 1e6:.0f} MB.", table)


if __name__ == "__main__":
    main()
