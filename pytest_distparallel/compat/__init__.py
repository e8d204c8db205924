"""Every patch that the plugin makes, and every private name of another library that it relies on.

docs/patches.md lists the patches, and relied_on.py the names that are checked at start-up.
Nothing here imports the rest of the package.
"""
