"""Who talks to whom, with what weight, and when.

A `Graph` is fixed: its links, and the mixing matrix `W` by which neighbours average. Its links come from a name, a
file or NetworkX, and a rule in `weights` then makes `W`; or the user gives `W` outright. `Conditions` say how the
network departs from that over a run, and a `Timetable` turns them into the agents and links of each step.
Nothing here sends anything: that is the job of `exchange/`.

| File | Job |
|---|---|
| `graph` | `Graph`. **Start here** |
| `topologies` | the graphs that have names. To add one, add a row to `TOPOLOGIES` |
| `weights` | the rules that weigh links, the mixing matrix, and its extreme eigenvalues |
| `graph_files` | a graph from a file, and which of its nodes is which agent |
| `edge_lists` | the parser for edge lists |
| `conditions` | the settings for links that fail or lag, and agents that sleep, leave and join |
| `timetable` | which agents and links take part in a step |
"""
