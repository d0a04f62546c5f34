"""Says how a site treats its links. Both `Site` and an experiment file's `[network]` take these options."""

from typing import Annotated

from pydantic import Field, StrictBool

from thinwire.graphs.conditions import Steps
from thinwire.settings import Settings

PATIENCE = 30.0
"""By default, the seconds of silence after which a link closes."""
Patience = Annotated[float, Field(ge=0.5, le=1e6)]


class LinkOptions(Settings):
    """Checks the options. `Site` says what each does."""

    patience: Patience
    lag: Steps
    refuse_wild: StrictBool
