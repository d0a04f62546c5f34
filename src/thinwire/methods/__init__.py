"""The methods, by the names that experiment files give them."""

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
from thinwire.methods.gossip.motef import MoTEF
from thinwire.methods.server.cfgd import CFGD1, CFGD2, DetCGD1, DetCGD2
from thinwire.methods.server.det_marina import DetMARINA
from thinwire.methods.server.ef21 import EF21
from thinwire.methods.server.fedavg import FedAvg

METHODS: dict[str, type[Method]] = {
    method.name: method
    for method in (
        *(DoCoM, LocalGossip, ChocoSGD, BEER, MoTEF, CEDAS, DSGD, GNSD, GTHSGD, DeTAG, DAGGT, DMFW),
        *(CFGD1, CFGD2, DetCGD1, DetCGD2, DetMARINA, EF21, FedAvg),
    )
}
