"""Matrix step sizes, and the limits that the papers' theorems set."""
