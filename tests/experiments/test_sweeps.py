import csv
import shutil

import pytest
from support import ROOT, timeless, train_file, write_experiment

from thinwire.errors import InputError
from thinwire.experiments.experiment import load_experiments
from thinwire.report import read_results


def sweep(*values):
    return {"sweep": list(values)}


def test_sweeps_outside_the_methods_make_cases(tmp_path):
    path = write_experiment(tmp_path, data={"agents": sweep(4, 2)}, network={"topology": sweep("ring", "complete")})
    found = load_experiments(path)
    assert list(found) == [f"agents-{n}+topology-{graph}" for n in (4, 2) for graph in ("ring", "complete")]
    assert found["agents-2+topology-ring"].sweep["name"] == "agents=2 topology=ring"
    alone = train_file(path, "data.agents=2", "network.topology=ring")
    assert timeless(train_file(path, case="agents-2+topology-ring").rows) == timeless(alone.rows)


def test_a_key_inside_a_schedule_is_swept(tmp_path):
    path = write_experiment(tmp_path, method=[{"name": "dsgd", "lr": {"value": sweep(0.1, 0.2), "warmup": 10}}])
    methods = load_experiments(path)[""].methods
    assert {method.label: method.lr(5) for method in methods} == {"dsgd lr.value=0.1": 0.05, "dsgd lr.value=0.2": 0.1}


def test_any_values_get_folders_of_their_own_inside_the_output(tmp_path):
    folders = list(load_experiments(write_experiment(tmp_path, title=sweep("../../x", "..\\..\\x", "A", "a", ""))))
    assert len({folder.lower() for folder in folders}) == 5
    assert all(folder.startswith("title") and not set(folder) & set("/\\") for folder in folders)


@pytest.mark.parametrize(
    ("changes", "cause"),
    [
        ({"steps": sweep()}, "write a sweep as steps ="),
        ({"steps": sweep(1, 1)}, "comes twice"),
        ({"steps": sweep(sweep(1), 2)}, "write a sweep as"),
        ({"steps": sweep(*range(1, 1000)), "seed": sweep(*range(1000))}, "999,000 combinations"),
        ({"report": {"best": "optimality_gap"}}, "report.best"),
    ],
)
def test_a_bad_sweep_is_refused(tmp_path, changes, cause):
    with pytest.raises(InputError, match=cause):
        load_experiments(write_experiment(tmp_path, **changes))


def test_runs_of_different_sweeps_never_share_a_folder_unnoticed(cli, tmp_path, no_report):
    path, out = write_experiment(tmp_path), tmp_path / "out"

    def run(agents, *options):
        status, _, errors = cli("run", path, "--out", out, "--set", f"data.agents={agents}", *options)
        return status, errors, sorted(str(file.parent.relative_to(out)) for file in out.rglob("metrics.csv"))

    assert run(2)[::2] == (0, ["."])
    assert run("{sweep=[2, 3]}")[::2] == (2, ["."])
    assert run("{sweep=[2, 3]}", "--overwrite")[::2] == (0, ["agents-2", "agents-3"])
    shutil.copytree(out / "agents-3", out / "mine")
    assert "another sweep's cases: agents-2, agents-3." in run("{sweep=[4, 5]}")[1]
    assert "also holds the cases agents-3," in run("{sweep=[2, 4]}", "--resume")[1]
    assert run("{sweep=[2, 5]}", "--overwrite")[::2] == (0, ["agents-2", "agents-5", "mine"])
    before = (out / "agents-2" / "metrics.csv").read_bytes()
    for unsound in ("{sweep=[2, 10000]}", 10000):
        assert run(unsound, "--overwrite")[::2] == (2, ["agents-2", "agents-5", "mine"])
    assert (out / "agents-2" / "metrics.csv").read_bytes() == before
    assert run(2, "--overwrite")[::2] == (0, [".", "mine"])


def test_the_example_ends_in_one_figure_and_table_of_the_best_settings(cli, tmp_path):
    assert (
        cli("run", ROOT / "examples" / "sweep.toml", "--out", tmp_path, "--set", "steps=4", "--set", "eval_every=4")[0]
        == 0
    )
    rows = list(csv.DictReader((tmp_path / "tables" / "best.csv").read_text().splitlines()))
    methods = ("DoCoM", "CHOCO-SGD", "DSGD")
    assert [(row["case"], row["method"]) for row in rows] == [
        (f"topology={graph}", method) for graph in ("ring", "exponential") for method in methods
    ]
    for row in rows:
        tried = read_results(tmp_path / row["case"].replace("=", "-")).series
        gaps = {label: each.final("optimality_gap") for label, each in tried.items() if label.startswith(row["method"])}
        assert gaps[f"{row['method']} {row['setting']}"] == float(row["optimality_gap"]) == min(gaps.values())
    assert (tmp_path / "figures" / "optimality_gap.png").read_bytes().startswith(b"\x89PNG")
    assert r"\toprule" in (tmp_path / "tables" / "best.tex").read_text()
