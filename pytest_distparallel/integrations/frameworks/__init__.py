"""accelerate and Lightning join the world, or the test fails.

Nothing here imports them. A class or a method that a version lacks is left out.
"""
