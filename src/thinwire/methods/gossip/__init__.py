"""Methods without a server. Each agent has its own point, and talks only to its neighbours in a graph.

The equations treat all agents at once, with one row for each, and their lines run in order. The symbols are:

| Symbol | In the code | Is |
|---|---|---|
| `X` | `s.x` | the agents' points |
| `g(X)` | `objective.gradient(x, t)` | each agent's gradient on its batch of step `t` |
| `V`, `V'` | `s.v`, `v` | each agent's estimate of its own gradient, at the last step and at this one |
| `g(X) + (1 - β) (V - g(X_old))` | `objective.carry_from(x_old, t)(v, x, β)` | `V`, carried to the new point |
| `Y` | `s.y` | the *tracker*: each agent's estimate of the mean gradient of all agents |
| `W X` | `network.mix(x)` | one round of gossip: each agent takes a weighted mean of its row and its neighbours' |
| `Xh` | `s.x_hat` | the *public copy* of `X`: what an agent's neighbours know of its row |
| `Xh = Xh + Q(X - Xh)` | `s.x_hat.send(x)` | send what the public copy lacks, through the compressor `Q` |
| `X = X + γ M Xh` | `s.x_hat.pull(x, γ)` | move towards the neighbours' public copies. `M = W - I` |
| `x + a (y - z)` | `combine(x, a, y, minus=z)` | the same sum, in one pass over memory |

| File | Holds |
|---|---|
| `dsgd` | SGD with gossip. **Start here** |
| `gnsd`, `gt_hsgd`, `detag`, `dag_gt`, `dmfw` | methods that add a tracker, and send whole rows |
| `compressed` | the base classes of the methods below |
| `choco_sgd`, `cedas` | methods that send one compressed stream |
| `docom`, `beer`, `motef` | methods that send two: the point and the tracker |
| `local_gossip` | a method that sends only once every few steps |
| `local_relay` | the same, but its messages are passed on to all agents, who so share one point |
"""
