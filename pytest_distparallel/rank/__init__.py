"""A process that runs pytest's own protocol, one test at a time, as one member of a world."""

# Registered under this name only in a rank; the `world` fixture looks for it.
PLUGIN_NAME = "distparallel-rank"
# Registered from the very start in a rank that is a fresh interpreter.
SPAWNED_PLUGIN_NAME = "distparallel-spawned"
