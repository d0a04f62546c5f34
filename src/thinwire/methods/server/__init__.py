"""Methods with a server. Each agent sends a compressed message up, and the server sends the mean back to all.

With one agent they are their papers' single-node forms. The symbols are:

| Symbol | In the code | Is |
|---|---|---|
| `x` | `s.x` | the server's point: a vector that all agents share |
| `∇f_i(x)` | row i of `objective.gradient(x, t)` | agent i's gradient |
| `∂^β f_i(x)` | row i of `objective.fractional_gradient(x, t, caputo)` | its fractional gradient of order β |
| `mean_i S_i(row_i)` | `s.uplink.average(rows)` | the mean of *sketches*: rows through an unbiased compressor |
| `mean_i row_i` | `network.average(rows)` | the mean of rows that are sent whole |
| `D g` | `s.D @ g` | a matrix step size, from `thinwire.stepsizes`, times a vector |

| File | Holds |
|---|---|
| `ef21` | error feedback, for any compressor. **Start here** |
| `fedavg` | FedAvg and DiLoCo, which average once every few local steps |
| `matrix` | the base class of the methods below, which have a matrix step size |
| `cfgd` | CFGD and det-CGD |
| `det_marina` | their variance-reduced relative |
"""
