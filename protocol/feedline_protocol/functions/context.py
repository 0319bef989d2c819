"""What a pipeline's functions see of the trainer's process, beyond their own pickles."""

from collections.abc import Container, Iterable
from dataclasses import dataclass
from typing import Any

from feedline_protocol.functions.ranks import RANK_FUNCTIONS, RANK_VARIABLE, Ranks
from feedline_protocol.functions.reach import Place, Reach
from feedline_protocol.functions.settings import apply_settings, changed_settings
from feedline_protocol.functions.variables import Value, install


@dataclass
class Context:
    """The trainer takes one as each iteration starts, and a worker enters it before that job's tasks."""

    ranks: Ranks
    settings: dict[str, Any]
    variables: dict[Place, Value]
    #: Whether the functions hold random generators, so that a worker must look for its copies of them.
    holds_generators: bool
    imports_torch: bool
    mentions_rank: bool

    @classmethod
    def take(cls, functions: Iterable[Reach], hidden: Container[str] = ()) -> "Context":
        """Describe this process.

        Args:
            functions: A walk of each function and source of the pipeline.
            hidden: Environment variables that workers get another value of.
        """
        reach = Reach.through_modules(functions)
        return cls(
            Ranks.of_this_process(hidden),
            changed_settings(),
            {
                place: Value.of(value, place.name in reach.assigned)
                for place, value in reach.variables.items()
            },
            bool(reach.generators),
            "torch" in reach.imported,
            bool(reach.attributes & RANK_FUNCTIONS)
            or any(place.name in RANK_FUNCTIONS for place in reach.variables)
            or any(map(RANK_VARIABLE.fullmatch, reach.strings)),
        )

    def enter(self) -> None:
        self.ranks.enter()
        install(self.variables)
        apply_settings(self.settings)

    def install_unless_in(self, modules: Container[str]) -> None:
        """Give a publisher's variables to the modules that this process imports only for its pipeline."""
        chosen = [place for place in self.variables if place.module not in modules]
        # A pipeline file's modules are read again when they are edited, and nothing sets their variables.
        install(
            {place: self.variables[place] for place in chosen if not place.module.startswith("feedline.")}
        )

    def checksums(self) -> dict[str, int]:
        """Ranks share workers only while these agree, since a function may keep what it has made from them."""
        found = {str(place): value.checksum() for place, value in self.variables.items()}
        return found | {"rank": Value.of(self.ranks).checksum()} if self.mentions_rank else found
