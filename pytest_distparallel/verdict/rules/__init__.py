"""The rules of communication, each a function of the ranks' recorded calls."""
