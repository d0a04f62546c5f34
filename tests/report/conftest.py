import csv
import json

import pytest


@pytest.fixture
def write_folder(tmp_path):
    """Write a results folder from {label: [one list of metric dicts per seed]}, with costs that grow by the step."""

    def write(methods, name="run", **summary):
        rows = [
            {"method": "'" + label if label[0] in "=+-@'\t\r" else label, "seed": seed, **costs(100 * index), **point}
            for label, seeds in methods.items()
            for seed, points in enumerate(seeds)
            for index, point in enumerate(points)
        ]
        folder = tmp_path / name
        folder.mkdir(parents=True)
        with (folder / "metrics.csv").open("w", encoding="utf-8", newline="") as file:
            writer = csv.DictWriter(file, dict.fromkeys(["method", "seed", "step", *(k for row in rows for k in row)]))
            writer.writeheader()
            writer.writerows(rows)
        described = {
            label: {"name": "docom", "runs": [{"seed": seed, "status": "finished"} for seed in range(len(seeds))]}
            for label, seeds in methods.items()
        }
        for label, about in summary.pop("about", {}).items():
            described[label].update(about)
        (folder / "summary.json").write_text(json.dumps({"format": 1, "methods": described, **summary}))
        return folder

    return write


def costs(step):
    return {
        "step": step,
        "bytes_per_agent": 10_000 * step,
        "samples_per_agent": 16 * step,
        "seconds": step / 100,
        "rounds": 2 * step,
    }
