"""Holds the limits on a site's options, apart from `Site` so that an experiment file can be checked without it."""

from typing import Annotated

from pydantic import Field, StrictBool

from thinwire.graphs.conditions import Steps
from thinwire.settings import Settings

PATIENCE = 30.0
"""By default, the seconds of silence after which a link closes."""
Patience = Annotated[float, Field(ge=0.5, le=1e6)]


class LinkOptions(Settings):
    """Checks the options of these names that `Site` is given."""

    patience: Patience
    lag: Steps
    refuse_wild: StrictBool
