"""Runs the searches of several methods, in turn or side by side, and shares the time among them.

One search's trials always go in turn, as each is chosen by the outcomes of those before it.
"""

import logging
import math
import time
from collections.abc import Callable, Sequence
from concurrent.futures import BrokenExecutor
from functools import partial

from thinwire.errors import RunError
from thinwire.experiments.experiment import Experiment
from thinwire.experiments.jobs import make_instance
from thinwire.experiments.search import Search
from thinwire.training.instance import Instance
from thinwire.training.progress import Notes
from thinwire.training.sharing import Sharing
from thinwire.workers import LOG, Workers, tell, tell_log

log = logging.getLogger("thinwire")

WORKER_LOST = "a worker was killed, perhaps for lack of memory, so the search is unfinished. Lower --jobs"


def run_searches(
    searches: Sequence[Search], experiment: Experiment, deadline: float, trials: int | None, most_at_once: int | None
) -> None:
    """Fill each search's `trials`. Those that were made before an error or a `KeyboardInterrupt` stay."""
    sharing = Sharing(len(searches), most_at_once)
    count = min(_workers_for(search, sharing, len(searches), deadline, trials) for search in searches)
    if count == 1:
        for done, search in enumerate(searches):
            with sharing.threads(search.instance, search.first_method):
                now = time.monotonic()
                list(search.run(now + (deadline - now) / (len(searches) - done), trials))
        return

    waiting = list(enumerate(searches))
    seconds_of_each = (deadline - time.monotonic()) / math.ceil(len(searches) / count)
    with Workers(count, preload=__name__) as workers:
        while waiting or workers.running:
            while waiting and len(workers.running) < count:
                end = min(deadline, time.monotonic() + seconds_of_each)
                number, search = waiting.pop(0)
                workers.begin(partial(_search_in_worker, number, search.remake, experiment, sharing, end, trials))
            news = workers.wait_for_news()
            for number, kind, *contents in news.messages:
                if kind == LOG:
                    log.log(*contents)
                else:
                    searches[number].trials += contents
            if news.errors:
                raise RunError(WORKER_LOST) if isinstance(news.errors[0], BrokenExecutor) else news.errors[0]


def _workers_for(search: Search, sharing: Sharing, searches: int, deadline: float, trials: int | None) -> int:
    share_of_budget = (deadline - time.monotonic()) / searches
    estimate = trials * search.instance.least_seconds_of(search.first_method) if trials else math.inf
    return sharing.at_once(search.instance, search.first_method, searches, min(share_of_budget, estimate))


def _search_in_worker(
    number: int,
    make_search: Callable[[Instance], Search],
    experiment: Experiment,
    sharing: Sharing,
    deadline: float,
    trials: int | None,
) -> None:
    with Notes(shown=False, own_shown=False).listening():  # the parent has shown those of the set-up
        search = make_search(make_instance(experiment, experiment.settings.seeds[0]))
    tell_log(number)
    with sharing.threads(search.instance, search.first_method):
        for trial in search.run(deadline, trials):
            tell(number, "trial", trial)
