"""Notices optimizer steps that ran none of our hooks, as in a replayed CUDA graph. Such steps bring no rounds."""

import torch
from torch import Tensor
from torch.optim import Optimizer

from thinwire.errors import InputError
from thinwire.frontends.kept_tensors import sample

REMEDY = (
    "Call step() of the optimizer that Gossip was given, from Python. A CUDA graph may hold the forward and backward "
    "passes, but not the step"
)


class UnseenSteps:
    """Compares the steps that the hooks have seen with what the weights and the optimizer's own counter say."""

    def __init__(self, optimizer: Optimizer, weights: list[Tensor]) -> None:
        self._optimizer = optimizer
        self._weights = weights
        self._counter: Tensor | None = None
        self._highest_count = 0.0
        """What the optimizer's counter shows if none of the steps that we saw was skipped."""
        self.note_weights()

    def note_weights(self) -> None:
        """Take the present weights as those that no step has moved."""
        self._samples = [sample(weight) for weight in self._weights]

    def before_step(self) -> None:
        """Refuse a step that is being recorded for a CUDA graph."""
        if torch.cuda.is_initialized() and torch.cuda.is_current_stream_capturing():
            raise InputError(f"this step is being captured, and its replays would exchange no round. {REMEDY}")

    def after_step(self) -> None:
        """Count a step. The counter is read only when it is new, as that makes a GPU wait."""
        self._highest_count += 1
        if (counter := self._present_counter()) is not self._counter:
            self._counter = counter
            self._highest_count = 0.0 if counter is None else float(counter)

    def refuse_if_counted(self) -> None:
        """Raise if the optimizer has counted more steps than we have."""
        if self._counter is None or self._counter is not self._present_counter():
            return
        if (unseen := int(float(self._counter) - self._highest_count)) > 0:
            raise InputError(f"the optimizer took {unseen} steps that Gossip did not see, with no rounds. {REMEDY}")

    def refuse_if_trained(self) -> None:
        """Raise if the weights look trained. Call it only if no step was seen. A few tensors may be set by hand."""
        pairs = zip(map(sample, self._weights), self._samples, strict=True)
        moved = sum(not now.equal(before.to(now.dtype)) for now, before in pairs)
        has_gradients = any(weight.grad is not None for weight in self._weights)
        if moved > len(self._weights) / 2 or (moved and has_gradients):
            raise InputError(
                f"the weights have moved, but Gossip saw no step, so the sites exchanged no round. {REMEDY}. "
                "If you only loaded weights, do so before you make the Gossip"
            )

    def _present_counter(self) -> Tensor | None:
        """PyTorch's optimizers count in a tensor, which a replayed graph advances too. Loading a state replaces it."""
        first_state = next(iter(self._optimizer.state.values()), None)
        counter = first_state.get("step") if isinstance(first_state, dict) else None
        return counter if isinstance(counter, Tensor) and counter.numel() == 1 else None
