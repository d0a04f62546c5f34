"""Experiment files, the papers' experiments, inspection and tuning."""
