"""FLamby's Fed-Heart-Disease at four real sites on this machine, with the step size chosen on training rows.

    python benchmarks/heart.py FOLDER

The folder holds the four `processed.*.data` files of the UCI Heart Disease data set.
"""

import json
import socket
import subprocess
import sys
import tempfile
from pathlib import Path

import pandas as pd
import tomli_w
from sklearn.metrics import accuracy_score, roc_auc_score
from sklearn.model_selection import train_test_split

import thinwire as tw
from thinwire.report import read_results
from thinwire.sites.keys import make_keys

HOSPITALS = ["cleveland", "hungarian", "switzerland", "va"]
DICTIONARY = {
    "age": {"range": [20, 80]},
    "sex": {"categories": [0, 1]},
    "cp": {"categories": [1, 2, 3, 4]},
    "trestbps": {"range": [0, 200]},
    "chol": {"range": [0, 620]},
    "fbs": {"categories": [0, 1]},
    "restecg": {"categories": [0, 1, 2]},
    "thalach": {"range": [60, 210]},
    "exang": {"categories": [0, 1]},
    "oldpeak": {"range": [-3, 7]},
}
STEP_SIZES = {"sweep": [0.03, 0.1, 0.3, 1]}
EXPERIMENT = {
    "steps": 200,
    "data": {
        "source": "{site}-train.csv",
        "test": "{site}-test.csv",
        "label": "disease",
        "classes": 2,
        "dictionary": DICTIONARY,
    },
    "model": {"name": "logistic", "weighting": "size", "metrics": ["auc"]},
    "method": [{"name": name, "batch_size": "full", "lr": STEP_SIZES} for name in ("gnsd", "alone")],
    "report": {"best": "loss"},
}
LEAST_ACCURACY = 0.785
AUC_TOLERANCE = 0.002


def split_as_flamby(raw: Path, folder: Path) -> None:
    """Drop the three columns that are mostly gaps, then the rows with gaps, and hold out a third at each hospital."""
    for hospital in HOSPITALS:
        table = pd.read_csv(raw / f"processed.{hospital}.data", header=None, na_values="?")
        table = table.drop(columns=[10, 11, 12]).dropna()
        table.columns = [*DICTIONARY, "disease"]
        table["disease"] = (table["disease"] > 0).astype(int)
        has_enough_of_both = min(table["disease"].sum(), (1 - table["disease"]).sum()) > 2
        strata = table["disease"] if has_enough_of_both else None
        train, test = train_test_split(table, train_size=0.66, test_size=1 - 0.66, random_state=43, stratify=strata)
        train.to_csv(folder / f"{hospital}-train.csv", index=False)
        test.to_csv(folder / f"{hospital}-test.csv", index=False)
        print(f"{hospital}: {len(train)} training rows and {len(test)} test rows")


def write_ring(folder: Path) -> None:
    sites = []
    for place, name in enumerate(HOSPITALS):
        make_keys(name, folder, days=1)
        with socket.create_server(("127.0.0.1", 0)) as free:
            address = f"127.0.0.1:{free.getsockname()[1]}"
        neighbours = [HOSPITALS[place - 1]]
        sites.append({"name": name, "certificate": f"{name}.crt", "address": address, "neighbours": neighbours})
    (folder / "sites.toml").write_text(tomli_w.dumps({"site": sites}))


def train(folder: Path, experiment: dict) -> None:
    (folder / "heart.toml").write_text(tomli_w.dumps(experiment))
    command = [sys.executable, "-m", "thinwire", "run", "heart.toml", "--sites", "sites.toml", "--no-report"]
    processes = []
    for name in HOSPITALS:
        with (folder / f"{name}.log").open("w") as log:
            site = [*command, "--site", name, "--out", name]
            processes.append(subprocess.Popen(site, cwd=folder, stdout=log, stderr=log))
    for name, status in zip(HOSPITALS, [process.wait() for process in processes], strict=True):
        if status:
            sys.exit((folder / f"{name}.log").read_text())


def test_rows(folder: Path) -> pd.DataFrame:
    return pd.concat(pd.read_csv(folder / f"{hospital}-test.csv") for hospital in HOSPITALS)


def judge(folder: Path) -> bool:
    """Print each site's pooled results beside scikit-learn's on that site's model, and return whether they pass."""
    test = test_rows(folder)
    passes = True
    for hospital in HOSPITALS:
        common, alone = read_results(folder / hospital, best="loss").series.values()
        (pooled,) = common.pooled
        answers = tw.load(folder / hospital).predict(test)
        accuracy = accuracy_score(test["disease"], answers["prediction"].astype(int))
        auc = roc_auc_score(test["disease"], answers["probability_1"])
        print(
            f"{hospital}: {common.label} has the accuracy {pooled['test_accuracy']:.4f} and the AUC "
            f"{pooled['test_auc']:.4f}; scikit-learn finds {accuracy:.4f} and {auc:.4f}"
        )
        passes &= pooled["test_accuracy"] >= LEAST_ACCURACY and abs(pooled["test_auc"] - auc) <= AUC_TOLERANCE
    for series in (common, alone):
        (pooled,) = series.pooled
        on_test_rows = {key: value for key, value in pooled.items() if key.startswith("test_")}
        print(series.label, json.dumps(on_test_rows), f"{series.final('bytes_per_agent'):,.0f} bytes a site")
    return passes


def main() -> None:
    if len(sys.argv) != 2:
        sys.exit(__doc__)
    with tempfile.TemporaryDirectory() as scratch:
        folder = Path(scratch)
        split_as_flamby(Path(sys.argv[1]), folder)
        write_ring(folder)
        train(folder, EXPERIMENT)
        sys.exit(0 if judge(folder) else 1)


if __name__ == "__main__":
    main()
