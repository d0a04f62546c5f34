"""What agents minimise: models, their data, and gradients of every kind."""
