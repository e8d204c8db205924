"""What other plugins and tools need in order to work across ranks."""
