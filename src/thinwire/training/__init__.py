"""Running methods: the stepper, metrics, checkpoints and the results folder."""
