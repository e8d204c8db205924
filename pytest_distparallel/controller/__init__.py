"""The pytest process: it dispatches tests to ranks, judges them and replays their reports."""
