"""Times `load_data` against `pandas.read_csv` on generated tables of 200,000 rows by 50 columns.

Run `python benchmarks/tables.py`, or name the tables to time.
"""

import csv
import sys
import tempfile
from pathlib import Path

import numpy as np
import pandas as pd
from measure import median_seconds

from thinwire.data import DataSettings, load_data

ROWS, COLUMNS = 200_000, 50


def make_tables():
    """Each table's frame, the options with which pandas writes and reads it, and its `[data]` keys."""
    rng = np.random.default_rng(0)
    inputs = pd.DataFrame(rng.normal(size=(ROWS, COLUMNS - 1)).round(6)).add_prefix("x")
    numbers = inputs.assign(label=rng.integers(2, size=ROWS))
    towns = {name: rng.choice(["Zürich", "Malmö", "Oslo", "Porto, Norte"], ROWS) for name in inputs.columns[:10]}
    mixed = inputs.assign(**towns, label=rng.choice(["ill", "well"], ROWS))
    gaps = inputs.mask(rng.random(inputs.shape) < 0.02).assign(label=numbers["label"])
    return {
        "numbers": (numbers, {}, {}),
        "whole-numbers": ((100 * inputs).astype(int).assign(label=numbers["label"]), {}, {}),
        "categories": (mixed, {}, {}),
        "all-quoted": (mixed, {"quoting": csv.QUOTE_ALL}, {}),
        "decimal-commas": (numbers, {"sep": ";", "decimal": ","}, {}),
        "gaps-filled": (gaps, {}, {"missing": "fill"}),
    }


def compare(frame, options, keys):
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder) / "table.csv"
        frame.to_csv(path, index=False, **options)
        settings = DataSettings(source=path.name, label="label", agents=10, **keys)
        ours = median_seconds(lambda: load_data(settings, path.parent, 0), repeats=3)
        return ours, median_seconds(lambda: pd.read_csv(path, **options), repeats=3)


if __name__ == "__main__":
    tables = make_tables()
    print("| Table | thinwire | pandas | Ratio |\n|---|---|---|---|")
    for name in sys.argv[1:] or tables:
        ours, theirs = compare(*tables[name])
        print(f"| {name} | {ours:.2f} s | {theirs:.2f} s | {ours / theirs:.1f} |", flush=True)
