"""The papers' experiments. Each is an ordinary experiment file beside this one."""

from dataclasses import dataclass
from pathlib import Path

from thinwire.errors import unknown


@dataclass(frozen=True)
class Paper:
    name: str
    shows: str
    quick: tuple[str, ...] = ()
    """What `--quick` sets,"""
    quick_cases: tuple[str, ...] = ()
    """and the cases that it keeps."""

    @property
    def path(self) -> Path:
        return Path(__file__).with_name(f"{self.name}.toml")


PAPERS = {
    paper.name: paper
    for paper in (
        Paper("docom-synthetic", "Ten settings on a linear model with 25 agents.", ("steps=3000",)),
        Paper("docom-mnist", "DoCoM, BEER and CHOCO-SGD with one digit per agent.", ("steps=2500",)),
        Paper(
            "docom-femnist",
            "LeNet-5 on handwriting, with 36 groups of writers.",
            ("method.steps=30", "eval_every=30", "worst_agent=false"),
        ),
        Paper(
            "docom-rates",
            "The convergence rates of DoCoM's theorem and corollary.",
            quick_cases=(*(f"{kind}-{T}" for kind in ("nonconvex", "convex") for T in (1000, 3000, 10000)), "exact"),
        ),
        Paper("docom-unreliable", "DoCoM, BEER and CHOCO-SGD on networks that change.", ("seed=0",)),
        Paper("cfgd-distributed", "CFGD with a server, against its baselines.", quick_cases=("a1a-40",)),
        Paper("cfgd-single", "Each matrix step size, on one node."),
        Paper("cfgd-two-layer", "Layer-wise step sizes on a two-layer model."),
        Paper("cfgd-order", "The effect of the fractional order."),
    )
}


def find_paper(name: str) -> Paper:
    if name.lower() not in PAPERS:
        raise unknown("experiment", name, PAPERS)
    return PAPERS[name.lower()]
