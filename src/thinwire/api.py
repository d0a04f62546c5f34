"""Where each public name lives."""
# ruff: noqa: F401

from thinwire.compressors import Compressor, Context
from thinwire.errors import InputError, RunError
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
    ChocoSGD,
    DeTAG,
    DetCGD1,
    DetCGD2,
    DetMARINA,
    DoCoM,
    MoTEF,
)
from thinwire.methods.base import Method, State
from thinwire.methods.schedule import Schedule
from thinwire.network.gossip import CompressedGossip
from thinwire.network.graph import Graph, ring
from thinwire.network.network import Network
from thinwire.network.uplink import Uplink
from thinwire.objectives.fractional import fractional_gradient
from thinwire.objectives.objective import Objective
from thinwire.objectives.problem import Problem
from thinwire.training.optimizer import Optimizer
from thinwire.training.script import Result, run
