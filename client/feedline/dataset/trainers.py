"""Methods that feed several trainers."""

from collections.abc import Callable
from typing import TYPE_CHECKING, Any, Literal, Self

from feedline import checks, ranks
from feedline.compile.sharing import Interest
from feedline.dataset.base import DatasetBase
from feedline.dataset.classes import check_class_names
from feedline_engine.operators.joining import Streams
from feedline_engine.operators.trainers import MODES, REMAINDERS, Distribute, Share
from feedline_engine.plan import Payload
from feedline_protocol.errors import PipelineError

if TYPE_CHECKING:
    from feedline.adapters.torch_dataset import Tensors

_MOST_RANKS = 1 << 20
_MOST_STREAMS = 4096


class TrainerMethods(DatasetBase):
    def distribute(
        self,
        rank: int | None = None,
        world_size: int | None = None,
        remainder: Literal["drop", "pad", "mask"] = "drop",
        replicas: int = 1,
        name: str | None = None,
        *,
        group: Any = None,
    ) -> Self:
        """Give rank r the elements r, r + W, ...: the same number on every rank, and none waits for another.

        Args:
            rank: This process's rank. By default the process group or the launcher says, as each epoch starts.
            world_size: The number of ranks. Give it together with `rank`.
            remainder: A last round that is short is dropped, or padded with early elements. "mask" pads, and
                yields (element, valid).
            replicas: So many neighbouring ranks read alike.
            name: What errors and statistics call this operator.
            group: This rank's data-parallel torch process group, or that dimension of a DeviceMesh, in place of
                `rank`, `world_size` and `replicas`. Ranks at the same place in their groups read alike.
        """
        if group is not None:
            if (rank, world_size, replicas) != (None, None, 1):
                raise PipelineError(
                    "distribute's group says all that rank, world_size and replicas do. Drop those."
                )
            place, members, everyone = ranks.in_group(group)
            replicas = -(-everyone // members)
            rank, world_size = place * replicas, members * replicas
        if (rank is None) != (world_size is None):
            raise PipelineError(
                f"distribute got rank={rank} and world_size={world_size}. Give both, or neither to have them detected."
            )
        size = (
            None
            if world_size is None
            else checks.integer(world_size, "distribute's world_size", 1, _MOST_RANKS)
        )
        copies = checks.integer(replicas, "distribute's replicas", 1, _MOST_RANKS)
        if size and size % copies:
            raise PipelineError(f"distribute's replicas={copies} must divide its world_size={size}.")
        return self._then(
            Distribute,
            "distribute",
            name,
            rank=None if size is None else checks.integer(rank, "distribute's rank", 0, size - 1),
            world_size=size,
            remainder=checks.choice(remainder, "distribute's remainder", REMAINDERS),
            replicas=copies,
        )

    def share(
        self,
        name: str,
        mode: Literal["broadcast", "split"] = "broadcast",
        consumers: int | None = None,
        timeout: float = 300,
    ) -> Self:
        """Let the processes that use one name read one computation, epoch by epoch.

        With "broadcast" each gets every element, and with "split" each element goes to whichever asks first.
        `consumers` waits up to `timeout` seconds for so many readers, and then keeps them in step.
        """
        if not isinstance(name, str) or not name:
            raise PipelineError(f"share needs a name that its readers have in common, not {name!r:.80}.")
        return self._then(
            Share,
            f"share({name!r:.80})",
            None,
            payload=Payload(Interest()),
            group=name,
            mode=checks.choice(mode, "share's mode", MODES),
            consumers=None if consumers is None else checks.integer(consumers, "share's consumers", 1),
            timeout=checks.seconds(timeout, "share's timeout"),
        )

    def to_torch(self) -> "Tensors":
        """Return what a training loop or framework takes in place of a DataLoader. Arrays become tensors, uncopied."""
        checks.require("torch", "torch")
        from feedline.adapters.torch_dataset import Tensors

        return Tensors(self)

    @classmethod
    def from_streams(cls, make: Callable[[int], Any], count: int, name: str | None = None) -> Self:
        """An element from each of the endless datasets `make(0)` ... `make(count - 1)` in turn.

        When the number of ranks divides `count`, each rank of a `distribute` computes only its own streams.
        """
        checks.function(make, "from_streams' first argument")
        streams = [
            make(number) for number in range(checks.integer(count, "from_streams' count", 1, _MOST_STREAMS))
        ]
        for number, stream in enumerate(streams):
            if not isinstance(stream, DatasetBase):
                raise PipelineError(f"from_streams' function must return a Dataset, not {stream!r:.80}.")
            if (length := stream._plan.cardinality) >= 0:
                raise PipelineError(
                    f"from_streams needs endless datasets, but number {number} has {length:,} elements. "
                    "End each with repeat()."
                )
        check_class_names(streams, "from_streams")
        return cls._make(Streams, streams, f"from_streams({checks.function_name(make)}, {count})", name)
