"""Graphs, processes, and the exchange of messages between agents."""
