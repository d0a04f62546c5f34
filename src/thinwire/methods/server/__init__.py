"""Methods with a server. With one agent they are their single-node forms."""
