"""The progress that the ranks on this daemon have posted. The ranks compare it themselves."""

from dataclasses import dataclass, field
from math import inf

from feedline_protocol.messages import OtherRanks, Progress

_KEPT_SECONDS = 60.0  # A post outlives its rank's process by so long, for the ranks that start late.
_MOST_RUNS = 4096


@dataclass
class _Post:
    client: int
    progress: Progress
    expires: float = inf

    @property
    def is_live(self) -> bool:
        return self.expires == inf


@dataclass
class RankProgress:
    _runs: dict[str, list[_Post]] = field(default_factory=dict)

    def post(self, client: int, progress: Progress, now: float) -> OtherRanks:
        """Keep a rank's progress, and return that of the other ranks of its run."""
        posts = [post for post in self._runs.pop(progress.run, ()) if post.expires > now]
        same_rank = [post for post in posts if post.progress.rank == progress.rank]
        if same_rank and all(post.client != client for post in same_rank):
            # A second process for one rank belongs to a new run, which the ranks that have gone are no part of.
            posts = [post for post in posts if post.is_live]
        posts = [post for post in posts if (post.client, post.progress.rank) != (client, progress.rank)]
        self._runs[progress.run] = posts = [*posts, _Post(client, progress)]
        if len(self._runs) > _MOST_RUNS:
            del self._runs[next(iter(self._runs))]
        return OtherRanks(_of_other_ranks(posts))

    def release(self, client: int, now: float) -> None:
        """Let the posts of a client that has gone expire."""
        for run, posts in list(self._runs.items()):
            for post in posts:
                if post.client == client:
                    post.expires = now + _KEPT_SECONDS
            if all(post.expires <= now for post in posts):
                del self._runs[run]


def _of_other_ranks(posts: list[_Post]) -> dict[int, tuple[str, ...]]:
    """Return what the last of `posts` is to be compared with.

    Jobs with no launcher can be told apart only by the processes that started them. Where several still mix, a rank
    counts only once it is there for each of them.
    """
    own = posts[-1]
    siblings = [post for post in posts if post.progress.parent == own.progress.parent]
    if len(siblings) > 1:
        posts = siblings
    else:
        parents = [post.progress.parent for post in posts]
        posts = [post for post in posts if post.is_live and parents.count(post.progress.parent) == 1]
    by_rank: dict[int, list[_Post]] = {}
    for post in posts:
        by_rank.setdefault(post.progress.rank, []).append(post)
    jobs = max(map(len, by_rank.values()))
    return {
        rank: tuple(post.progress.readings for post in its_posts)
        for rank, its_posts in by_rank.items()
        if len(its_posts) == jobs and all(post.client != own.client for post in its_posts)
    }
