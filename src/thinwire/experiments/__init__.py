"""Turns an experiment file into a job, and offers what else can be done with one: inspecting it and tuning it.

A file goes through these steps, and only the last reads any data:

    TOML -> tables -> a table for each case -> `--set` -> sweeps -> an `Experiment` for each case -> a `Job`

| File | Job |
|---|---|
| `document` | a file as nested tables: its cases, and `--set` |
| `sweeps` | `{ sweep = [...] }`, which makes more methods or more cases |
| `sections` | the checked forms of `[model]`, `[network]` and `[report]` |
| `experiment` | the checked whole, with its methods as objects. **Start here** |
| `jobs` | loads the data, builds the `Problem` and the graph, and makes the `Job` |
| `site_jobs` | makes the `Site`, and its `Job` for each case |
| `inspection` | `thinwire inspect`: what can be said without training |
| `tuning`, `searches`, `search` | `thinwire tune`: its files, all methods' searches, and one method's trials |
| `catalogue` | `thinwire list`: the names of the built-in methods, models and so on |
| `papers/` | the papers' experiments, and the verdicts on their claims |
"""
