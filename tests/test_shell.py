"""A run that a test starts is the same from any shell."""

import shutil
import signal
from pathlib import Path

OUTER = """
    def test_outer(project):
        project.write(test_inner='''
            import os, signal

            def test_inner():
                assert signal.getsignal(signal.SIGINT) is signal.default_int_handler
                for number in (signal.SIGHUP, signal.SIGTERM, signal.SIGCHLD):
                    assert signal.getsignal(number) == signal.SIG_DFL
                assert not signal.pthread_sigmask(signal.SIG_BLOCK, ())
                assert "CI" not in os.environ

            def test_fails(): assert False
        ''')
        run = project.run()
        assert run.outcomes == {"test_inner": "passed", "test_fails": "failed"}
        assert run.status == 1  # It reads as 0 where SIGCHLD is ignored.

    def test_nohup_still_protects_this_run():
        import signal
        signal.raise_signal(signal.SIGHUP)
"""


def as_an_odd_shell_would():
    for number in (signal.SIGINT, signal.SIGHUP, signal.SIGTERM, signal.SIGCHLD):
        signal.signal(number, signal.SIG_IGN)
    signal.pthread_sigmask(signal.SIG_BLOCK, (signal.SIGINT, signal.SIGALRM))


def test_ignored_signals_blocked_signals_and_variables_are_not_handed_on(project):
    helpers = Path(__file__).parent
    shutil.copy(helpers / "conftest.py", project.folder)
    project.write(test_outer=OUTER)
    options = "-o", f"pythonpath={helpers}"
    run = project.run(*options, env={"CI": "true"}, preexec_fn=as_an_odd_shell_would)
    assert list(run.outcomes.values()) == ["passed"] * 2
