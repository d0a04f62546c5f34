"""What the agents minimise: a model, a loss and each agent's data, and the gradients that they give.

A user describes these in a `Problem`. Each process takes its own part of that as a `Task`, and builds an `Objective`
on it. A method sees the data only through the objective, which it asks for gradients at points. A *point* is the
model's trained parameters, laid end to end in one vector.

An objective knows only the *local* agents, which are those of its process, and it never communicates. Whoever needs a
sum over all agents asks each process's objective for its share.

    Objective
    ├── ClosureObjective          a user's own training loop
    └── SampledObjective          draws the batches itself
        ├── FunctionObjective     plain functions of the point
        └── ModuleObjective       any module, through one of the `backends`
            └── LinearObjective   the built-in linear models

| File | Job |
|---|---|
| `objective` | what a method may ask of an objective. **Start here** |
| `problem` | `Problem` and `Task` |
| `models` | the built-in models and their losses, and building a model from its name |
| `shards` | the local agents' data, and batches of it |
| `closure`, `sampled`, `functions`, `module`, `linear` | the objectives above |
| `backends/` | five ways to compute a module's gradients, and the choice among them |
| `replica` | the process's one copy of the module, which defines the right result |
| `module_copies` | copying a user's module with its hooks |
| `devices` | putting a task on a run's device, in the run's type |
| `model_profile` | measuring a model's memory, and finding out whether it mixes rows |
| `equivalence` | checks that two ways to run a model give the same result |
| `chunking` | running a whole shard within the memory that there is |
| `predictions` | reading a classifier's answers from its outputs and its loss |
| `bad_rows` | naming the row on which a model fails |
| `fractional`, `module_fractional` | the Caputo fractional gradient, of a function and of a module |
| `smoothness` | bounds on the curvature, from which theory sets step sizes |
"""
