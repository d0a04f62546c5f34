"""Reading a classifier's answers from its outputs, which accuracy and the named metrics need.

A user's model does not say whether it is a classifier, or which of its outputs are scores. Its loss shows that: by what
it passes to PyTorch's classification losses, or by how it rates made-up outputs.
"""

from collections.abc import Callable
from contextlib import suppress
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.overrides import TorchFunctionMode

from thinwire.objectives.models import IGNORED_LABEL, Loss, WeightedLoss

BINARY_THRESHOLDS: dict[Callable[..., Tensor], float] = {
    F.binary_cross_entropy_with_logits: 0.0,
    F.binary_cross_entropy: 0.5,
}


class Answers(NamedTuple):
    """A classifier's scores beside the true labels. The methods return an entry for each label that counts."""

    scores: Tensor
    """One for each class, along axis 1. With a `threshold`, one for each label."""
    labels: Tensor
    counted: Tensor
    """Which labels count, as the loss may ignore some."""
    threshold: float | None = None
    """For a binary classifier, the score above which it answers class 1: 0 for a logit, or 1/2 for a probability."""

    @property
    def classes(self) -> int:
        return self.scores.shape[1] if self.threshold is None else 2

    def predicted(self) -> Tensor:
        """Return the classes that the model names."""
        classes = self.scores.argmax(1) if self.threshold is None else self.scores > self.threshold
        return classes[self.counted].long()

    def actual(self) -> Tensor:
        """Return the true classes."""
        classes = self.labels if self.threshold is None else self.labels > 0.5
        return classes[self.counted].long()

    def ranking(self) -> Tensor:
        """Return a column for each class, which rises with its probability. Of two classes, only the second has one."""
        if self.threshold is not None:
            return self.scores[self.counted].double()[:, None]
        scores = self._class_scores()
        if self.classes == 2:
            return scores[:, 1:] - scores[:, :1]
        return scores.log_softmax(1)

    def probabilities(self) -> Tensor:
        """Return a column of probabilities for each class."""
        if self.threshold is None:
            return self._class_scores().softmax(1)
        score = self.ranking()
        if self.threshold == 0:
            return torch.hstack([-score, score]).sigmoid()
        return torch.hstack([1 - score, score])

    def of_rows(self, rows: slice) -> "Answers":
        return Answers(self.scores[rows], self.labels[rows], self.counted[rows], self.threshold)

    def _class_scores(self) -> Tensor:
        return self.scores.movedim(1, -1)[self.counted].double()


class LossCall(NamedTuple):
    """The arguments of one call of a PyTorch classification loss."""

    scores: Tensor
    labels: Tensor
    ignored_label: int
    threshold: float | None
    """Set for a binary loss."""
    is_unreduced: bool
    """Whether it returned a loss for each label, some of which the caller may go on to mask."""

    @property
    def has_class_axis(self) -> bool:
        return self.threshold is None and self.scores.dim() > 1


class WatchedLoss(TorchFunctionMode):
    """Inside its `with` block, notes the calls of PyTorch's classification losses, and checks their labels.

    So it sees the scores and labels after any reshaping or shifting that a user's loss does first.
    """

    def __init__(self) -> None:
        self.calls: list[LossCall] = []

    def __torch_function__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        has_class_numbers = function in (F.cross_entropy, F.nll_loss) and not args[1].is_floating_point()
        if has_class_numbers or function in BINARY_THRESHOLDS:
            call = LossCall(
                scores=args[0].detach(),
                labels=args[1],
                ignored_label=kwargs.get("ignore_index", IGNORED_LABEL),
                threshold=BINARY_THRESHOLDS.get(function),
                is_unreduced=kwargs["reduction"] == "none",
            )
            self.calls.append(call)
            if call.has_class_axis:
                _require_labels_in_range(call)  # on a GPU, PyTorch's own check ends the process
        return function(*args, **kwargs)


def read_answers(loss: Loss, output: Any, targets: Any, calls: list[LossCall] | None = None) -> Answers | None:
    """Return the answers in a model's output, or None if a right answer has no known meaning.

    Args:
        calls: what `WatchedLoss` noted, if the loss has already run on this output.
    """
    if isinstance(loss, WeightedLoss):
        loss = loss.plain
    if calls is None:
        with WatchedLoss() as watched:
            loss(output, targets)
        calls = watched.calls

    only_call = calls[0] if len(calls) == 1 else None
    if only_call and only_call.is_unreduced and not _has_one_label_per_row(targets):
        return None  # the loss may go on to mask some labels, in a way of its own
    if only_call and only_call.has_class_axis:
        return Answers(only_call.scores, only_call.labels, only_call.labels != only_call.ignored_label)

    scores = getattr(output, "logits", output)
    are_labels = isinstance(scores, Tensor) and isinstance(targets, Tensor) and not targets.is_floating_point()
    if are_labels and scores.dim() == 2 and scores.shape[1] > 1 and targets.shape == scores.shape[:1]:
        ignored_label = calls[0].ignored_label if calls else IGNORED_LABEL
        counted = (targets >= 0) & (targets < scores.shape[1]) & (targets != ignored_label)
        are_named_logits = scores is not output
        if not counted.any() or are_named_logits or _rewards_the_label(loss, scores[counted], targets[counted]):
            return Answers(scores, targets, counted)
        return None

    if only_call and only_call.threshold is not None:
        return Answers(only_call.scores, only_call.labels, only_call.labels >= 0, only_call.threshold)
    if are_labels and scores.numel() == targets.numel():
        threshold = _find_threshold(loss, scores, targets)
        if threshold is not None:
            counted = torch.ones_like(targets, dtype=torch.bool)
            return Answers(scores.reshape(targets.shape), targets, counted, threshold)
    return None


def _has_one_label_per_row(targets: Any) -> bool:
    return isinstance(targets, Tensor) and targets.numel() == len(targets)


def _require_labels_in_range(call: LossCall) -> None:
    classes = call.scores.shape[1]
    is_outside = (call.labels < 0) | (call.labels >= classes)
    wrong = call.labels[is_outside & (call.labels != call.ignored_label)]
    if len(wrong):
        raise IndexError(f"the label {int(wrong[0])} is not among the model's classes, which are 0 to {classes - 1}")


def _rewards_the_label(loss: Loss, scores: Tensor, labels: Tensor) -> bool:
    """Whether the loss is lower for outputs that peak at the label. If not, they may be an embedding, say."""
    labels = labels[:8].repeat(2)
    right = 0.1 + 0.8 * F.one_hot(labels.long(), scores.shape[1]).to(scores.dtype)  # valid as probabilities too
    wrong = right.roll(1, 1)
    with suppress(Exception):
        return bool(loss(right, labels) < loss(wrong, labels) - 1e-4)
    return False


def _find_threshold(loss: Loss, scores: Tensor, labels: Tensor) -> float | None:
    """Return the score that a binary loss finds equally good for both labels: 0 for a margin, 1/2 for a probability."""
    present = set(labels.unique().tolist())
    for negative_label in (0, -1):
        if not present <= {negative_label, 1}:
            continue
        for threshold in (0.0, 0.5):
            with suppress(Exception):
                if_negative = loss(torch.full_like(scores, threshold), torch.full_like(labels, negative_label))
                if_positive = loss(torch.full_like(scores, threshold), torch.full_like(labels, 1))
                if if_negative.isfinite() and torch.isclose(if_negative, if_positive):
                    return threshold
    return None
