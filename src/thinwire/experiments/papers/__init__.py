"""The experiments of the DoCoM and CFGD papers, for `thinwire reproduce`.

Each is an ordinary experiment file in this folder, and is trained like any other. Afterwards its *judge*, a function,
reads the results of all its cases. It returns a *verdict* on each of the paper's claims, and the panels of a figure.

To add one, write its file, list it in `PAPERS` below, and give it a judge in `reproduction.JUDGES`. This module imports
no judge, so that the command line can list the experiments without loading PyTorch.

| File | Job |
|---|---|
| `reproduction` | loads an experiment, estimates its time, and calls its judge. **Start here** |
| `findings` | what a judge returns, and the comparisons that the judges share |
| `docom`, `cfgd` | the judges of each paper's experiments |
| `unreliable` | the judge of DoCoM on networks that change, which its paper does not cover |
"""

from dataclasses import dataclass
from pathlib import Path

from thinwire.errors import unknown


@dataclass(frozen=True)
class Paper:
    """One of the papers' experiments."""

    name: str
    shows: str
    """A line on what it shows, for the list of experiments."""
    quick: tuple[str, ...] = ()
    """The settings that `--quick` changes, in the form that `--set` takes."""
    quick_cases: tuple[str, ...] = ()
    """The cases that `--quick` keeps. If there are none, it keeps all."""

    @property
    def path(self) -> Path:
        return Path(__file__).with_name(f"{self.name}.toml")


PAPERS = {
    paper.name: paper
    for paper in (
        Paper("docom-synthetic", "Ten settings on a linear model with 25 agents.", quick=("steps=3000",)),
        Paper("docom-mnist", "DoCoM, BEER and CHOCO-SGD with one digit per agent.", quick=("steps=2500",)),
        Paper(
            "docom-femnist",
            "LeNet-5 on handwriting, with 36 groups of writers.",
            quick=("method.steps=30", "eval_every=30", "worst_agent=false"),
        ),
        Paper(
            "docom-rates",
            "The convergence rates of DoCoM's theorem and corollary.",
            quick_cases=(
                "nonconvex-1000",
                "nonconvex-3000",
                "nonconvex-10000",
                "convex-1000",
                "convex-3000",
                "convex-10000",
                "exact",
            ),
        ),
        Paper("docom-unreliable", "DoCoM, BEER and CHOCO-SGD on networks that change.", quick=("seed=0",)),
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
