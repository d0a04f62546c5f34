"""A user's compressor that is as awkward as the contract allows. Other processes import this file too."""

import torch

import thinwire as tw


class Ragged(tw.Compressor):
    """Keeps the entries above the mean magnitude, so its length varies. Every third message of a sender is empty."""

    fixed_length = False

    def initial_state(self, context):
        return {"sent": torch.zeros((), dtype=torch.int64)}

    def encode(self, x, context):
        context.state["sent"] += 1
        if context.state["sent"] % 3 == 0:
            return b""
        kept = (x.abs() >= x.abs().mean()).nonzero()[:, 0]
        return torch.cat([kept.double(), x[kept].double()]).numpy().tobytes()

    def decode(self, data, context):
        x = torch.zeros(context.size, dtype=context.dtype)
        if data:
            kept, values = torch.frombuffer(bytearray(data), dtype=torch.float64).chunk(2)
            x[kept.long()] = values.to(x.dtype)
        return x

    def max_bytes(self, context):
        return 16 * context.size

    def delta(self, context):
        return 1 / context.size
