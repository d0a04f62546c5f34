"""Training at one site among others. Its metrics, checkpoints and folder are its own."""
