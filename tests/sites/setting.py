"""Sites files, and small problems for them."""

import csv
import socket
from contextlib import ExitStack

import networkx as nx
import tomli_w
import torch
from safetensors.torch import load_file

import thinwire as tw
from thinwire.experiments.experiment import load_experiments
from thinwire.experiments.site_jobs import make_site_jobs
from thinwire.sites.keys import make_keys
from thinwire.sites.roster import Roster
from thinwire.training.at_site import train_at_site

LINE = {"a": [], "b": ["a"], "c": ["b"]}
STAR = {"b": [], "a": ["b"], "c": ["b"]}
RING = {"a": ["d"], "b": ["a"], "c": ["b"], "d": ["c"]}


def free_address():
    with socket.create_server(("127.0.0.1", 0)) as probe:
        return f"127.0.0.1:{probe.getsockname()[1]}"


def write_sites(folder, neighbours, addresses=None, file="sites.toml"):
    """Makes the keys that are missing. By default every site has an address on loopback."""
    addresses = {name: free_address() for name in neighbours} if addresses is None else addresses
    tables = []
    for name, others in neighbours.items():
        if not (folder / "keys" / f"{name}.crt").exists():
            make_keys(name, folder / "keys", days=1)
        address = {"address": addresses[name]} if name in addresses else {}
        tables.append({"name": name, "certificate": f"keys/{name}.crt", "neighbours": others, **address})
    (folder / file).write_text(tomli_w.dumps({"site": tables}))
    return folder / file


def graph_of(neighbours):
    place = {name: agent for agent, name in enumerate(neighbours)}
    links = [(place[name], place[other]) for name, others in neighbours.items() for other in others]
    return tw.Graph(nx.Graph(links))


def shard(agent, rows=12):
    """Each agent's best weights are its own."""
    generator = torch.Generator().manual_seed(agent)
    inputs = torch.randn(rows, 4, generator=generator, dtype=torch.float64)
    return inputs, inputs @ torch.randn(4, 1, generator=generator, dtype=torch.float64)


def linear(seed=0):
    with torch.random.fork_rng():
        torch.manual_seed(seed)
        return torch.nn.Linear(4, 1, bias=False, dtype=torch.float64)


def problem(agents, seed=0):
    return tw.Problem(linear(seed), torch.nn.functional.mse_loss, [shard(agent) for agent in agents])


def optimum(agents):
    inputs, targets = map(torch.cat, zip(*map(shard, agents), strict=True))
    return torch.linalg.lstsq(inputs, targets).solution.T


def train_cases_at_site(file, sites, name, out, *assignments, **options):
    """As `thinwire run --site` does."""
    site, jobs = make_site_jobs(load_experiments(file, assignments, roster=Roster(sites)), name, out, {}, **options)
    with ExitStack() as open_jobs:
        for job in jobs.values():
            open_jobs.callback(job.close)
            job.check_start()
        return list(train_at_site(site, list(jobs.values()), out))


def train_site(*arguments, **options):
    """Returns the saved model of the only run."""
    (ended,) = train_cases_at_site(*arguments, **options)
    return saved_model(ended.id.job.out)


def saved_model(folder):
    (path,) = (folder / "models").iterdir()
    return load_file(path)


def events(folder):
    with (folder / "events.csv").open(newline="") as file:
        return list(csv.DictReader(file))


def results(*processes):
    for process in processes:
        if process.error:
            raise process.error
    return [process.result for process in processes]
