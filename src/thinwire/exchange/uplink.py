"""Compressed messages to the server."""

import numpy as np
from torch import Tensor

from thinwire.compressors import Compressor, make_compressor
from thinwire.errors import InputError
from thinwire.exchange.channel import Channel
from thinwire.exchange.network import Network
from thinwire.kernels.rows import Entries


class Uplink:
    """Averages the agents' rows at the server, and compresses them on the way there.

    `average(rows)` gives every agent `mean_i Q(rows_i)`. The mean travels back whole.

    Args:
        compressor: `Q`.
        unbiased: whether `Q` is scaled to be unbiased, or else to be a contraction.
    """

    def __init__(self, network: Network, compressor: Compressor | str, *, unbiased: bool = True) -> None:
        compressor = make_compressor(compressor)
        context = network.context
        self._network = network
        self._scaled_for = compressor.as_unbiased if unbiased else compressor.as_contraction
        self._channel = Channel(
            network.traffic, network.traffic.name_stream("uplink"), self._scaled_for(context), context
        )
        self._model_rows = (len(network.local), context.size)

    def positions(self) -> np.ndarray | None:
        """Return, for each local agent, the only entries that this step's next `average` reads. None means all."""
        return self._channel.positions()

    def average(self, rows: Tensor) -> Tensor:
        """Return `mean_i Q(rows_i)`."""
        channel = self._channel_for(rows)
        self._network.measure(rows, tracker=None)
        sent, mean = self._network.server.average(channel, rows)
        # Without compression these are the caller's own rows, which it may change before it reads `sent`.
        self._sent = Entries(rows.clone()) if sent.values is rows else sent
        self._width = rows.shape[1]
        return mean

    @property
    def sent(self) -> Tensor:
        """This step's `Q(rows)`, as a new tensor."""
        return self._sent.dense_copy(self._width)

    def state_dict(self) -> dict[str, object]:
        return {"compressor": self._channel.state}

    def _channel_for(self, rows: Tensor) -> Channel:
        """Return our channel, or for rows of another width or type, one that serves this message alone."""
        usual = self._channel
        if rows.shape == self._model_rows and rows.dtype == usual.context.dtype:
            return usual
        context = self._network.context_of(rows)
        if usual.state or usual.has_promised:
            cause = f"the state of {usual.compressor}" if usual.state else "what positions() gave"
            raise InputError(
                f"{cause} is for rows like the model's, {usual.context.size} values of {usual.context.dtype}, not "
                f"{context.size} of {context.dtype}. Send these through another Uplink, with a built-in compressor"
            )
        return Channel(self._network.traffic, f"{usual.name}-{context.size}", self._scaled_for(context), context)
