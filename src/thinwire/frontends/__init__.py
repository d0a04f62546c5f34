"""The ways into thinwire from Python. Each checks its arguments, makes a `Part`, and trains it through a `Driver`.

| Front end | Who owns the loop | Its part |
|---|---|---|
| `run` | thinwire, through a `Job` | `training/sampled_part.py` |
| `optimizer` | the user, who gives each step a closure | `closure_part` |
| `gossip` | the user, whose own optimizer takes the steps | `gossip_part` |

To add one, subclass `Part`, get a team from `meeting.meet`, and call a `Driver` around each step. `optimizer.py` is the
shortest example. `predictor` is `thinwire.load`, which trains nothing.

- `result` is what `run` returns.
- `meeting` finds the team for a user's loop. `torch_hooks` has all hooks into PyTorch. `loop_faults` refuses what would
  spoil a method, such as DDP.
- `parameter_groups` reads an `Optimizer`'s parameter groups.
- `model_rounds` runs a `Gossip`'s rounds, and `learning_rates` compares its sites' rates.
- `wrappers`, `unseen_steps`, `point_copies`, `kept_tensors` and `rehearsal` let `Gossip` work with any optimizer: they
  find the one that really steps, and move its own copies of the weights along with each round.
"""
