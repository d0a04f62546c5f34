"""Train one model across many agents whose data stays put and whose links are slow."""
