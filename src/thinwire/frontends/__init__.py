"""The ways in from Python: `run` and `Optimizer`. Both are thin, over one stepper."""
