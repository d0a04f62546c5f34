"""Chooses the `outer_lr` of relayed rounds, if the user gives none."""

import math

from thinwire.compressors import Compressor, Context
from thinwire.stepsizes.consensus import probe

TUNED_SHARE = 0.015
TUNED_STEP = 2.5
LARGEST_STEP = 3.0


def outer_step(compressor: Compressor, context: Context) -> float:
    """Return a step that is the larger the fewer entries the compressor sends, with one decimal.

    What is not sent fades while it waits, and the step makes up for that. It is a power of the share that is sent,
    fixed by two points: 1 if all entries are sent, and the tuned 2.5 for 1.5% of them.
    """
    power = math.log(TUNED_STEP) / math.log(TUNED_SHARE)
    return round(min(probe(compressor, context).entries ** power, LARGEST_STEP), 1)
