"""Compressed messages to the server."""

import numpy as np
from torch import Tensor

from thinwire.compressors import Compressor, make_compressor
from thinwire.network.channel import Channel
from thinwire.network.network import Network


class Uplink:
    """Each agent compresses a row; the server averages them and broadcasts the mean.

    The compressor is used in its `unbiased` form, or else as a contraction.
    """

    def __init__(self, network: Network, compressor: Compressor | str, *, unbiased: bool = True) -> None:
        compressor = make_compressor(compressor)
        form = compressor.as_unbiased if unbiased else compressor.as_contraction
        self._network, self._channel = network, Channel(network, form(network.context))

    def positions(self) -> np.ndarray | None:
        """For each local agent, the only entries that an `average` sent next will read; None if it may read all."""
        return self._channel.positions()

    def average(self, rows: Tensor) -> Tensor:
        """`mean_i Q(rows_i)`."""
        self._sent, mean = self._network.to_server(self._channel, rows)
        return mean

    @property
    def sent(self) -> Tensor:
        """This step's `Q(rows)`."""
        return self._sent.dense(self._network.context.size)

    def state_dict(self) -> dict[str, object]:
        return {"compressor": self._channel.state}
