"""The words for what went wrong. Pure, but for reading source lines."""
