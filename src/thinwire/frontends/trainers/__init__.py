"""Adds a `Gossip` or a `Relay` to a framework that owns the training loop, as a callback.

A callback does five things that a user's own loop would:

1. It lets each rank of `torchrun` train as if it were alone, where the framework would wrap them all in DDP.
2. It has the sites agree on one number of steps, before the framework makes its scheduler.
3. When a site rejoins, it moves the framework's step and its schedulers along.
4. It saves and loads the rounds' state with the framework's checkpoints.
5. It calls `finish` at the last step, before the last evaluation and checkpoint.

| File | Job |
|---|---|
| `attach` | the public function, which picks the callback. **Start here** |
| `hugging_face`, `lightning` | the two callbacks. Each imports its framework |
| `callback` | what those share |
| `schedulers` | moves schedulers to another step |
"""
