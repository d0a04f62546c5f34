"""The settings that all of a job's runs share."""

from typing import Annotated, Any, Literal, Self

import torch
from pydantic import Field, StrictBool, StrictInt, field_validator, model_validator

from thinwire.errors import InputError, unknown
from thinwire.methods.base import Count
from thinwire.privacy.settings import Privacy
from thinwire.report import Target
from thinwire.settings import Settings

WORST = ("loss", "grad_norm", "accuracy", "test_accuracy")
Seed = Annotated[StrictInt, Field(ge=0, lt=2**63)]
Timeout = Annotated[float, Field(gt=0, le=1e6)]


class RunSettings(Settings):
    """The top-level keys of an experiment file, and the keyword arguments of `thinwire.run`."""

    steps: Count
    seed: Seed | None = Field(default=None, exclude=True)
    seeds: tuple[Seed, ...] = Field(default=(0,), min_length=1)
    eval_every: Count | None = None
    checkpoint_every: Annotated[StrictInt, Field(ge=0)] | None = None
    dtype: Literal["float32", "float64"] | None = None
    device: str = "cpu"
    sampling: Literal["random", "cyclic"] = "random"
    worst_agent: tuple[str, ...] = ()
    mean_model: bool = True
    average_gradient: bool = False
    stop_at: str | None = None
    output: Literal["last", "random"] = "last"
    pool: StrictBool = True
    timeout: Timeout = 300.0
    privacy: Privacy | None = None

    def interval(self, steps: int) -> int:
        """Return the steps between evaluations, in a run of this length."""
        return self.eval_every or max(1, steps // 20)

    @model_validator(mode="before")
    @classmethod
    def _one_seed_or_several(cls, settings: dict[str, Any]) -> dict[str, Any]:
        if settings.get("seed") is None:
            return settings
        if "seeds" in settings:
            raise InputError("seed and seeds are both given. Remove one")
        return {**settings, "seeds": [settings["seed"]]}

    @model_validator(mode="before")
    @classmethod
    def _privacy_pools_nothing_unasked(cls, settings: dict[str, Any]) -> dict[str, Any]:
        return {"pool": False} | settings if settings.get("privacy") is not None else settings

    @model_validator(mode="after")
    def _fit_for_privacy(self) -> Self:
        if self.privacy and self.sampling == "cyclic":
            raise InputError('under privacy each batch is a secret random sample. Remove sampling = "cyclic"')
        if self.privacy and self.stop_at:
            raise InputError("under privacy, stop_at would let a metric without noise decide on the model. Remove it")
        return self

    @field_validator("privacy", mode="before")
    @classmethod
    def _privacy_from_table(cls, given: Any) -> Any:
        if isinstance(given, dict):
            return Privacy(**given)
        if not isinstance(given, Privacy | None):
            raise InputError(f"give a table with epsilon, or in Python thinwire.Privacy(epsilon=1), not {given!r}")
        return given

    @field_validator("seeds")
    @classmethod
    def _distinct(cls, seeds: tuple[int, ...]) -> tuple[int, ...]:
        if len(set(seeds)) < len(seeds):
            raise InputError(f"a seed comes twice in {list(seeds)}")
        return seeds

    @field_validator("stop_at")
    @classmethod
    def _readable_target(cls, text: str | None) -> str | None:
        return text and str(Target.parse(text))

    @field_validator("dtype", mode="before")
    @classmethod
    def _dtype_by_name(cls, dtype: Any) -> Any:
        return str(dtype).removeprefix("torch.") if isinstance(dtype, torch.dtype) else dtype

    @field_validator("device", mode="before")
    @classmethod
    def _known_device(cls, device: Any) -> str:
        kind, _, index = str(device).lower().partition(":")
        if kind not in ("cpu", "cuda") or (index and not index.isdecimal()):
            raise unknown("device", str(device), ["cpu", "cuda", "cuda:N"])
        return str(device).lower()

    @field_validator("worst_agent", mode="before")
    @classmethod
    def _worst_columns(cls, given: Any) -> tuple[str, ...]:
        if isinstance(given, bool):
            return WORST if given else ()
        listed = given if isinstance(given, list | tuple) else [given]
        names = [str(name).lower().removeprefix("worst_") for name in listed]
        for name in names:
            if name not in WORST:
                raise unknown("metric", name, WORST)
        return tuple(name for name in WORST if name in names)
