"""The judges of the CFGD paper's experiments. Each public function takes the results of the experiment of its name.

The paper measures progress by `G_{T,D}`, the squared gradient norm in the metric of `D`, averaged over the steps so
far. It is called G here, and lower is better.
"""

import math
from pathlib import Path

import numpy as np

from thinwire.experiments.papers.findings import (
    BYTES,
    MARGIN,
    Cases,
    Findings,
    Verdict,
    alike,
    beats,
    cost_to_reach,
    final,
    format_range,
)
from thinwire.report import Panel, Results

G = "average_gradient"
DCFGD = "DCFGD 1"
ADAPTIVE = "Adaptive (not the paper's)"


def distributed(cases: Cases) -> Findings:
    """Judge CFGD with a server against its baselines. A claim holds only if it does in every case."""
    verdicts = [
        _needs_fewer_steps(cases, "DCGD", 100, "DCFGD needs over 100 times fewer steps than DCGD"),
        _needs_fewer_steps(cases, "DCGD-mat", 100, "It needs over 100 times fewer than DCGD-mat"),
        _needs_fewer_steps(cases, "det-CGD 1", 10, "It needs 10 times fewer than det-CGD"),
        _keeps_up_with_marina(cases, "step", "steps"),
        _keeps_up_with_marina(cases, BYTES, "bytes"),
        _adaptive_is_not_much_worse(cases),
    ]
    panels = [
        Panel(results, G, title=f"{name.replace('-', ', ')} agents", labels=_labels_to_draw(results))
        for name, results in cases.items()
    ]
    return Findings(verdicts, panels, columns=min(3, len(panels)))


def _needs_fewer_steps(cases: Cases, rival: str, factor: int, claim: str) -> Verdict:
    speedups = [_speedup(results, DCFGD, rival) for results in cases.values()]
    met = sum(speedup >= factor for speedup in speedups)
    measured = f"{format_range(speedups)} times; met in {met} of {len(cases)} cases"
    return Verdict(claim, measured, met == len(cases))


def _keeps_up_with_marina(cases: Cases, against: str, cost_name: str) -> Verdict:
    ratios = [_ratio_at_equal_cost(results, DCFGD, "det-MARINA", against) for results in cases.values()]
    measured = f"after the same {cost_name}, its G is {format_range(ratios)} times det-MARINA's"
    return Verdict(f"It is competitive with det-MARINA, by {cost_name}", measured, max(ratios) <= 2)


def _adaptive_is_not_much_worse(cases: Cases) -> Verdict:
    ratios = [_ratio_at_equal_cost(results, ADAPTIVE, DCFGD, "step") for results in cases.values()]
    return Verdict(
        "Not the paper's: the adaptive step size is never much worse than theory's",
        f"its final G is {format_range(ratios)} times DCFGD's",
        max(ratios) <= 1.2,
    )


def _speedup(results: Results, ours: str, rival: str) -> float:
    """Return how many times more steps the rival needs to reach the higher of the two methods' final G."""
    level = max(final(results, ours, G), final(results, rival, G))
    return cost_to_reach(results, rival, G, level, "step") / cost_to_reach(results, ours, G, level, "step")


def _ratio_at_equal_cost(results: Results, ours: str, rival: str, against: str) -> float:
    """Return our G divided by the rival's, at the highest cost that both have reached."""
    our_costs, our_values = results.curve(ours, G, against)
    rival_costs, rival_values = results.curve(rival, G, against)
    if results.series[ours].diverged:
        return math.inf
    if results.series[rival].diverged:
        return 0.0
    budget = min(our_costs[-1], rival_costs[-1])
    return float(np.interp(budget, our_costs, our_values) / np.interp(budget, rival_costs, rival_values))


def _labels_to_draw(results: Results) -> list[str]:
    """Return the methods whose curves can be told apart.

    A fractional method's curve would hide its ordinary twin's, and variant 2's would hide variant 1's. Of a method that
    was run on a grid of settings, only the best is drawn.
    """
    labels = ["DCGD", "DCGD-mat", DCFGD, "det-MARINA", ADAPTIVE]
    for name in ("DAG-GT", "DMFW"):
        grid = [label for label in results.series if label.startswith(name)]
        if grid:
            labels.append(min(grid, key=lambda label: final(results, label, G)))
    return labels


def single(cases: Cases) -> Findings:
    """Judge the shapes of the step size against each other, on one node."""
    results = cases[""]
    scalar = final(results, "CFGD 1 scalar", G)
    identity = final(results, "CFGD 1 identity", G)
    diagonal = final(results, "CFGD 1 diagonal", G)
    inverse = final(results, "CFGD 1 inverse", G)
    variant_two = final(results, "CFGD 2 optimal", G)
    verdicts = [
        Verdict(
            "diagonal beats identity, which beats scalar",
            f"final G: {diagonal:.3g}, {identity:.3g} and {scalar:.3g}",
            beats((diagonal, identity), (identity, scalar)),
        ),
        Verdict("inverse is worse than diagonal", f"{inverse:.3g} against {diagonal:.3g}", beats((diagonal, inverse))),
        Verdict("The two variants are alike", f"{diagonal:.3g} and {variant_two:.3g}", alike([diagonal, variant_two])),
    ]
    return Findings(verdicts, [Panel(results, G), Panel(results, G, BYTES)], columns=2)


def two_layer(cases: Cases) -> Findings:
    """Judge layer-wise step sizes, by the worse of CFGD's two variants against the best of the other methods."""
    results = cases[""]
    variants = ("CFGD 1", "CFGD 2")
    rivals = [label for label in results.series if label not in variants]
    ours = max(final(results, label, G) for label in variants)
    theirs, rival = min((final(results, label, G), label) for label in rivals)
    measured = f"final G {ours:.3g}, against {theirs:.3g} for {rival} and {final(results, 'CGD', G):.3g} for CGD"
    verdict = Verdict("CFGD 1 and 2 beat the rest", measured, beats((ours, theirs)))
    return Findings([verdict], [Panel(results, G), Panel(results, "loss", x_scale="log")], columns=2)


def order(cases: Cases) -> Findings:
    """Judge the effect of the fractional order, by comparing each order's final G with that of order 1."""
    finals_by_case = {name: _final_by_order(results) for name, results in cases.items()}
    all_finals = list(finals_by_case.values())
    lowest_order = min(all_finals[0])
    at_lowest_order = [finals[lowest_order] / finals[1.0] for finals in all_finals]
    near_order_one = [finals[0.9] / finals[1.0] for finals in all_finals]
    spreads = [max(finals.values()) / min(finals.values()) - 1 for finals in all_finals]
    verdicts = [
        Verdict(
            "A small order is better",
            f"at order {lowest_order} the final G is {format_range(at_lowest_order, '.3f')} times the ordinary "
            "gradient's",
            beats(*((ratio, 1) for ratio in at_lowest_order)),
        ),
        Verdict(
            "Order 0.9 is close to the ordinary gradient",
            f"{format_range(near_order_one, '.3f')} times",
            alike([1, *near_order_one], within=MARGIN),
        ),
        Verdict(
            "The order matters little", f"final G varies by {format_range(spreads, '.1%')}", max(spreads) <= 2 * MARGIN
        ),
    ]
    return Findings(verdicts, [_panel_against_order(finals_by_case)], columns=1)


def _final_by_order(results: Results) -> dict[float, float]:
    return {series.settings["order"]: final(results, label, G) for label, series in results.series.items()}


def _panel_against_order(finals_by_case: dict[str, dict[float, float]]) -> Panel:
    """Return a curve for each case. A panel draws runs, so each case poses as a method and each order as a step."""
    x_column = "Order β"
    y_column = "Final G / that of order 1"
    rows = []
    for name, finals in finals_by_case.items():
        label = name.replace("-", " ")
        for step, beta in enumerate(sorted(finals), start=1):
            rows.append(
                {"method": label, "seed": 0, "step": step, x_column: beta, y_column: finals[beta] / finals[1.0]}
            )
    return Panel(Results(Path(), {}, rows), y_column, x_column)
