"""Another harness's worker imports only its own module, after set-up. A rank has collected all.

`history` records what the suite's modules did and read as they loaded. If any of that could show,
`fresh_start` undoes it and unloads them, so that a worker imports just what it needs, anew.
"""
