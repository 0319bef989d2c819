"""Methods that change how a pipeline runs."""

import secrets
from collections.abc import Sequence
from typing import Self

from feedline import checks
from feedline.dataset.base import DatasetBase
from feedline.options import Options
from feedline.rewrites import NEEDLESS, REWRITES, Rewriter
from feedline_protocol.errors import PipelineError
from feedline_protocol.operators.tuning import Prefetch, WithOptions, options_of
from feedline_protocol.plan import AUTOTUNE, transform


class TuningMethods(DatasetBase):
    def prefetch(self, buffer_size: int | None = AUTOTUNE, *, name: str | None = None) -> Self:
        """Every pipeline prefetches. At its end, a number bounds the finished elements that wait."""
        size = (
            AUTOTUNE
            if buffer_size is None
            else checks.integer(buffer_size, "prefetch's buffer_size", AUTOTUNE)
        )
        return self._then(Prefetch, f"prefetch({'' if size == AUTOTUNE else size})", name, size=size)

    def with_options(self, options: Options, name: str | None = None) -> Self:
        """Apply the options that were set to the whole pipeline. Later ones win."""
        if not isinstance(options, Options):
            raise PipelineError(f"with_options takes fl.Options, not {options!r:.80}.")
        return self._then(
            WithOptions, "with_options", name, values=dict(options._values), drawn=secrets.randbits(63)
        )

    def options(self) -> Options:
        """Return a copy of the options in force."""
        merged = Options()
        merged._values.update(options_of(self._plan))
        return merged

    def apply_options(self, options: Options | None = None, name: str | None = None) -> Self:
        """Return this pipeline with `options`, if given, and with its rewrites made now."""
        plan = (self if options is None else self.with_options(options, name))._plan
        return self._with_plan(transform(plan, Rewriter(plan).rewrite))

    def optimize(
        self,
        optimizations: str | Sequence[str],
        optimization_configs: Sequence[str] = (),
        name: str | None = None,
    ) -> Self:
        """Make just the named rewrites. They have no settings, so `optimization_configs` changes nothing."""
        named = [optimizations] if isinstance(optimizations, str) else list(optimizations)
        for unknown in (each for each in named if each not in (*REWRITES, *NEEDLESS)):
            raise PipelineError(f"there is no rewrite {unknown!r:.80}. There are: {', '.join(REWRITES)}.")
        settings = dict.fromkeys(REWRITES, False) | dict.fromkeys(named, True)
        return self.with_options(Options(experimental_optimization=settings), name)
