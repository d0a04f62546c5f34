"""Measures a run's models. Sums over rows travel between processes, and rows never do.

An objective gives each local agent's sums of the loss and of the user's own metrics, and a model's answers on each row.
The files here add those up over the agents and the processes.

| File | Job |
|---|---|
| `evaluation` | one row of `metrics.csv`. **Start here** |
| `columns` | the names in that row |
| `tallies`, `auc` | the metrics that go by name, from counts that can be added up |
| `assessment` | a closer look at the final model: its confusions, and how it does at each site |
| `optimum` | the point at which the loss is least, to measure against |
| `divergence` | whether the rows show that a run has blown up |

To add a named metric, list it in `objectives/problem.py`, compute it in `tallies`, and give it a title in
`report/columns.py`.
"""
