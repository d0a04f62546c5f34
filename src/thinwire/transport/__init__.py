"""Frames between processes, and the few collectives that are built on them."""
