"""Methods that change how a pipeline runs."""

import secrets
from collections.abc import Sequence
from typing import Any, Self

from feedline import checks
from feedline.compile.rewrites import NEEDLESS, REWRITES, Rewriter
from feedline.dataset.base import DatasetBase
from feedline.devices.copiers import name_of
from feedline.options import Options
from feedline_engine.operators.tuning import AutotuneAlgorithm, Prefetch, ToDevice, WithOptions, options_of
from feedline_engine.plan import AUTOTUNE, transform
from feedline_protocol.errors import PipelineError


class TuningMethods(DatasetBase):
    def prefetch(
        self, buffer_size: int | None = AUTOTUNE, slack_period: int | None = None, *, name: str | None = None
    ) -> Self:
        """Every pipeline prefetches. At its end, a number bounds the elements that are begun ahead of the trainer.

        With `slack_period`, every so many refills wait until a fifth of the trainer's step has passed.
        """
        period = None if slack_period is None else checks.integer(slack_period, "prefetch's slack_period", 0)
        size = (
            AUTOTUNE
            if buffer_size is None
            else checks.integer(buffer_size, "prefetch's buffer_size", AUTOTUNE)
        )
        return self._then(
            Prefetch, f"prefetch({'' if size == AUTOTUNE else size})", name, size=size, slack_period=period
        )

    def prefetch_to_device(
        self, device: Any, buffer_size: int | None = 2, *, name: str | None = None
    ) -> Self:
        """Deliver arrays on a device, with the copies of `buffer_size` further elements begun. It must come last.

        `device` is a torch.device or its string, or a JAX Device or Sharding, or "jax", "jax:gpu" or "jax:gpu:1".
        """
        ahead = checks.integer(
            AUTOTUNE if buffer_size is None else buffer_size, "prefetch_to_device's buffer_size", AUTOTUNE
        )
        fields = {"device": name_of(device), "ahead": 2 if ahead == AUTOTUNE else ahead, "size": AUTOTUNE}
        return self._then(ToDevice, f"prefetch_to_device({fields['device']})", name, **fields)

    def with_options(self, options: Options, name: str | None = None) -> Self:
        """Apply the options that were set to the whole pipeline. Later ones win."""
        if not isinstance(options, Options):
            raise PipelineError(f"with_options takes fl.Options, not {options!r:.80}.")
        return self._then(
            WithOptions, "with_options", name, values=dict(options._values), drawn=secrets.randbits(63)
        )

    def model(
        self,
        algorithm: AutotuneAlgorithm | None = None,
        cpu_budget: int | None = None,
        ram_budget: int | None = None,
        name: str | None = None,
    ) -> Self:
        """Choose how the pipeline tunes itself, and within how many workers and bytes. As in tf.data, 0 is no limit."""
        settings = {
            "autotune_algorithm": algorithm,
            "cpu_budget": cpu_budget or None,
            "ram_budget": ram_budget or None,
        }
        return self.with_options(Options(autotune={"enabled": True, **settings}), name)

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
