"""Forwards to `equivalence`. It is the same module, so that a patch of one is a patch of the other."""

import sys

from thinwire.objectives import equivalence

sys.modules[__name__] = equivalence
