"""Methods without a server. Rows of `X` are the agents' points, `W` mixes them, and `M = W - I`."""
