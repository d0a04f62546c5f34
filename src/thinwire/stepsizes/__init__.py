"""The step sizes that methods work out for themselves in `Method.prepare`, before any training.

Gossip methods need a number or two, which follow from the compressor and the graph.

| File | Job |
|---|---|
| `consensus` | the consensus step γ of compressed gossip |
| `outer` | the `outer_lr` of relayed rounds |
| `acceleration` | the momentum and the number of rounds of DeTAG's accelerated gossip |

The server methods of the CFGD paper need a matrix, `D = ω P`. The user picks the *shape* `P` by name, and a rule gives
the largest *scale* `ω` that theory allows. The rules need two things: the matrices `L_i` that bound the curvature of
each agent's loss, and the noise that the compressor adds. The first process does the algebra, in NumPy and float64, and
sends `D` to the others.

| File | Job |
|---|---|
| `selection` | picks the rule, and runs it at the server. **Start here** |
| `rules` | the shapes `P`, and the bounds on `ω` |
| `optimal` | the shape of largest determinant, from a semidefinite program |
| `curvature` | the `L_i`, as the server gets them from the agents |
| `sketch` | the compressor's noise |
| `matrix` | the algebra of symmetric matrices that are diagonal, dense, or too large to form |
| `step_size` | the finished `D`, as a method applies it to tensors |
"""
