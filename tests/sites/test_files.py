"""Keys, the sites file, and each site's own table."""

import json
import stat

import pytest
import torch
from safetensors import safe_open
from sites.setting import LINE, RING, results, saved_model, train_site, write_sites
from support import write_experiment

import thinwire as tw
from thinwire.sites.keys import make_keys
from thinwire.sites.roster import Roster

MODEL = "models/1-docom-seed-0.safetensors"


def test_keygen_keeps_the_key_private_and_never_replaces_one(cli, tmp_path):
    assert cli("keygen", "north", "--out", tmp_path)[0] == 0
    key = (tmp_path / "north.key").read_bytes()
    assert stat.S_IMODE((tmp_path / "north.key").stat().st_mode) == 0o600
    assert "PRIVATE" not in (tmp_path / "north.crt").read_text()
    status, _, errors = cli("keygen", "north", "--out", tmp_path)
    assert (status, (tmp_path / "north.key").read_bytes()) == (2, key)
    assert "exists" in errors
    assert cli("keygen", "../north", "--out", tmp_path)[0] == 2


def expire(keys):
    for path in keys.glob("a.*"):
        path.unlink()
    make_keys("a", keys, days=-1)


@pytest.mark.parametrize(
    ("spoil", "words"),
    [
        (lambda keys: (keys / "a.key").chmod(0o640), "others can read"),
        (lambda keys: (keys / "a.key").chmod(0o604), "others can read"),
        (lambda keys: (keys / "a.key").unlink(), "key is not at"),
        (lambda keys: (keys / "b.key").replace(keys / "a.key"), "not the key of this site's certificate"),
        (lambda keys: (keys / "a.key").write_text("key"), "a.key is damaged"),
        (lambda keys: (keys / "b.crt").write_text("certificate"), "b.crt is damaged"),
        (lambda keys: (keys / "b.crt").unlink(), "b's certificate is not at"),
        (lambda keys: (keys / "b.key").replace(keys / "b.crt"), "holds a private key"),
        (lambda keys: (keys / "b.crt").write_bytes((keys / "a.crt").read_bytes()), "the same certificate"),
        (expire, "expired on"),
    ],
)
def test_bad_keys_are_named(tmp_path, spoil, words):
    path = write_sites(tmp_path, LINE)
    spoil(tmp_path / "keys")
    with pytest.raises(tw.InputError, match=words):
        tw.Site(path, "a")


def test_a_site_needs_only_its_neighbours_certificates_however_they_were_saved(tmp_path):
    path = write_sites(tmp_path, LINE)
    before = Roster(path).neighbours("a")
    for name in ("b.key", "c.key", "c.crt"):
        (tmp_path / "keys" / name).unlink()
    for file in (path, tmp_path / "keys" / "b.crt"):
        file.write_text(file.read_text(), "utf-8-sig", newline="\r\n")
    assert Roster(path).neighbours("a") == before
    assert tw.Site(path, "a").agents == 3


@pytest.mark.parametrize(
    ("old", "new", "words"),
    [
        ('name = "c"', 'name = "A"', "'A' is taken"),
        ('name = "c"', 'name = "../c"', "a site's name has"),
        ('name = "c"', 'name = "c"\nport = 1', "port"),
        ('    "b",', '    "d",', "unknown neighbour 'd'"),
        ('    "b",', '    "c",', "names itself"),
        ('    "a",', "", "no path of links leads from b to a"),
        ('address = "127.0.0.1:7400"', "", "One must listen"),
        ("127.0.0.1:7400", "127.0.0.1", "a host and a port"),
        ("127.0.0.1:7400", "unix:/run/x:1", "a host and a port"),
        ("127.0.0.1:7400", "127.0.0.1:70000", "a host and a port"),
        ('[[site]]\nname = "a"', 'format = 2\n[[site]]\nname = "a"', "needs a newer thinwire"),
    ],
)
def test_a_bad_sites_file_is_named(tmp_path, old, new, words):
    path = write_sites(tmp_path, LINE, {"b": "127.0.0.1:7400"})
    assert old in path.read_text()
    path.write_text(path.read_text().replace(old, new))
    with pytest.raises(tw.InputError, match=words) as refusal:
        tw.Site(path, "a")
    assert "sites.toml" in str(refusal.value)


def test_inspect_names_the_sites_whose_loss_splits_the_graph(cli, tmp_path):
    path = write_sites(tmp_path, RING | {"e": ["c"]})
    assert Roster(path).critical == ["c"]
    status, output, _ = cli("inspect", write_experiment(tmp_path), "--sites", path)
    assert status == 0
    (line,) = (line for line in output.splitlines() if "Splits the graph" in line)
    assert line.split()[-1] == "c"


class Tables:
    """Sites with a CSV file each."""

    def __init__(self, world, folder, steps=30):
        self.world, self.folder, self.sites = world, folder, write_sites(folder, LINE)
        data = {"source": "{site}.csv", "agents": 3, "label": "ill", "standardize": True}
        self.experiment = write_experiment(folder, steps=steps, dtype="float64", timeout=20, data=data)
        self.experiment.write_text(self.experiment.read_text().replace("agents = 3\n", ""))
        for number, name in enumerate(LINE):
            self.write(name, [f"{10 * number + row},{'xyz'[number]},{'yes' if row % 3 else 'no'}" for row in range(9)])

    def write(self, name, rows, header="age,ward,ill"):
        (self.folder / f"{name}.csv").write_text("\n".join([header, *rows]))

    def start(self, name, at=0.0):
        return self.world.start(name, lambda: train_site(self.experiment, self.sites, name, self.folder / name), at)


def schema_in(folder):
    with safe_open(folder / MODEL, "pt") as file:
        return json.loads(file.metadata()["schema"])


def test_sites_agree_on_categories_and_scaling_as_the_simulator_does(world, cli, tmp_path):
    tables = Tables(world, tmp_path)
    processes = list(map(tables.start, LINE))
    world.run()
    assert cli("run", tables.experiment, "--out", tmp_path / "trial", "--sites", tables.sites)[0] == 0
    for name, model in zip(LINE, results(*processes), strict=True):
        torch.testing.assert_close(model, saved_model(tmp_path / "trial"), rtol=0, atol=1e-12)
        assert schema_in(tmp_path / name) == schema_in(tmp_path / "trial")


@pytest.mark.parametrize(
    ("header", "rows", "words"),
    [
        ("ward,ill,age", ["x,yes,50", "y,no,30"], None),
        ("age,ward,ill", ["500,x,yes", "600,y,no"], "other units"),
        ("age,ward,ill", ["10,w,yes", "20,x,no"], "'w'"),
        ("age,ward,ill", ["10,x,maybe", "20,x,no"], "'maybe'"),
        ("years,ward,ill", ["1,x,yes", "2,x,no"], "age"),
    ],
)
def test_a_site_that_comes_later_takes_the_agreed_facts_or_is_refused(world, tmp_path, header, rows, words):
    tables = Tables(world, tmp_path, steps=400)
    founders = list(map(tables.start, LINE))
    tables.write("d", rows * 5, header)
    world.at(3, write_sites, tmp_path, LINE | {"d": ["c"]})
    late = tables.start("d", at=3.5)
    world.run()
    model, *_ = results(*founders)
    if words:
        assert isinstance(late.error, tw.InputError)
        assert words in str(late.error)
    else:
        torch.testing.assert_close(*results(late), model, rtol=0, atol=0)
        assert schema_in(tmp_path / "d") == schema_in(tmp_path / "a")
