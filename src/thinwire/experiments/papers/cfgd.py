"""The CFGD paper's claims, judged from a run. Its measure of progress is `G_{T,D}`, the column `average_gradient`."""

from thinwire.experiments.papers.findings import MARGIN, Findings, Verdict, alike, beats, cost_to_reach, final, span
from thinwire.report import Panel, Results

G = "average_gradient"


def distributed(cases: dict[str, Results]) -> Findings:
    def fewer_steps(rival: str, factor: int, claim: str) -> Verdict:
        gains = [_gain(results, "DCFGD 1", rival) for results in cases.values()]
        met = sum(gain >= factor for gain in gains)
        return Verdict(claim, f"{span(gains)} times; met in {met} of {len(gains)} cases", met == len(gains))

    behind = [final(results, "DCFGD 1", G) / final(results, "det-MARINA", G) for results in cases.values()]
    verdicts = [
        fewer_steps("DCGD", 100, "DCFGD needs over 100 times fewer steps than DCGD"),
        fewer_steps("DCGD-mat", 100, "It needs over 100 times fewer than DCGD-mat"),
        fewer_steps("det-CGD 1", 10, "It needs 10 times fewer than det-CGD"),
        Verdict(
            "It is competitive with det-MARINA", f"its final G is {span(behind)} times det-MARINA's", max(behind) <= 2
        ),
    ]
    panels = [Panel(results, G, title=f"{name.replace('-', ', ')} agents") for name, results in cases.items()]
    return Findings(verdicts, panels, min(3, len(panels)))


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
    panels = [Panel(results, G, title=name.replace("-", " "), y_scale="log") for name, results in cases.items()]
    return Findings(verdicts, panels, len(panels))
