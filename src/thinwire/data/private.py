"""What changes about loading data under privacy.

Nothing that is sent before training may depend on a row. So the settings must say all that the sites would otherwise
tell each other, and an odd row must change neither a count nor whether its file is accepted:

| A row with | Is |
|---|---|
| a gap in an input, or a category that the dictionary lacks | kept, and that input is filled |
| a number outside its range | kept, and clipped |
| no label, or one that `data.classes` lacks | never trained on, but still counted |

A file in which most rows are odd is refused all the same, as that is a mistake in the file or in the settings.
"""

from collections.abc import Iterable
from dataclasses import replace

import numpy as np

from thinwire.data.dictionary import entries_for
from thinwire.data.labels import has_stated_class, stated_classes
from thinwire.data.notes import note_own
from thinwire.data.samples import Samples
from thinwire.data.settings import DataSettings
from thinwire.errors import InputError


def settings_for(settings: DataSettings) -> DataSettings:
    """Return the settings as a private experiment uses them, and as its model is saved with them."""
    _require_no_statistics(settings)
    return with_gaps_filled(settings.under_privacy())


def with_gaps_filled(settings: DataSettings) -> DataSettings:
    """Return the settings with `missing = "fill"` if they describe a table."""
    if not settings.dictionary:
        return settings
    return settings.model_copy(update={"missing": "fill"})


def _require_no_statistics(settings: DataSettings) -> None:
    """Refuse the settings that would measure the rows."""
    if settings.standardize:
        raise InputError(
            "under privacy, data.standardize would give away the rows' means and variances. Remove it, and give each "
            "column its range in data.dictionary"
        )
    if "missing" in settings.model_fields_set and settings.missing != "fill":
        raise InputError(
            f'under privacy, data.missing = "{settings.missing}" would show whether a row has a gap. Remove it, and '
            "gaps are filled"
        )


def require_stated_classes(settings: DataSettings) -> None:
    if settings.task == "classification" and not settings.classes:
        raise InputError(
            'under privacy, no site may say which labels it has. State them, as in data.classes = ["no", "yes"]'
        )


def require_described_columns(inputs: Iterable[str], settings: DataSettings, origin: str) -> None:
    """Refuse a table unless the dictionary gives the range or the categories of each of its inputs."""
    names = list(inputs)
    entries = entries_for(names, settings.dictionary)
    if lacking := [name for name in names if name not in entries or not entries[name].is_complete]:
        raise InputError(
            f"{origin}: under privacy every column needs its range or its categories in data.dictionary, which lacks "
            f"them for {', '.join(map(repr, lacking))}. Add them from what is publicly known, or use data.ignore"
        )


def require_stated_width(settings: DataSettings, origin: str) -> None:
    if settings.features is None or settings.index_base is None:
        raise InputError(
            f"{origin}: under privacy, no site may say which features it has. State data.features and data.index_base"
        )


def without_unknown_labels(samples: Samples, settings: DataSettings) -> Samples:
    """Leave out the rows whose label is none of the stated classes. They stay in the file's count."""
    classes = stated_classes(settings)
    if not classes or settings.task != "classification":
        return samples
    is_known = has_stated_class(samples, classes)
    unknown = int((~is_known).sum())
    if not unknown or unknown > len(samples) / 2:  # the encoder refuses so many, and names one
        return samples
    note_own(
        f"{samples.origin}: {unknown:,} of {len(samples):,} rows have a label that data.classes lacks, and are not "
        f"used. The first is at {samples.where(int(is_known.argmin()))}"
    )
    is_kept = samples.kept_rows.copy()
    is_kept[is_kept] = is_known
    rows = np.flatnonzero(is_known)
    return replace(samples.take(rows), is_kept=is_kept)
