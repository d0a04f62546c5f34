"""Train one model across many agents whose data stays put and whose links are slow.

The public interface is the names below, `thinwire.report`, `thinwire.testing`, and what the docs teach of
`thinwire.data`. The names load on first use, so that the command line starts without PyTorch.

`docs/design.md` shows how the packages fit together, and `training/driver.py` is the place to start reading. These
words are used throughout:

| Word | Is |
|---|---|
| agent | one holder of data, with its own copy of the model. A process holds one or more, its *local* agents |
| site | a machine with one agent, which reaches only its neighbours and may come and go |
| point | a model's trained weights, as one vector of `d` values |
| row | one agent's vector in a matrix `[agents, d]`. A table of data and `metrics.csv` have rows too |
| link, round | a pair of neighbours, and one exchange of messages between them |
| tracker | an agent's running estimate of the gradient over all agents' data |
| statistics | a model's tensors that gradients do not train, such as BatchNorm's running mean |
| part | what a front end hands the driver: the model, or with several optimizers one's share of it |
"""

from importlib import import_module
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from thinwire.api import *  # noqa: F403

__all__ = [  # noqa: F405
    "BEER", "CEDAS", "CFGD1", "CFGD2", "DAGGT", "DMFW", "DSGD", "EF21", "GNSD", "GTHSGD", "Alone", "ChocoSGD",
    "CompressedGossip", "Compressor", "Conditions", "Context", "DeTAG", "DetCGD1", "DetCGD2", "DetMARINA", "DoCoM",
    "FedAvg", "Gossip", "Graph", "InputError", "LocalGossip", "LocalRelay", "Method", "MoTEF", "Network", "Objective",
    "Optimizer", "Privacy", "Problem", "Relay", "RelayedPoint", "Result", "RunError", "Schedule", "Site", "State",
    "Uplink", "attach", "combine", "fractional_gradient", "load", "ring", "run",
]  # fmt: skip


def __getattr__(name: str) -> Any:
    if name == "__version__":
        return import_module("importlib.metadata").version("thinwire")
    if name not in __all__:
        raise AttributeError(f"module 'thinwire' has no attribute {name!r}")
    return getattr(import_module("thinwire.api"), name)


def __dir__() -> list[str]:
    return __all__
