"""The ways into thinwire from Python. Each checks its arguments, makes a `Part`, and trains it through a `Driver`.

| Front end | Who owns the loop | Its part |
|---|---|---|
| `run` | thinwire, through a `Job` | `training/sampled_part.py` |
| `optimizer` | the user, who gives each step a closure | `closure_part` |
| `gossip`, `relay` | the user, whose own optimizer takes the steps | `gossip_part`, `relay_part` |

`trainers/` puts the last two into a framework that owns the loop. `predictor` is `thinwire.load`, which trains
nothing.

**To add a front end** for a user's loop, follow `optimizer.py` and `closure_part.py`, the simplest pair:

1. Subclass `Part`, and set `is_in_own_loop`. Its `start` gives the network the team's gauge, so that rounds are judged.
2. Set up, in this order: a team from `meeting.meet`; `team.require_alike` with the settings; `team.start_alike` with
   the model; an `Objective` and a `NetworkPlan`; the part; and `prepare_method`.
3. Make a `Driver` of the team and the part, and call `team.join`.
4. Under `torch.no_grad()`, call the driver's `take_step` for each step. At the end, its `mean` returns the tensors to
   load into the model.
5. Export it in `api.py` and in thinwire's `__all__`. A state that it saves gets a schema in `store/states.py`.

The other files:

- `result` is what `run` returns.
- `meeting` finds the team for a user's loop. `torch_hooks` hooks into optimizers and `GradScaler`. `loop_faults`
  refuses what would spoil a method, such as DDP.
- `parameter_groups` reads an `Optimizer`'s parameter groups.
- `around_optimizer` and `optimizer_part` are what `Gossip` and `Relay` share. `model_rounds` runs their rounds, and
  `learning_rates` compares their sites' rates.
- `model_buckets` lends the rounds a bucket at a time. For a site of several ranks, `shards` says what each holds,
  `owners` deals the buckets out, `layout` moves values between the ranks, `whole_model` shows the team one model, and
  `spread_state` saves their rounds as one state.
- `personal` finds the tensors that a `Gossip` leaves with its site, and `pooling` converts what its `pool` adds up.
- `wrappers`, `unseen_steps`, `point_copies`, `kept_tensors` and `rehearsal` let `Gossip` work with any optimizer: they
  find the one that really steps, and move its own copies of the weights along with each round.
"""
