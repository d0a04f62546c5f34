"""Which of a site's ranks runs the rounds of which bucket.

The ranks of a sharded site own the buckets in turn, and so work on a *wave* of them at once. With two ranks:

    bucket   0  1 | 2  3 | 4
    owner    0  1 | 0  1 | 0

If the model is not sharded, the head owns all. It can then save a state by itself.
"""

from collections.abc import Callable

from thinwire.teams.groups import Ranks


class Owners:
    """Deals so many buckets out to the ranks, and runs work at their owners."""

    def __init__(self, ranks: Ranks, buckets: int, is_sharded: bool) -> None:
        self._ranks = ranks
        self._rank = ranks.together.rank
        self._count = min(len(ranks.numbers), buckets) if is_sharded else 1
        self.are_several = self._count > 1
        self.waves = [range(first, min(first + self._count, buckets)) for first in range(0, buckets, self._count)]
        """The numbers of the buckets in each wave."""

    def of(self, bucket: int) -> int:
        return bucket % self._count

    def ours_in(self, wave: range) -> int | None:
        """Return the number of this rank's bucket in the wave, if it has one there."""
        return wave[self._rank] if self._rank < len(wave) else None

    def run(self, work: Callable[[], None]) -> None:
        """Do some work that may use the links, at each owner. Every rank calls this, and an error reaches all."""
        if not self.are_several:
            self._ranks.lead(work)
        elif self._rank < self._count:
            self._ranks.calls.run(work)
        else:
            self._ranks.calls.run(lambda: None)
