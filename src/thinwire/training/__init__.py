"""Running methods: the loop, metrics, checkpoints, outputs, and the optimizer for a user's own loop."""
