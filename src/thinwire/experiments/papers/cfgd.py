"""The CFGD paper's claims, judged from a run. Its measure of progress is `G_{T,D}`, the column `average_gradient`."""

import math
from pathlib import Path

import numpy as np

from thinwire.experiments.papers.findings import MARGIN, Findings, Verdict, alike, beats, cost_to_reach, final, span
from thinwire.report import Panel, Results

G, ADAPTIVE = "average_gradient", "Adaptive (not the paper's)"


def distributed(cases: dict[str, Results]) -> Findings:
    def fewer_steps(rival: str, factor: int, claim: str) -> Verdict:
        gains = [_gain(results, "DCFGD 1", rival) for results in cases.values()]
        met = sum(gain >= factor for gain in gains)
        return Verdict(claim, f"{span(gains)} times; met in {met} of {len(gains)} cases", met == len(gains))

    def competitive(against: str, words: str) -> Verdict:
        behind = [_ratio(results, "DCFGD 1", "det-MARINA", against) for results in cases.values()]
        measured = f"after the same {words}, its G is {span(behind)} times det-MARINA's"
        return Verdict(f"It is competitive with det-MARINA, by {words}", measured, max(behind) <= 2)

    adaptive = [_ratio(results, ADAPTIVE, "DCFGD 1", "step") for results in cases.values()]
    verdicts = [
        fewer_steps("DCGD", 100, "DCFGD needs over 100 times fewer steps than DCGD"),
        fewer_steps("DCGD-mat", 100, "It needs over 100 times fewer than DCGD-mat"),
        fewer_steps("det-CGD 1", 10, "It needs 10 times fewer than det-CGD"),
        competitive("step", "steps"),
        competitive("bytes_per_agent", "bytes"),
        Verdict(
            "Not the paper's: the adaptive step size is never much worse than theory's",
            f"its final G is {span(adaptive)} times DCFGD's",
            max(adaptive) <= 1.2,
        ),
    ]
    panels = [
        Panel(results, G, title=f"{name.replace('-', ', ')} agents", labels=_distinct(results))
        for name, results in cases.items()
    ]
    return Findings(verdicts, panels, min(3, len(panels)))


def _distinct(results: Results) -> list[str]:
    """A fractional method's curve hides its ordinary twin's, and variant 2's hides variant 1's. Of a grid, the best."""
    grids = ([label for label in results.series if label.startswith(name)] for name in ("DAG-GT", "DMFW"))
    best = [min(grid, key=lambda label: final(results, label, G)) for grid in grids if grid]
    return ["DCGD", "DCGD-mat", "DCFGD 1", "det-MARINA", ADAPTIVE, *best]


def _ratio(results: Results, ours: str, rival: str, against: str) -> float:
    """Of two methods' G, at the highest cost that both have reached."""
    curves = [results.curve(label, G, against) for label in (ours, rival)]
    if diverged := [label for label in (ours, rival) if results.series[label].diverged]:
        return math.inf if ours in diverged else 0.0
    budget = min(costs[-1] for costs, _ in curves)
    return float(np.interp(budget, *curves[0]) / np.interp(budget, *curves[1]))


def _gain(results: Results, ours: str, rival: str) -> float:
    """The ratio of the steps that two methods need to reach the higher of their final values."""
    level = max(final(results, label, G) for label in (ours, rival))
    return cost_to_reach(results, rival, G, level, "step") / cost_to_reach(results, ours, G, level, "step")


def single(cases: dict[str, Results]) -> Findings:
    results = cases[""]
    scalar, identity, diagonal, inverse = (
        final(results, f"CFGD 1 {shape}", G) for shape in ("scalar", "identity", "diagonal", "inverse")
    )
    second = final(results, "CFGD 2 optimal", G)
    verdicts = [
        Verdict(
            "diagonal beats identity, which beats scalar",
            f"final G: {diagonal:.3g}, {identity:.3g} and {scalar:.3g}",
            beats((diagonal, identity), (identity, scalar)),
        ),
        Verdict("inverse is worse than diagonal", f"{inverse:.3g} against {diagonal:.3g}", beats((diagonal, inverse))),
        Verdict("The two variants are alike", f"{diagonal:.3g} and {second:.3g}", alike([diagonal, second])),
    ]
    return Findings(verdicts, [Panel(results, G), Panel(results, G, "bytes_per_agent")], 2)


def two_layer(cases: dict[str, Results]) -> Findings:
    results = cases[""]
    ours = max(final(results, label, G) for label in ("CFGD 1", "CFGD 2"))
    theirs, rival = min(
        (final(results, label, G), label) for label in results.series if label not in ("CFGD 1", "CFGD 2")
    )
    measured = f"final G {ours:.3g}, against {theirs:.3g} for {rival} and {final(results, 'CGD', G):.3g} for CGD"
    verdict = Verdict("CFGD 1 and 2 beat the rest", measured, beats((ours, theirs)))
    return Findings([verdict], [Panel(results, G), Panel(results, "loss", x_scale="log")], 2)


def order(cases: dict[str, Results]) -> Findings:
    by_order = [
        {series.settings["order"]: final(results, label, G) for label, series in results.series.items()}
        for results in cases.values()
    ]
    smallest, nearly = ([values[order] / values[1.0] for values in by_order] for order in (min(by_order[0]), 0.9))
    spreads = [max(values.values()) / min(values.values()) - 1 for values in by_order]
    verdicts = [
        Verdict(
            "A small order is better",
            f"at order {min(by_order[0])} the final G is {span(smallest, '.3f')} times the ordinary gradient's",
            beats(*((ratio, 1) for ratio in smallest)),
        ),
        Verdict(
            "Order 0.9 is close to the ordinary gradient", f"{span(nearly, '.3f')} times", alike([1, *nearly], MARGIN)
        ),
        Verdict("The order matters little", f"final G varies by {span(spreads, '.1%')}", max(spreads) <= 2 * MARGIN),
    ]
    ratio = "Final G / that of order 1"
    rows = [
        {"method": name.replace("-", " "), "seed": 0, "step": place, "Order β": order, ratio: value / values[1.0]}
        for name, values in zip(cases, by_order, strict=True)
        for place, (order, value) in enumerate(sorted(values.items()), 1)
    ]
    return Findings(verdicts, [Panel(Results(Path(), {}, rows), ratio, "Order β")], 1)
