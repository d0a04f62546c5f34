import json
import sys

import pytest
from safetensors import safe_open
from support import ROOT, finish, timeless, train_file, write_experiment

import thinwire as tw
from thinwire.experiments.experiment import load_experiments
from thinwire.experiments.jobs import _graph


def methods(path, *assignments):
    return load_experiments(path, assignments)[""].methods


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_a_file_from_windows_in_another_letter_case_gives_the_same_run(tmp_path, encoding):
    path = write_experiment(tmp_path, dtype="float64", sampling="cyclic", model={"init": "unit"}, worst_agent=["loss"])
    expected, text = train_file(path).rows, path.read_text()
    for word in ("docom", "ring", "logistic", "top-k", "float64", "cyclic", "unit", '"loss"', "[data]", "eval_every"):
        text = text.replace(word, word.upper())
    path.write_bytes(text.replace("\n", "\r\n").encode(encoding))
    assert timeless(train_file(path).rows) == timeless(expected)


def test_sweeps_multiply_and_name_their_values(tmp_path):
    method = {"name": "docom", "label": "D", "lr": {"sweep": [0.01, 0.1]}, "compressor": {"sweep": ["sign", "none"]}}
    swept = methods(write_experiment(tmp_path, method=[method]))
    assert [each.label for each in swept] == [
        f"D lr={lr} compressor={c}" for lr in (0.01, 0.1) for c in ("sign", "none")
    ]
    assert (swept[2].lr.value, str(swept[2].compressor)) == (0.1, "sign")


def test_set_reaches_all_methods_or_one(tmp_path):
    path = write_experiment(tmp_path, method=[{"name": "dsgd", "lr": 1}, {"name": "beer", "label": "B 0.5", "lr": 1}])
    assert [method.lr.value for method in methods(path, "method.lr=2")] == [2, 2]
    assert [method.lr.value for method in methods(path, "method.0.lr=2", "method.B 0.5.lr=3")] == [2, 3]
    assert methods(path, "method.dsgd.lr.warmup=4")[0].lr(1) == 0.25
    with pytest.raises(tw.InputError, match="KEY=VALUE"):
        methods(path, "steps")


def test_cases_lie_over_the_file_and_under_set(tmp_path):
    path = write_experiment(tmp_path, case=[{"name": "few", "data": {"agents": 2}}, {"name": "long", "steps": 99}])
    found = {name: (e.data.agents, e.settings.steps) for name, e in load_experiments(path).items()}
    assert found == {"few": (2, 20), "long": (5, 99)}
    assert load_experiments(path, ["steps=7"], ["long"])["long"].settings.steps == 7
    with pytest.raises(tw.InputError, match="its own name"):
        load_experiments(write_experiment(tmp_path, case=[{"name": "../up"}]))


def test_the_seed_drives_the_start_and_the_partition_unless_data_pins_it(tmp_path):
    def first_rows(*assignments):
        rows = train_file(write_experiment(tmp_path, steps=1, seeds=[0, 1]), *assignments).rows
        return len({row["grad_norm"] for row in rows if row["step"] == 0})

    assert [first_rows(), first_rows("data.seed=3"), first_rows("data.seed=3", "model.name=mlp")] == [2, 1, 2]


def test_a_users_model_loss_and_data_from_python_files(tmp_path):
    (tmp_path / "mine.py").write_text(
        "import torch\n"
        "def model(shape, classes): return torch.nn.Linear(shape[0], classes)\n"
        "def loss(output, target): return (output[:, 0] - target).abs().mean()\n"
        "def data(agent):\n"
        "    x = torch.linspace(agent, agent + 1, 20)[:, None]\n"
        "    return torch.utils.data.TensorDataset(x, 2 * x[:, 0] - 1)\n"
    )
    data, model = {"source": "mine.py:data", "agents": 2, "task": "regression"}, {"name": "mine.py:model", "l2": 0.0}
    path = write_experiment(
        tmp_path, steps=600, eval_every=600, data=data, model=model, method=[{"name": "gnsd", "lr": 0.05}]
    )
    squared, absolute = train_file(path), train_file(path, "model.loss=mine.py:loss", "steps=1")
    assert (squared.models[0].weight.item(), squared.models[0].bias.item()) == pytest.approx((2, -1), abs=0.01)
    assert (squared.rows[0]["accuracy"], squared.rows[0]["loss"] != absolute.rows[0]["loss"]) == (None, True)
    with pytest.raises(tw.InputError, match="1,000,000,000,000 agents"):
        train_file(path, "data.agents=1_000_000_000_000")


def test_the_model_is_saved_with_its_classes_columns_and_scaling(tmp_path):
    (tmp_path / "rows.csv").write_text("size,label\n1,no\n3,yes\n")
    train_file(
        write_experiment(tmp_path, data={"source": "rows.csv", "agents": 1, "standardize": True}),
        "method.compressor=none",
        out=tmp_path / "out",
    )
    with safe_open(tmp_path / "out" / "models" / "1-docom-seed-0.safetensors", "pt") as file:
        schema = json.loads(file.metadata()["schema"])
    assert [schema[key] for key in ("classes", "columns", "mean", "scale")] == [["no", "yes"], ["size"], [2], [1]]


def test_a_published_table_trains_and_its_fill_is_saved(tmp_path):
    (tmp_path / "rows.data").write_text("1, No\n?, Yes.\n3, Yes\n")
    data = {"source": "rows.data", "agents": 1, "columns": ["size", "label"], "missing": "fill"}
    path = write_experiment(tmp_path, data=data | {"label_map": {"Yes.": "Yes"}})
    train_file(path, "method.compressor=none", out=tmp_path / "out")
    with safe_open(tmp_path / "out" / "models" / "1-docom-seed-0.safetensors", "pt") as file:
        schema = json.loads(file.metadata()["schema"])
    assert (schema["classes"], schema["fill"]) == (["No", "Yes"], {"size": 2})


def test_a_graphs_named_nodes_are_the_tables_sites(tmp_path):
    (tmp_path / "links.csv").write_text("source,target\nEast,West\nNorth,West\n")
    path = write_experiment(
        tmp_path, data={"source": "rows.csv", "site": "site", "partition": "by-user"}, network={"topology": "links.csv"}
    )
    experiment = load_experiments(path)[""]
    assert _graph(experiment, 3, 0, ("West", "North", "East")).links.tolist() == [[0, 1], [0, 2]]
    with pytest.raises(tw.InputError, match="do not hold one named site each"):
        _graph(experiment, 3, 0, ("West", "North", "East", "South"))


@pytest.mark.parametrize("path", sorted((ROOT / "examples").glob("*.toml")), ids=lambda path: path.name)
def test_the_examples_are_valid(path):
    assert all(experiment.methods for experiment in load_experiments(path).values())


@pytest.mark.slow
def test_the_own_parts_example_keeps_the_contract(new_interpreters):
    assert "Both keep the contract" in finish([sys.executable, ROOT / "examples" / "own_parts.py"])
