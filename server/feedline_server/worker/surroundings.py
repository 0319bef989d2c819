"""A worker's folder, environment variables and module state, which it makes those of each job's trainer."""

import importlib
import os
import sys

from feedline_protocol.errors import PipelineError
from feedline_protocol.functions.context import Context
from feedline_protocol.transport.messages import Environment


class Surroundings:
    def __init__(self) -> None:
        self._environment: Environment | None = None
        self._variables: dict[str, str] = {}
        self._encoded: dict[bytes, bytes] = {}  # The same, as os.environ keeps them.

    def adopt(self, environment: Environment) -> None:
        self._environment = environment
        sys.path[:] = [*environment.path, *(entry for entry in sys.path if entry not in environment.path)]
        importlib.invalidate_caches()

    @property
    def has_other_ranks(self) -> bool:
        return self._environment is not None and self._environment.world_size != 1

    def enter(self, context: Context | None) -> None:
        """Undo what an earlier job's functions have changed. A job without users' code has no `context`."""
        assert self._environment
        self._set_variables(self._environment.variables | (context.ranks.variables if context else {}))
        try:
            os.chdir(self._environment.folder)
        except OSError as error:
            if context:
                raise PipelineError(
                    f"the workers cannot enter the trainer's working folder, {self._environment.folder}: "
                    f"{error.strerror}. A relative path would mean another file there. Give them that folder at "
                    "the same path, or start the trainer in one that they have."
                ) from None
        if context:
            context.enter()

    def _set_variables(self, wanted: dict[str, str]) -> None:
        # Ranks take turns task by task, and reading every variable through os.environ would be too slow for that.
        encoded = vars(os.environ)["_data"]
        present = self._variables if encoded == self._encoded else os.environ.copy()
        for name in present.keys() - wanted.keys():
            del os.environ[name]
        os.environ.update(wanted.items() - present.items())
        self._variables, self._encoded = wanted, encoded.copy()
