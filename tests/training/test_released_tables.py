"""A run that version 0.2.0 began keeps the categories, fill and scaling that it was trained with."""

import json
import shutil
from pathlib import Path

import pandas as pd
import pytest
from scipy import sparse
from support import train_file

import thinwire as tw
from thinwire.data import FIRST_RULES, DataSettings, Schema, load_data
from thinwire.report import read_results
from thinwire.report.reading import model_file
from thinwire.store.migrations.headers import upgrade_schema
from thinwire.store.models import SavedModel
from thinwire.testing.processes import require_same_metrics

TABLES = Path(__file__).with_name("format-2-tables")
EXPERIMENT = TABLES / "experiment.toml"
LOGS = json.loads((TABLES / "logs.json").read_text())


def test_it_resumes_twice_to_the_released_numbers_from_its_checkpoints_alone(tmp_path):
    shutil.copytree(TABLES / "out", tmp_path / "unbroken")
    shutil.copy(TABLES / "unbroken.csv", tmp_path / "unbroken" / "metrics.csv")
    shutil.copytree(TABLES / "out" / "checkpoints", tmp_path / "out" / "checkpoints")
    for steps in (15, 20):
        train_file(EXPERIMENT, f"steps={steps}", out=tmp_path / "out", resume=True)
    require_same_metrics(read_results(tmp_path / "unbroken").rows, read_results(tmp_path / "out").rows, "resumed")
    assert SavedModel.read(model_file(tmp_path / "out")).schema == SavedModel.read(model_file(TABLES / "out")).schema


@pytest.mark.parametrize("options", [{"overwrite": True}, {"resume": True}], ids=str)
def test_a_new_run_follows_todays_rules(tmp_path, options):
    if "overwrite" in options:
        shutil.copytree(TABLES / "out", tmp_path / "out")
    with pytest.raises(tw.InputError, match=r"no site has a column that data\.ignore names"):
        train_file(EXPERIMENT, out=tmp_path / "out", **options)


def test_a_run_that_starts_from_its_model_follows_todays_rules_and_resumes(tmp_path):
    for name in ("experiment.toml", "site-0.csv", "site-1.csv"):
        shutil.copy(TABLES / name, tmp_path)
    keys = "data.agents=2", "data.ignore=[]", f"model.init='{TABLES / 'out'}'"
    for steps in (2, 4):
        train_file(tmp_path / "experiment.toml", f"steps={steps}", *keys, out=tmp_path / "out", resume=True)
    schema = SavedModel.read(model_file(tmp_path / "out")).schema
    assert schema.rules == 2
    assert schema.means_the_same(SavedModel.read(model_file(TABLES / "out")).schema)


def test_its_model_predicts_as_before():
    rows = pd.concat(pd.read_csv(TABLES / f"site-{agent}.csv", dtype=str) for agent in range(3))
    predictor = tw.load(TABLES / "out")
    released = pd.read_csv(TABLES / "answers.csv")["probability_yes"]
    assert predictor.predict(rows)["probability_yes"].tolist() == pytest.approx(released.tolist(), rel=1e-12)
    with pytest.raises(tw.InputError, match="no training row had the category 'south'"):
        predictor.predict(rows.assign(ward="south"))


@pytest.mark.parametrize("case", LOGS)
def test_every_message_of_its_start_at_sites_is_played_back_in_its_place(case):
    """`logs.json` has what two sites gathered under version 0.2.0, and what the second then trained with."""
    released = LOGS[case]
    log = iter(released["log"])
    settings = DataSettings(**released["data"])
    data = load_data(settings, TABLES, 0, lambda _: range(1, 2), lambda _: next(log), ["a", "b"], rules=FIRST_RULES)
    assert list(log) == []
    assert data.schema == Schema.from_json(upgrade_schema(released["schema"]))
    first_row = sparse.csr_array(data.train.inputs).toarray()[0]
    assert first_row.tolist() == released["first row of b"]
