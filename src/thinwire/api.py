"""Where each public name lives."""
# ruff: noqa: F401

from thinwire.compressors import Compressor, Context
from thinwire.errors import InputError, RunError
from thinwire.exchange.gossip import CompressedGossip
from thinwire.exchange.network import Network
from thinwire.exchange.relay import RelayedPoint
from thinwire.exchange.uplink import Uplink
from thinwire.frontends.gossip import Gossip
from thinwire.frontends.optimizer import Optimizer
from thinwire.frontends.predictor import load
from thinwire.frontends.relay import Relay
from thinwire.frontends.result import Result
from thinwire.frontends.run import run
from thinwire.frontends.trainers.attach import attach
from thinwire.graphs.conditions import Conditions
from thinwire.graphs.graph import Graph, ring
from thinwire.kernels.combine import combine
from thinwire.methods import (
    BEER,
    CEDAS,
    CFGD1,
    CFGD2,
    DAGGT,
    DMFW,
    DSGD,
    EF21,
    GNSD,
    GTHSGD,
    Alone,
    ChocoSGD,
    DeTAG,
    DetCGD1,
    DetCGD2,
    DetMARINA,
    DoCoM,
    FedAvg,
    LocalGossip,
    LocalRelay,
    MoTEF,
)
from thinwire.methods.base import Method, State
from thinwire.methods.schedule import Schedule
from thinwire.objectives.fractional import fractional_gradient
from thinwire.objectives.objective import Objective
from thinwire.objectives.problem import Problem
from thinwire.privacy.settings import Privacy
from thinwire.sites.site import Site
