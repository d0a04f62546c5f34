"""Compressed messages to the server."""

import numpy as np
from torch import Tensor

from thinwire.compressors import Compressor, make_compressor
from thinwire.errors import InputError
from thinwire.exchange.channel import Channel
from thinwire.exchange.network import Network
from thinwire.kernels.rows import Entries


class Uplink:
    """Each agent compresses a row; the server averages them and broadcasts the mean.

    The compressor is used in its `unbiased` form, or else as a contraction.
    """

    def __init__(self, network: Network, compressor: Compressor | str, *, unbiased: bool = True) -> None:
        compressor = make_compressor(compressor)
        self._network, self._form = network, compressor.as_unbiased if unbiased else compressor.as_contraction
        self._channel = Channel(
            network.wire, network.wire.name_stream("uplink"), self._form(network.context), network.context
        )
        self._whole = ((len(network.local), network.context.size), network.context.dtype)

    def positions(self) -> np.ndarray | None:
        """For each local agent, the only entries that this step's next `average` will read; None if it may read all."""
        return self._channel.positions()

    def average(self, rows: Tensor) -> Tensor:
        """`mean_i Q(rows_i)`."""
        channel = self._channel_for(rows)
        self._network.measure(rows, tracker=None)
        sent, mean = self._network.server.average(channel, rows)
        # Without compression these are the caller's own rows, which it may change before it reads `sent`.
        self._sent, self._width = Entries(rows.clone()) if sent.values is rows else sent, rows.shape[1]
        return mean

    @property
    def sent(self) -> Tensor:
        """This step's `Q(rows)`, as a new tensor."""
        return self._sent.dense_copy(self._width)

    def state_dict(self) -> dict[str, object]:
        return {"compressor": self._channel.state}

    def _channel_for(self, rows: Tensor) -> Channel:
        if (rows.shape, rows.dtype) == self._whole:
            return self._channel
        context = self._network.context_of(rows)
        if self._channel.state or self._channel.has_promised:
            cause = f"the state of {self._channel.compressor}" if self._channel.state else "what positions() gave"
            raise InputError(
                f"{cause} is for rows like the model's, {self._channel.context.size} values of {self._whole[1]}, not "
                f"{context.size} of {context.dtype}. Send these through another Uplink, with a built-in compressor"
            )
        return Channel(self._network.wire, f"{self._channel.name}-{context.size}", self._form(context), context)
