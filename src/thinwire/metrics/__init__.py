"""Measures a run's models. Sums over rows travel between processes, and rows never do.

An objective gives each local agent's sums of the loss and of the user's own metrics, and a model's answers on each row.
The files here add those up over the agents and the processes.

| File | Job |
|---|---|
| `evaluation` | one row of `metrics.csv`. **Start here** |
| `columns` | the names in that row |
| `tallies`, `auc` | the metrics that go by name, from counts that can be added up |
| `assessment` | a closer look at the final model: its confusions, and how it does at each site |
| `pooled` | the final model's results over real sites, from one sum of their tallies |
| `intervals` | 95% intervals for accuracy and AUC |
| `optimum` | the point at which the loss is least, to measure against |
| `divergence` | whether the rows show that a run has blown up |

**To add a named metric**, such as "f1":

1. List it in `METRICS_OF_CLASSES` or `METRICS_OF_NUMBERS`, in `objectives/problem.py`.
2. Compute it in `tallies`: in `_of_counts` if it follows from the counts of classes, and else in `Tally.metrics`. If it
   needs a sum that `Tally` lacks, add that in `Tally.add`, and let `pooled` send it.
   For a regression, that is given only the errors.
3. Give it a title in `_PREDICTION_METRICS`, in `report/columns.py`, with `is_score=True` if more is better. If it is
   about the positive class, name it in `report/notes.py` too.

**To add a column that every run has**, compute it in `evaluation`, or for a cost in `Run._costs`. Then list it in
`columns` here and in `report/columns.py`. For `tune` to aim at it, `Evaluator.measure` must return it too.
"""
