"""What a classifier answers, where the loss shows how to read its outputs."""

from collections.abc import Callable
from contextlib import suppress
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.overrides import TorchFunctionMode

from thinwire.objectives.models import Loss, WeightedLoss

THRESHOLDS: dict[Callable[..., Tensor], float] = {F.binary_cross_entropy_with_logits: 0.0, F.binary_cross_entropy: 0.5}


class Call(NamedTuple):
    scores: Tensor
    labels: Tensor
    ignored: int
    threshold: float | None
    """Set for a binary loss."""
    may_be_masked: bool


class WatchedLoss(TorchFunctionMode):
    """Notes what a loss hands to PyTorch's classification losses, after any reshaping or shifting of its own."""

    def __init__(self) -> None:
        self.calls: list[Call] = []

    def __torch_function__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if function in THRESHOLDS or (function in (F.cross_entropy, F.nll_loss) and not args[1].is_floating_point()):
            ignored, may_be_masked = kwargs.get("ignore_index", -100), kwargs["reduction"] == "none"
            call = Call(args[0].detach(), args[1], ignored, THRESHOLDS.get(function), may_be_masked)
            self.calls.append(call)
            if call.threshold is None and call.scores.dim() > 1:
                _require_in_range(call)  # on a GPU, PyTorch's own check ends the process
        return function(*args, **kwargs)


class Answers(NamedTuple):
    scores: Tensor
    """One for each class, along axis 1. With a `threshold` one for each label, which above it stands for class 1."""
    labels: Tensor
    counted: Tensor
    threshold: float | None = None

    @property
    def classes(self) -> int:
        return self.scores.shape[1] if self.threshold is None else 2

    def predicted(self) -> Tensor:
        """The class that the model names, for each label that counts."""
        return (self.scores.argmax(1) if self.threshold is None else self.scores > self.threshold)[self.counted].long()

    def actual(self) -> Tensor:
        return (self.labels if self.threshold is None else self.labels > 0.5)[self.counted].long()

    def ranking(self) -> Tensor:
        """`[labels, classes]`, rising with each class's probability. Of two classes, only the second has a column."""
        if self.threshold is not None:
            return self.scores[self.counted].double()[:, None]
        scores = self.scores.movedim(1, -1)[self.counted].double()
        return scores[:, 1:] - scores[:, :1] if self.classes == 2 else scores.log_softmax(1)

    def probabilities(self) -> Tensor:
        if self.threshold is None:
            return self.scores.movedim(1, -1)[self.counted].double().softmax(1)
        score = self.ranking()
        return torch.hstack([1 - score, score]) if self.threshold else torch.hstack([-score, score]).sigmoid()

    def of_rows(self, rows: slice) -> "Answers":
        return Answers(self.scores[rows], self.labels[rows], self.counted[rows], self.threshold)


def read_answers(loss: Loss, output: Any, targets: Any, calls: list[Call] | None = None) -> Answers | None:
    """None if a right answer has no known meaning. `calls` are those of the loss on this output, if it has run."""
    loss = loss.plain if isinstance(loss, WeightedLoss) else loss
    if calls is None:
        with WatchedLoss() as watched:
            loss(output, targets)
        calls = watched.calls
    call = calls[0] if len(calls) == 1 else None
    if call and call.may_be_masked and not (isinstance(targets, Tensor) and targets.numel() == len(targets)):
        return None  # the loss may go on to mask some, in a way of its own
    if call and call.threshold is None and call.scores.dim() > 1:
        return Answers(call.scores, call.labels, call.labels != call.ignored)
    scores = getattr(output, "logits", output)
    are_labels = isinstance(scores, Tensor) and isinstance(targets, Tensor) and not targets.is_floating_point()
    if are_labels and scores.dim() == 2 and scores.shape[1] > 1 and targets.shape == scores.shape[:1]:
        counts = (targets >= 0) & (targets < scores.shape[1]) & (targets != (calls[0].ignored if calls else -100))
        if not counts.any() or scores is not output or _rewards_the_label(loss, scores[counts], targets[counts]):
            return Answers(scores, targets, counts)
    elif call and call.threshold is not None:
        return Answers(call.scores, call.labels, call.labels >= 0, call.threshold)
    elif are_labels and scores.numel() == targets.numel() and (point := _even_point(loss, scores, targets)) is not None:
        return Answers(scores.reshape(targets.shape), targets, torch.ones_like(targets, dtype=torch.bool), point)
    return None


def _require_in_range(call: Call) -> None:
    classes, labels = call.scores.shape[1], call.labels
    wrong = labels[((labels < 0) | (labels >= classes)) & (labels != call.ignored)]
    if len(wrong):
        raise IndexError(f"the label {int(wrong[0])} is not among the model's classes, which are 0 to {classes - 1}")


def _rewards_the_label(loss: Loss, scores: Tensor, labels: Tensor) -> bool:
    """Whether the outputs are scores of classes, and not an embedding, say."""
    labels = labels[:8].repeat(2)
    right = 0.1 + 0.8 * F.one_hot(labels.long(), scores.shape[1]).to(scores.dtype)  # valid as probabilities too
    with suppress(Exception):
        return bool(loss(right, labels) < loss(right.roll(1, 1), labels) - 1e-4)
    return False


def _even_point(loss: Loss, scores: Tensor, labels: Tensor) -> float | None:
    """The score that a binary loss finds equally good for both labels: 0 for a margin, or 1/2 for a probability."""
    present = set(labels.unique().tolist())
    for negative in (negative for negative in (0, -1) if present <= {negative, 1}):
        for point in (0.0, 0.5):
            with suppress(Exception):
                low, high = (
                    loss(torch.full_like(scores, point), torch.full_like(labels, label)) for label in (negative, 1)
                )
                if low.isfinite() and torch.isclose(low, high):
                    return point
    return None
