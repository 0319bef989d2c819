"""Dataset's methods that say where and how a pipeline runs: caches, ranks, sharing, devices and options."""

import os
import secrets
from collections.abc import Callable, Sequence
from copy import deepcopy
from itertools import islice
from typing import TYPE_CHECKING, Any, Literal, Self

from feedline import checks, ranks
from feedline.compile.rewrites import IGNORED_REWRITES, REWRITES, Rewriter
from feedline.compile.sharing import ShareHandle
from feedline.dataset.base import has_certain_spec
from feedline.dataset.batching import BatchMethods
from feedline.devices.names import name_of
from feedline.io.files import PathName
from feedline.options import Options
from feedline_engine.operators.caching import Cache, LocalCache, WriteChunks
from feedline_engine.operators.joining import MOST_STREAMS, InStreams
from feedline_engine.operators.trainers import MODES, REMAINDERS, Distribute, Share
from feedline_engine.operators.tuning import AutotuneAlgorithm, Prefetch, ToDevice, WithOptions, options_of
from feedline_engine.plan import AUTOTUNE, INFINITE, Payload, transform
from feedline_protocol.elements.specs import ANYTHING
from feedline_protocol.errors import PipelineError

if TYPE_CHECKING:
    from feedline.adapters.torch_dataset import Tensors

_MOST_RANKS = 1 << 20


class ExecutionMethods(BatchMethods):
    # Caches and saves

    def cache(
        self, filename: PathName = "", name: str | None = None, *, max_bytes: int | str | None = None
    ) -> Self:
        """Keep epoch 0 of this dataset for all later epochs. Put shuffles and random augmentation after it.

        A new cache is filled if a function, a module that one imports, or a source's file has changed. A cache
        in a folder also notices the files that its functions have read.

        Args:
            filename: A local folder, which later runs reuse. By default the daemon keeps the elements in memory,
                and on disk past its budget, for as long as you keep the dataset.
            name: A label for errors and statistics.
            max_bytes: The most that it keeps, such as `"50GB"`. The other elements are made again in each epoch.
        """
        limit = None if max_bytes is None else checks.size(max_bytes, "cache's max_bytes")
        if not filename:
            return self._then(Cache, "cache()", name, payload=Payload(LocalCache()), max_bytes=limit)
        return self._cache_on_disk("cache", filename, None, name, max_bytes=limit)

    def snapshot(
        self,
        path: PathName,
        compression: str | None = "AUTO",
        reader_func: Any = None,
        shard_func: Any = None,
        name: str | None = None,
    ) -> Self:
        """Like `cache(path)`, with optional compression.

        Args:
            path: A local folder. It gets a sub-folder for each version of the data.
            compression: "GZIP" compresses each element. "AUTO", "SNAPPY" and None do not compress.
            reader_func: Unused, because reading is already parallel and ordered.
            shard_func: Unused, because writing is too.
            name: A label for errors and statistics.
        """
        return self._cache_on_disk("snapshot", path, compression, name)

    def _cache_on_disk(
        self, method: str, path: PathName, compression: str | None, name: str | None, **fields: Any
    ) -> Self:
        folder = checks.folder(path, method)
        title = f"{method}({os.path.basename(folder)})"
        return self._then(
            WriteChunks, title, name, folder=folder, compression=_compression(compression), **fields
        )

    def save(
        self,
        path: PathName,
        compression: str | None = None,
        shard_func: Any = None,
        checkpoint_args: Any = None,
    ) -> None:
        """Write epoch 0 to a folder, for `load`. An earlier save there stays readable until this one is whole.

        Args:
            path: A local folder that is new, empty or an earlier save.
            compression: As in `snapshot`.
            shard_func: Unused, because writing is already parallel and ordered.
            checkpoint_args: Unused. To keep the work of a save that is killed, put `cache(path)` before it.

        Examples:
            >>> Dataset.range(3).save("numbers")
            >>> print(*Dataset.load("numbers"))
            0 1 2
        """
        from feedline import storage

        if self.cardinality() == INFINITE:
            raise PipelineError("cannot save an endless dataset. Use take(n) first.")
        folder = checks.folder(path, "save")
        store = storage.begin_save(folder, _compression(compression))
        try:
            writing = self._then(
                WriteChunks, "save", None, payload=Payload(store), folder=folder, compression=None
            )
            with writing.map(_placeholder).batch(1024).iterator(0) as batches:
                total = sum(map(len, batches))
            spec = self.element_spec if not total or has_certain_spec(self._plan) else None
            storage.commit_save(folder, store, total, self.class_names, None if spec == ANYTHING else spec)
        except BaseException:
            storage.abort_save(folder, store)
            raise

    # Several trainers

    def distribute(
        self,
        rank: int | None = None,
        world_size: int | None = None,
        remainder: Literal["drop", "pad", "mask"] = "drop",
        replicas: int = 1,
        name: str | None = None,
        *,
        group: Any = None,
        streams: int | None = None,
    ) -> Self:
        """Give rank r of W the elements r, r + W, ... Every rank gets the same number, and none waits for another.

        Every random operator before it needs a seed. Only operators that keep the steps equal may follow it.

        Args:
            rank: This process's rank. By default the process group or the launcher says, as each epoch starts.
            world_size: The number of ranks. Give it together with `rank`.
            remainder: "drop" drops a last round that is short, and "pad" fills it up with the first elements.
                "mask" pads too, and yields `(element, valid)`, for exact validation.
            replicas: How many neighbouring ranks read the same elements.
            name: A label for errors and statistics.
            group: This rank's data-parallel torch process group, or that dimension of a DeviceMesh, in place of
                `rank`, `world_size` and `replicas`.
            streams: Runs the endless pipeline before it as so many streams, each on an even share of every source.
                If the number of ranks divides this, each rank computes only its own streams.

        Examples:
            >>> print(*Dataset.range(7).distribute(rank=1, world_size=3, remainder="pad"))
            1 4 0
        """
        if group is not None:
            if (rank, world_size, replicas) != (None, None, 1):
                raise PipelineError(
                    "distribute's group says all that rank, world_size and replicas do. Drop those."
                )
            group_rank, group_size, all_ranks = ranks.in_group(group)
            replicas = -(-all_ranks // group_size)
            rank, world_size = group_rank * replicas, group_size * replicas
        if (rank is None) != (world_size is None):
            raise PipelineError(
                f"distribute got rank={rank} and world_size={world_size}. Give both, or neither to have them detected."
            )
        size = checks.optional_integer(world_size, "distribute's world_size", 1, _MOST_RANKS)
        copies = checks.integer(replicas, "distribute's replicas", 1, _MOST_RANKS)
        if size and size % copies:
            raise PipelineError(f"distribute's replicas={copies} must divide its world_size={size}.")
        fields = {
            "rank": None if size is None else checks.integer(rank, "distribute's rank", 0, size - 1),
            "remainder": checks.choice(remainder, "distribute's remainder", REMAINDERS),
        }
        before = self if streams is None else self._in_streams(streams)
        return before._then(Distribute, "distribute", name, world_size=size, replicas=copies, **fields)

    def _in_streams(self, given: Any) -> Self:
        count = checks.integer(given, "distribute's streams", 1, MOST_STREAMS)
        if self._plan.cardinality >= 0 or all(node.cardinality != INFINITE for node in self._plan.walk()):
            raise PipelineError(
                "distribute's streams need an endless pipeline, since streams would end at different steps. "
                "Put repeat() after each source's shuffle, and take(n) after distribute."
            )
        return self._then(InStreams, f"streams({count})", None, streams=count)

    def share(
        self,
        name: str,
        mode: Literal["broadcast", "split"] = "broadcast",
        consumers: int | None = None,
        timeout: float = 300,
    ) -> Self:
        """Let the processes that use one name read one computation, epoch by epoch.

        Operators after `share` are each reader's own, and each reader gets its own copy of an element.

        Args:
            name: The name that the readers have in common.
            mode: "broadcast" gives every element to each reader. "split" gives it to whichever asks first.
            consumers: Wait for so many readers, and then keep them in step.
            timeout: The longest such wait, in seconds. After it, those that came go on, with a warning.
        """
        if not isinstance(name, str) or not name:
            raise PipelineError(f"share needs a name that its readers have in common, not {name!r:.80}.")
        fields = {
            "mode": checks.choice(mode, "share's mode", MODES),
            "consumers": checks.optional_integer(consumers, "share's consumers", 1),
            "timeout": checks.seconds(timeout, "share's timeout"),
        }
        return self._then(
            Share, f"share({name!r:.80})", None, payload=Payload(ShareHandle()), group=name, **fields
        )

    # Delivery

    def prefetch(
        self, buffer_size: int | None = AUTOTUNE, slack_period: int | None = None, *, name: str | None = None
    ) -> Self:
        """Bound the prefetching that every pipeline does. This has an effect only at the pipeline's end.

        Args:
            buffer_size: The most elements that are begun ahead of the trainer. `fl.AUTOTUNE` and None set no bound.
            slack_period: Hold one in so many refills back for the first fifth of the trainer's step.
            name: A label for errors and statistics.
        """
        period = checks.optional_integer(slack_period, "prefetch's slack_period", 0)
        size = _buffer_size(buffer_size, "prefetch")
        title = f"prefetch({'' if size == AUTOTUNE else size})"
        return self._then(Prefetch, title, name, size=size, slack_period=period)

    def prefetch_to_device(
        self, device: Any, buffer_size: int | None = 2, *, name: str | None = None
    ) -> Self:
        """Deliver numeric arrays on a device. Only `with_options` and `to_torch` may follow.

        Args:
            device: A `torch.device` or its string, a JAX Device or Sharding, or "jax", "jax:gpu" or "jax:gpu:1".
            buffer_size: How many further elements' copies are begun before `next` returns.
            name: A label for errors and statistics.
        """
        ahead = _buffer_size(buffer_size, "prefetch_to_device")
        fields = {"device": name_of(device), "ahead": 2 if ahead == AUTOTUNE else ahead, "size": AUTOTUNE}
        return self._then(ToDevice, f"prefetch_to_device({fields['device']})", name, **fields)

    def to_torch(self) -> "Tensors":
        """Return an `IterableDataset` to use in place of a DataLoader. Numeric arrays become tensors, uncopied.

        It has `set_epoch`, `state_dict` and `load_state_dict`. No framework divides it among ranks, so put
        `distribute` in the pipeline.
        """
        checks.require("torch", "torch")
        from feedline.adapters.torch_dataset import Tensors

        return Tensors(self)

    def reduce(
        self, initial_state: Any, reduce_func: Callable[[Any, Any], Any], name: str | None = None
    ) -> Any:
        """Fold the next epoch into one value, in this process.

        Args:
            initial_state: The value to start from. It is copied first.
            reduce_func: Takes `(state, element)`, and returns the next state.
            name: Unused.

        Examples:
            >>> print(Dataset.range(5).reduce(0, lambda total, x: total + x))
            10
        """
        checks.function(reduce_func, "reduce_func")
        state = deepcopy(initial_state)
        with self.iterator() as iterator:
            for element in iterator:
                state = reduce_func(state, element)
        return state

    def get_single_element(self, name: str | None = None) -> Any:
        """Read the next epoch, and return its only element. Any other count is a `PipelineError`.

        Args:
            name: Unused.
        """
        with self.iterator() as iterator:
            found = list(islice(iterator, 2))
        if len(found) != 1:
            raise PipelineError(
                f"get_single_element needs one element, but {self!r} has {'more' if found else 'none'}."
            )
        return found[0]

    # Options

    def with_options(self, options: Options, name: str | None = None) -> Self:
        """Apply options to the whole pipeline, wherever in it this stands.

        Args:
            options: An `fl.Options`. Only its options that were set count, and they override earlier ones.
            name: A label for errors and statistics.
        """
        if not isinstance(options, Options):
            raise PipelineError(f"with_options takes fl.Options, not {options!r:.80}.")
        values = dict(options._values)
        return self._then(WithOptions, "with_options", name, values=values, drawn=secrets.randbits(63))

    def options(self) -> Options:
        """Return a copy of the options in force."""
        return Options(**options_of(self._plan))

    def model(
        self,
        algorithm: AutotuneAlgorithm | None = None,
        cpu_budget: int | None = None,
        ram_budget: int | None = None,
        name: str | None = None,
    ) -> Self:
        """Turn autotuning on, and set the `autotune` options.

        Args:
            algorithm: How the pipeline tunes itself.
            cpu_budget: The most workers that it keeps busy. None and 0 set no limit.
            ram_budget: The most bytes that it reads ahead. None and 0 set no limit.
            name: A label for errors and statistics.
        """
        budgets = {"cpu_budget": cpu_budget or None, "ram_budget": ram_budget or None}
        options = Options(autotune={"enabled": True, "autotune_algorithm": algorithm, **budgets})
        return self.with_options(options, name)

    def optimize(
        self,
        optimizations: str | Sequence[str],
        optimization_configs: Sequence[str] = (),
        name: str | None = None,
    ) -> Self:
        """Make only the named rewrites. No rewrite changes the output.

        Args:
            optimizations: A rewrite's name, such as "map_fusion", or a list of them.
            optimization_configs: Unused, because the rewrites have no settings.
            name: A label for errors and statistics.
        """
        named = [optimizations] if isinstance(optimizations, str) else list(optimizations)
        if unknown := [each for each in named if each not in (*REWRITES, *IGNORED_REWRITES)]:
            raise PipelineError(f"there is no rewrite {unknown[0]!r:.80}. There are: {', '.join(REWRITES)}.")
        settings = dict.fromkeys(REWRITES, False) | dict.fromkeys(named, True)
        return self.with_options(Options(experimental_optimization=settings), name)

    def apply_options(self, options: Options | None = None, name: str | None = None) -> Self:
        """Return this pipeline with its rewrites made now. Iterating makes them anyway.

        Args:
            options: Options to apply first, as `with_options` does.
            name: A label for errors and statistics.
        """
        plan = (self if options is None else self.with_options(options, name))._plan
        return self._with_plan(transform(plan, Rewriter(plan).rewrite))


def _placeholder(*_: Any) -> bool:
    """Stand in for an element that `save` has written, so that only a count travels to this process."""
    return True


def _buffer_size(size: Any, where: str) -> int:
    return AUTOTUNE if size is None else checks.integer(size, f"{where}'s buffer_size", AUTOTUNE)


def _compression(name: str | None) -> str | None:
    # tf.data's AUTO and SNAPPY ask for speed, and no compression is fastest.
    if (word := str(name).upper()) not in ("", "NONE", "AUTO", "SNAPPY", "GZIP"):
        raise PipelineError(f"compression must be 'GZIP' or None, not {name!r:.80}.")
    return "GZIP" if word == "GZIP" else None
