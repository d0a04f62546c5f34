"""What can be said of an experiment without training."""

from collections.abc import Iterator

import numpy as np

from thinwire.compressors import Compressor
from thinwire.experiments.experiment import Experiment
from thinwire.experiments.staging import make_stage
from thinwire.memory import format_bytes, memory_limit
from thinwire.methods.base import Method
from thinwire.methods.gossip.cedas import CEDAS
from thinwire.methods.gossip.detag import DeTAG
from thinwire.methods.gossip.docom import DoCoM
from thinwire.methods.server.matrix import MatrixMethod
from thinwire.objectives.logistic import LogisticSmoothness
from thinwire.stepsizes.gossip_theory import docom_limits
from thinwire.stepsizes.sketch import sketches
from thinwire.stepsizes.step_size import GUARANTEE_ENDS, largest_smoothness
from thinwire.training.run import Run
from thinwire.training.stage import Stage
from thinwire.transport.collectives import Collectives

Facts = dict[str, str]


def inspect_experiment(experiment: Experiment) -> Iterator[tuple[str, Facts]]:
    stage = make_stage(experiment, experiment.settings.seeds[0], Collectives())
    yield experiment.title, _setting(stage)
    for method in map(stage.prepare, experiment.methods):
        facts = _costs(method, stage)
        if isinstance(method, MatrixMethod):
            facts |= _matrix_theory(method, stage)
        if isinstance(method, DoCoM) and stage.task.agents > 1:
            facts |= _docom_theory(method, stage)
        yield method.label or method.name, facts


def _setting(stage: Stage) -> Facts:
    sizes, schema, graph = stage.objective.all_sizes, stage.task.schema, stage.graph
    each = (
        ", ".join(map(str, sizes)) if len(sizes) <= 12 else f"{min(sizes)} to {max(sizes)}, median {np.median(sizes):g}"
    )
    facts = {"Agents": f"{len(sizes):,}", "Training rows": f"{sum(sizes):,}", "Shard sizes": each}
    if schema and schema.classes:
        facts["Classes"] = str(len(schema.classes))
    facts["Parameters d"] = f"{stage.objective.size:,}"
    if graph:
        facts["Graph"] = f"{graph.name}, {len(graph.links):,} links"
        facts["Spectral gap ρ"], facts["|W - I|"] = f"{graph.spectral_gap:.4g}", f"{graph.spread:.4g}"
    return facts


def _costs(method: Method, stage: Stage) -> Facts:
    context, facts = stage.network().context, {}
    for key, value in method:
        if isinstance(value, Compressor):
            constants = {"δ": value.as_contraction(context).delta(context), "ω": value.omega(context)}
            known = ", ".join(
                f"{name} = {constant:.4g}" for name, constant in constants.items() if constant is not None
            )
            facts[key] = f"{value}: {value.max_bytes(context):,} bytes a message, {known}"
    if step := getattr(method, "consensus_step", None):
        facts["consensus_step"] = f"{step.value:g}"
    if isinstance(method, CEDAS):
        facts["alpha"] = f"{method.alpha:.4g}" + ", with Q as a contraction" * (not method.unbiased)
    if isinstance(method, DeTAG):
        facts["rounds"], facts["kappa"] = str(method.rounds), f"{method.kappa:.4g}"
    # Methods count no bytes themselves, so a step is taken and thrown away.
    run = Run(method.model_copy(update={"initial_batch_size": 1} if isinstance(method, DoCoM) else {}), stage)
    before = run.counts()
    run.advance(pause_every=1)
    up, down = ((run.counts()[key] - before[key]) / stage.task.agents for key in ("bytes", "bytes_down"))
    facts["Bytes per agent and step"] = f"{up:,.0f}" + f" up, {down:,.0f} down" * bool(down)
    facts["Memory, beyond the data"] = (
        f"about {format_bytes(stage.memory_needed(method))} of {format_bytes(memory_limit())}"
    )
    return facts


def _matrix_theory(method: MatrixMethod, stage: Stage) -> Facts:
    rule, root = method.step_size.facts, float(method.step_size.det_root)
    sent = sum(sketch.k or sketch.d for sketch in sketches(method.compressor, stage.network().context))
    facts = {"Step size det(D)^(1/d)": f"{root:.5g}", "Communication complexity k / det(D)^(1/d)": f"{sent / root:.5g}"}
    if not rule:
        return facts
    bounds, error = rule["bounds"], rule["fractional_error"]
    facts["λmax(L)"] = f"{rule['largest_smoothness']:.4g}" + _if_estimated(stage)
    for name, bound in bounds.items():
        facts[f"Bound on ω from {name}"] = f"{bound:.4g}" + " (this sets the step size)" * (
            bound == min(bounds.values())
        )
    if "steps_needed" in rule:
        facts["Heterogeneity Δ"] = f"{rule['heterogeneity']:.4g}"
        facts["Steps that theory asks for"] = f"{rule['steps_needed']:.3g}"
    if method.order < 1:
        facts["Fractional error K |mu|"] = f"{error:.3g} (the guarantee ends at {GUARANTEE_ENDS})"
        facts["Theorem's constant c"] = f"{1 - error - (1 + error) ** 2 / 2:.3g}"
    return facts


def _docom_theory(method: DoCoM, stage: Stage) -> Facts:
    network, steps = stage.network(), method.steps or 1
    delta = method.compressor.as_contraction(network.context).delta(network.context) or 1.0
    L, graph = largest_smoothness(stage.start()[0], stage.objective, network), network.graph
    limits = docom_limits(graph.agents, graph.spectral_gap, graph.spread, delta, L, method.beta.value, steps)
    facts = {"Smoothness max_i λmax(L_i)": f"{L:.4g}" + _if_estimated(stage)}
    if not limits:
        return facts | {"Theory": "the theorem allows no step size on this graph"}
    schedule = "lr = {scheduled_eta:.3g}, beta = {scheduled_beta:.3g}, initial batch {scheduled_batch:.3g}"
    return facts | {
        "Theory's γ∞": f"{limits['gamma']:.3g} (far too small to train with)",
        "Theory's η∞": f"{limits['eta']:.3g}, and lr at most {limits['eta_limit']:.3g}",
        f"Theory's schedule for {steps:,} steps": schedule.format(**limits),
        "Order of the transient time": f"{limits['transient']:.2g} (G₀ / σ²)³ steps",
    }


def _if_estimated(stage: Stage) -> str:
    is_exact = isinstance(stage.objective.smoothness(stage.start()[0], False), LogisticSmoothness)
    return "" if is_exact else " (an estimate)"
