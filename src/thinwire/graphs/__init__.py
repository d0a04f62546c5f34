"""Topologies, their weights, and which links are on at a step."""
