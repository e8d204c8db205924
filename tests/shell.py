"""Keeps the shell that started the tests from deciding how the processes that they start behave."""

import os
import resource
import signal

# What says where things are on this machine. Any other variable might change a run: FORCE_COLOR
# and CI change pytest's output, PYTHONWARNINGS its results, and RANK what the plugin does.
KEPT_NAMES = {
    *("PATH", "HOME", "USER", "LOGNAME", "TMPDIR", "XDG_CACHE_HOME"),
    *("PYTHONPATH", "PYTHONHOME", "PYTHONUSERBASE", "PYTHONPYCACHEPREFIX"),
    *("CXX", "CPATH", "LIBRARY_PATH", "LD_LIBRARY_PATH", "DYLD_LIBRARY_PATH"),
    *("TORCH_EXTENSIONS_DIR", "CUDA_VISIBLE_DEVICES", "ZE_AFFINITY_MASK"),
}


def kept_variables():
    return {name: value for name, value in os.environ.items() if name in KEPT_NAMES}


def shield_children():
    """A background job inherits SIGINT as ignored, and nohup's SIGHUP. So would every child."""
    for number in signal.valid_signals():
        # Python itself ignores these two, and subprocess puts them back.
        ignored_by_python = number in (signal.SIGPIPE, signal.SIGXFSZ)
        if signal.getsignal(number) == signal.SIG_IGN and not ignored_by_python:
            # This process still pays it no heed, but exec resets a handler to the default.
            signal.signal(number, lambda *_: None)
    signal.pthread_sigmask(signal.SIG_SETMASK, ())
    # Ranks crash on purpose, and one that is dumping its core is slow to die.
    resource.setrlimit(resource.RLIMIT_CORE, (0, resource.getrlimit(resource.RLIMIT_CORE)[1]))
