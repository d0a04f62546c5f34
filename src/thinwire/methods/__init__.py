"""The optimisation methods. Each is a class of frozen settings with two functions, `init` and `step`.

A method is written once, for a block of agents with one row each. It gets gradients from an `Objective` and reaches
other agents through a `Network`, so the same lines run in the simulator, across processes and at sites. A run calls
`prepare` to fill in automatic settings, `init` for the first state, and then `step` again and again.

To add a method, subclass `Method` in a file of its own. To make it a built-in one, add it to `METHODS` below, to
`thinwire.api` and `thinwire.__all__`, and to `tests/methods/cases.py`.

| File | Job |
|---|---|
| `base` | `Method` and `State`. **Start here** |
| `gossip/` | the methods without a server |
| `server/` | the methods with one |
| `alone` | the baseline that sends nothing |
| `local` | the SGD, momentum or AdamW update that some methods take between exchanges |
| `schedule` | settings that change over a run, such as a decaying step size |
| `roles` | how other code finds, say, the step size of a method that calls it `eta` |
| `automatic` | recording the settings that `prepare` works out, and reusing them |
| `theory` | what the papers' theorems say of a method on a problem, for `thinwire inspect` |
"""

from thinwire.methods.alone import Alone
from thinwire.methods.base import Method
from thinwire.methods.gossip.beer import BEER
from thinwire.methods.gossip.cedas import CEDAS
from thinwire.methods.gossip.choco_sgd import ChocoSGD
from thinwire.methods.gossip.dag_gt import DAGGT
from thinwire.methods.gossip.detag import DeTAG
from thinwire.methods.gossip.dmfw import DMFW
from thinwire.methods.gossip.docom import DoCoM
from thinwire.methods.gossip.dsgd import DSGD
from thinwire.methods.gossip.gnsd import GNSD
from thinwire.methods.gossip.gt_hsgd import GTHSGD
from thinwire.methods.gossip.local_gossip import LocalGossip
from thinwire.methods.gossip.local_relay import LocalRelay
from thinwire.methods.gossip.motef import MoTEF
from thinwire.methods.server.cfgd import CFGD1, CFGD2, DetCGD1, DetCGD2
from thinwire.methods.server.det_marina import DetMARINA
from thinwire.methods.server.ef21 import EF21
from thinwire.methods.server.fedavg import FedAvg

_GOSSIP: list[type[Method]] = [
    DoCoM, LocalGossip, LocalRelay, ChocoSGD, BEER, MoTEF, CEDAS, DSGD, GNSD, GTHSGD, DeTAG, DAGGT, DMFW,
]  # fmt: skip
_SERVER: list[type[Method]] = [CFGD1, CFGD2, DetCGD1, DetCGD2, DetMARINA, EF21, FedAvg]
_SILENT: list[type[Method]] = [Alone]

METHODS: dict[str, type[Method]] = {method.name: method for method in _GOSSIP + _SERVER + _SILENT}
"""The built-in methods, by the names that experiment files give them."""
