"""Every private name of pytest and torch that the plugin relies on, each used once."""
