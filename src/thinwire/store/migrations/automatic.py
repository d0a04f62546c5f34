"""Works out what format 1 left unsaid about a method's settings. Later formats save the values."""

from typing import Any

from thinwire.compressors import Compressor
from thinwire.exchange.network import Network
from thinwire.methods.base import Method
from thinwire.methods.gossip.cedas import CEDAS
from thinwire.methods.gossip.compressed import CompressedMethod, TrackingMethod
from thinwire.methods.gossip.detag import DeTAG
from thinwire.methods.schedule import FIRST_KEYS, Auto, Schedule
from thinwire.stepsizes.acceleration import best_momentum
from thinwire.stepsizes.consensus import probe


def as_first_released(method: Method, network: Network) -> Method:
    """Return the unprepared method, with its automatic settings as the first release worked them out."""
    pinned: dict[str, Any] = {}
    if isinstance(method, CompressedMethod) and isinstance(method.consensus_step, Auto):
        pinned["consensus_step"] = _first_consensus_step(method.compressor, network)
        if isinstance(method, TrackingMethod) and isinstance(method.tracker_consensus_step, Auto):
            compressor = method.tracker_compressor or method.compressor
            pinned["tracker_consensus_step"] = _first_consensus_step(compressor, network)
    if isinstance(method, CEDAS) and method.unbiased is None:
        pinned["unbiased"] = False
    if isinstance(method, DeTAG):
        pinned["rounds"] = method.rounds or 1
        pinned["kappa"] = best_momentum(network.graph) if method.kappa is None else method.kappa
    return method.model_copy(update=pinned)


def naming_own_schedules(saved: Any, given: Any) -> Any:
    """Return saved settings in which a user's subclass of `Schedule` has its class again.

    Format 1 saved it as a plain schedule. If that much is as `given`, the rest is taken to be so too.
    """
    if isinstance(given, dict) and "class" in given and given.keys() >= set(FIRST_KEYS):
        plain = Schedule(**{key: given[key] for key in Schedule.model_fields if key in given})
        return given if saved == plain.model_dump(mode="json") else saved
    if isinstance(saved, dict) and isinstance(given, dict):
        return {key: naming_own_schedules(value, given.get(key)) for key, value in saved.items()}
    if isinstance(saved, list) and isinstance(given, list) and len(saved) == len(given):
        return list(map(naming_own_schedules, saved, given))
    return saved


def _first_consensus_step(compressor: Compressor, network: Network) -> Schedule:
    step = 0.9 * probe(compressor, network.context).energy / max(network.graph.spread, 0.9)
    return Schedule(value=float(f"{min(1.0, step):.2g}"))
