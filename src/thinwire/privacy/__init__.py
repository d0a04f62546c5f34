"""Differential privacy for every method that takes only gradients.

A method sees the rows only through its objective. Under privacy it is given a `PrivateObjective`, which answers with
*queries*: clipped gradients of a secret sample of the rows, plus noise. Whatever the method does with those answers is
private too, so no method knows of this package.

    PrivateObjective      answers a query, in three steps:
      Allowance             1. takes it from the agent's budget, and has that written down first
      Draws                 2. draws the sample and the noise, from a key that nobody else has
      clipping/             3. adds each sampled row's gradient, cut to the length `clip`

| File | Job |
|---|---|
| `objective` | the query, and the refusal of all other questions. **Start here** |
| `settings` | `Privacy`, which is also an experiment file's `[privacy]` |
| `accounting` | what some queries cost in ε, and the noise that keeps them within a budget |
| `allowance` | what one run may still ask of each agent |
| `draws` | secret randomness |
| `clipping/` | four ways to sum the rows' clipped gradients, and the choice among them |
| `models` | refusing a model or a loss in which rows affect each other |

The other ways out of a site are closed where they begin:

| Way out | Closed in |
|---|---|
| facts about a table | `data/private.py` |
| repeated queries, after a kill or in further runs | `training/budget.py`, with `store/ledger.py` |
| metrics, and stopping because of one | `training/settings.py`, `training/instance.py` and `training/run.py` |
| the words of an error | `Collectives.withholds_causes`. Sites never send them |
"""
