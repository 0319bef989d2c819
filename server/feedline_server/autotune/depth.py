"""How many tasks a job may have running or finished ahead of its trainer."""

_CALM_ROUNDS = 8  # windows that the trainer must take without waiting before the depth falls


class PrefetchDepth:
    def __init__(self, workers: int, adaptive: bool = True) -> None:
        self.least = workers + 2 if adaptive else workers
        #: How far a stage may run on while its oldest task is holding up the rest.
        self.most = 16 * workers + 32 if adaptive else workers
        self.tasks = self.least
        self._held_back = False
        self._calm = 0

    def record_full(self) -> None:
        """A worker was free, but the window was full."""
        self._held_back = True

    def record_taken(self, waited: bool) -> None:
        if waited and self._held_back:  # the trainer comes in bursts
            self.tasks = min(self.most, self.tasks + max(1, self.tasks // 2))
        if waited:
            self._held_back, self._calm = False, 0
            return
        self._calm += 1
        if self._calm > _CALM_ROUNDS * self.tasks:
            self.tasks, self._calm = max(self.least, self.tasks - 1), 0
