"""Trains a method on a team. One `Driver` does that for every front end.

    Job         every method with every seed, and the results folder          <- `run` begins here
      Instance    one seed's data, starting model and graph
      Loop        evaluates, saves and stops between the stretches of one run
        Run         one method on one instance, with its metrics              <- each trial of `tune`
          Driver      starts, steps, rejoins and averages a `Part`            <- `Optimizer` and `Gossip`

The parts of `run` and `Optimizer` hold a `Stepper`, which calls the method's `init` and `step`. That of `Gossip` calls
the pieces of `LocalGossip`'s step itself, around the user's optimizer.

| File | Job |
|---|---|
| `driver` | the life of a method on a team. **Start here** |
| `stepper`, `state` | a running method, and its state as flat names |
| `preparing` | a method's automatic settings, and whether it needs every link |
| `tasks`, `local_data`, `class_weights` | this process's share of a `Problem` |
| `instance`, `sampled_part`, `run` | one run on data that thinwire holds |
| `loop`, `stopping`, `progress`, `stopwatch` | what happens while it goes |
| `threads` | how many threads it uses |
| `job`, `settings` | all runs, and the settings that they share |
| `side_by_side`, `sharing` | training several runs at once, and how many |
| `budget` | under privacy, each run's share of the budget |
| `results` | the final model's results, as the summary holds them |
| `at_site`, `conclusion` | a site's way through all runs, and how it ends each together with the others |
| `checkpoints`, `resuming` | saving a run, and going on with it |
| `outputs`, `summary`, `locks` | filling the results folder, and keeping other jobs out of it |
"""
