"""Train one model across many agents whose data stays put and whose links are slow.

The public interface is the names below, `thinwire.report`, `thinwire.testing`, and what the docs teach of
`thinwire.data`. The names load on first use, so that the command line starts without PyTorch.
"""

from importlib import import_module
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from thinwire.api import *  # noqa: F403

__all__ = [  # noqa: F405
    "BEER", "CEDAS", "CFGD1", "CFGD2", "DAGGT", "DMFW", "DSGD", "EF21", "GNSD", "GTHSGD", "ChocoSGD",
    "CompressedGossip", "Compressor", "Conditions", "Context", "DeTAG", "DetCGD1", "DetCGD2", "DetMARINA", "DoCoM",
    "FedAvg", "Gossip", "Graph", "InputError", "LocalGossip", "Method", "MoTEF", "Network", "Objective",
    "Optimizer", "Problem", "Result", "RunError", "Schedule", "Site", "State", "Uplink", "combine",
    "fractional_gradient", "load", "ring", "run",
]  # fmt: skip


def __getattr__(name: str) -> Any:
    if name == "__version__":
        return import_module("importlib.metadata").version("thinwire")
    if name not in __all__:
        raise AttributeError(f"module 'thinwire' has no attribute {name!r}")
    return getattr(import_module("thinwire.api"), name)


def __dir__() -> list[str]:
    return __all__
