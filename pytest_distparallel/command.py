"""The `distparallel` command."""

from __future__ import annotations

import argparse
import io
import os
import sys
from collections.abc import Sequence

from pytest_distparallel.results import commands as report_commands
from pytest_distparallel.results.files import FileError

BAD_INPUT = 2


def main(argv: Sequence[str] | None = None) -> int:
    argv = sys.argv[1:] if argv is None else argv
    parser = _parser(is_for_run="run" in argv[:1])
    options, rest = parser.parse_known_args(argv)
    if rest and options.command != "doctor":
        parser.error(f"unrecognized arguments: {' '.join(rest)}")
    if isinstance(sys.stdout, io.TextIOWrapper):
        # The output is often redirected to a file, which must not depend on the locale.
        sys.stdout.reconfigure(encoding="utf-8", errors="backslashreplace")
    try:
        status = _doctor(rest) if options.command == "doctor" else options.run(options)
        sys.stdout.flush()
        return status
    except FileError as error:
        report_commands.note(str(error))
        return BAD_INPUT
    except BrokenPipeError:
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return 141
    except KeyboardInterrupt:
        return 130


def _parser(is_for_run: bool) -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        prog="distparallel",
        description="Watch a distributed program, check a machine, "
        "and read pytest's --dist-report files.",
    )
    commands = parser.add_subparsers(dest="command", required=True)

    def command(name: str, summary: str, epilog: str) -> argparse.ArgumentParser:
        return commands.add_parser(name, help=summary, description=summary, epilog=epilog)

    sub = command(
        "run",
        "run a command, and find deadlocks and broken rules in its distributed processes",
        "Exits with the command's status, or with 1 after a finding or if no process group was "
        "seen.",
    )
    sub.usage = "distparallel run [options] -- COMMAND ..."
    # Reading reports needs no pytest.
    if is_for_run:
        from pytest_distparallel.options import Options
        from pytest_distparallel.watch.command import OPTIONS

        Options.add_arguments(sub, OPTIONS)
    sub.add_argument("words", nargs=argparse.REMAINDER, help=argparse.SUPPRESS)
    sub.set_defaults(run=_run)
    command(
        "doctor",
        "show what was detected and why, and try an all-reduce",
        "Takes pytest's options, such as --dist-device, --dist-backend and --dist-import.",
    )
    report_commands.add_to(command)
    return parser


def _run(arguments: argparse.Namespace) -> int:
    from pytest_distparallel.options import Options
    from pytest_distparallel.watch import command as run_command

    words = arguments.words[arguments.words[:1] == ["--"] :]
    try:
        if not words:
            raise ValueError("give a command, as in: distparallel run -- torchrun train.py")
        options = Options.from_arguments(arguments)
        prepared = run_command.prepare(options, words)
    except ValueError as error:
        report_commands.note(str(error))
        return BAD_INPUT
    return run_command.run(words, *prepared)


def _doctor(pytest_arguments: Sequence[str]) -> int:
    from pytest_distparallel.results.doctor import doctor

    return doctor(pytest_arguments)
