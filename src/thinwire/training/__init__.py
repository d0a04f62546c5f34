"""Trains a method on a team. One `Driver` does that for every front end, and the rest here serves `run` and `tune`.

    Job         every method with every seed, and the results folder
      Instance    one seed's data, starting model and graph
      Loop        evaluates, saves and stops between the stretches of one run
        Run         one method on one instance, with its metrics
          Driver      starts, steps, rejoins and averages   <- `Optimizer` and `Gossip` begin here
            Stepper     calls the method's `init` and `step`

| File | Job |
|---|---|
| `driver` | the life of a method on a team. **Start here** |
| `stepper`, `state` | a running method, and its state as flat names |
| `preparing` | a method's automatic settings, and whether it needs every link |
| `tasks`, `local_data`, `class_weights` | this process's share of a `Problem` |
| `instance`, `sampled_part`, `run` | one run on data that thinwire holds |
| `loop`, `stopping`, `progress`, `stopwatch` | what happens while it goes |
| `job`, `settings` | all runs, and the settings that they share |
| `checkpoints`, `resuming` | saving a run, and going on with it |
| `outputs`, `summary`, `locks` | filling the results folder, and keeping other jobs out of it |
"""
