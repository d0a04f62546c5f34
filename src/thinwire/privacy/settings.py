"""`Privacy`: the budget of an experiment, and the length to which each row's gradient is cut."""

from pydantic import Field, StrictBool

from thinwire.settings import Settings


class Privacy(Settings):
    """Makes all that an agent sends (ε, δ)-differentially private for each of its rows.

    An agent adds the noise itself, before anything leaves it. So the promise holds against all other agents together,
    and nobody has to be trusted. Every gradient becomes a query. Each of the agent's `m` rows is taken with the chance
    `q = batch_size / m`, and with C for `clip`:

        query = (sum over the taken rows of g_row * min(1, C / |g_row|) + N(0, σ² C² I)) / (q m)

    Each agent gets the least σ for which all its planned queries stay within `epsilon`.

    Args:
        epsilon: the budget. Smaller is more private. Sites and processes have it once for the whole experiment, and in
            the simulator each run has all of it.
        delta: about the chance that the promise fails. It must be below one over the rows of every agent.
        clip: the greatest length that one row's gradient keeps.
        repeatable: draw the samples and the noise from the seed, so that an experiment can be repeated. The result is
            then **not private**, and sites refuse it.

    Example:
        >>> inputs = torch.linspace(-1, 1, 1000)[:, None]
        >>> model = torch.nn.Linear(1, 1, bias=False)
        >>> problem = thinwire.Problem(model, torch.nn.functional.mse_loss, [(inputs, 2 * inputs)] * 2)
        >>> method = thinwire.DSGD(lr=0.5, batch_size="full")
        >>> result = thinwire.run(problem, method, "ring", steps=30, privacy=Privacy(epsilon=3))
        >>> round(result.model.weight.item(), 1)
        2.0
        >>> spent = result.summary["methods"]["dsgd"]["runs"][0]["privacy"][0]
        >>> spent["queries"], round(spent["epsilon"], 1)
        (30, 3.0)

    Reference:
        Abadi et al., "Deep Learning with Differential Privacy", 2016.
    """

    _table = "privacy."

    epsilon: float = Field(gt=0, le=1e6, strict=True)
    delta: float = Field(default=1e-5, gt=0, lt=1, strict=True)
    clip: float = Field(default=1.0, ge=1e-9, le=1e9, strict=True)
    repeatable: StrictBool = False
