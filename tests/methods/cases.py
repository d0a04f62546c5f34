"""Settings for every registered method, with what the contract may expect of it."""

import thinwire as tw
from thinwire.testing.methods import UNRELIABLE


def tracks(state):
    """A tracker's mean equals that of the gradient estimates, so this has a mean of zero."""
    return state.y - state.v


GOSSIP = {"lr": 0.1, "consensus_step": 0.2, "compressor": "rand-k:4"}
SKETCH = {"compressor": "rand-k:4", "target": 1.0}
# Without tracking or variance reduction a constant step ends in a neighbourhood of the optimum.
NEAR = {"tolerance": 0.1, "keeps_mean": False}

CONTRACT = {
    "docom": (tw.DoCoM(**GOSSIP), {"zero_mean": tracks, "steps": 1500}),
    "local-gossip": (tw.LocalGossip(lr=0.1, local_steps=3, outer_momentum=0.2), {"zero_mean": lambda state: state.c}),
    "local-relay": (tw.LocalRelay(lr=0.02, local_steps=2, compressor="top-k:4"), NEAR),
    "choco-sgd": (tw.ChocoSGD(lr=0.02, consensus_step=0.5, compressor="qsgd:4"), {"tolerance": 0.1}),
    "beer": (tw.BEER(**GOSSIP), {"zero_mean": tracks, "steps": 1500}),
    "motef": (tw.MoTEF(**GOSSIP, beta=0.5), {"zero_mean": tracks, "steps": 1500}),
    "cedas": (
        tw.CEDAS(lr=0.1, consensus_step=0.2, alpha=0.5, compressor="qsgd:4"),
        {"zero_mean": lambda state: state.z},
    ),
    "dsgd": (tw.DSGD(lr=0.05), {"tolerance": 0.05}),
    "gnsd": (tw.GNSD(lr=0.1), {"zero_mean": tracks}),
    "gt-hsgd": (tw.GTHSGD(lr=0.1), {"zero_mean": tracks}),
    "detag": (tw.DeTAG(lr=0.1, rounds=2), {"zero_mean": tracks}),
    "dag-gt": (tw.DAGGT(lr=0.05, v_min=0.25), {"zero_mean": tracks, "keeps_mean": False}),
    "dmfw": (tw.DMFW(radius=2.0), {"tolerance": 0.02, "keeps_mean": False, "zero_mean": lambda s: s.mixed_y - s.v}),
    "cfgd-1": (tw.CFGD1(**SKETCH), NEAR),
    "cfgd-2": (tw.CFGD2(**SKETCH, preconditioner="inverse"), NEAR),
    "det-cgd-1": (tw.DetCGD1(compressor="qsgd:3", target=1.0), NEAR),
    "det-cgd-2": (tw.DetCGD2(**SKETCH), NEAR),
    "det-marina": (tw.DetMARINA(compressor="rand-k:2"), {"keeps_mean": False}),
    "ef21": (tw.EF21(lr=0.1, compressor="rand-k:4"), {"zero_mean": lambda state: state.g - state.mean}),
    "fedavg": (tw.FedAvg(lr=0.03, local_steps=4, outer_momentum=0.3), {"tolerance": 0.05}),
}

STEADY = {"lr": 0.1, "consensus_step": 0.5, "compressor": "top-k:4"}
# The departures move the optimum by 0.16, so even the loosest of these tells the new one from the old.
SHORT = {"steps": 600, "tolerance": 1e-3}

ON_CHANGING_LINKS = {
    "docom": (tw.DoCoM(**STEADY), {}),
    "local-gossip": (CONTRACT["local-gossip"][0], {}),
    "local-relay": (tw.LocalRelay(lr=0.04, local_steps=2, compressor="top-k:4"), SHORT | {"tolerance": 0.08}),
    "choco-sgd": (tw.ChocoSGD(lr=0.03, consensus_step=0.9, compressor="qsgd:4"), SHORT | {"tolerance": 0.08}),
    "beer": (tw.BEER(**STEADY), SHORT),
    "motef": (tw.MoTEF(**STEADY), SHORT),
    "dsgd": (tw.DSGD(lr=0.05), SHORT | {"tolerance": 0.08}),
    **{name: (CONTRACT[name][0], SHORT) for name in ("gnsd", "gt-hsgd", "detag", "dag-gt")},
    "dmfw": (
        tw.DMFW(radius=2.0),
        SHORT | {"tolerance": 0.08, "conditions": UNRELIABLE.model_copy(update={"delay": 0})},
    ),
}
