"""What the tests of watching share."""

from inner_run import marked_lines

ADOPT = "--dist-adopt", "--dist-device=cpu", "--dist-stall=0.2", "--tb=short"
LOOPBACK = {"GLOO_SOCKET_IFNAME": "lo"}


def lines_of(function):
    """The marked lines of one of scenarios/script.py's."""
    lines = list(marked_lines("script", function))
    assert lines
    return lines
