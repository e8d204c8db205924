"""Running many cases in one test, and telling a refusal from a fault."""

from __future__ import annotations

import re
import warnings
from collections import defaultdict
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import pytest
import torch.distributed as dist

from pytest_distparallel import World, WrongResult, unsupported
from pytest_distparallel.comms.recovery import roll_call
from pytest_distparallel.suites.collectives.trial import Case, Form, Trial

# Backends refuse with the exception types that they fail with, so the words must decide.
_REFUSAL = re.compile(
    r"unsupported|(not|n't) (\w+ )?(support|implement)|only (\w+ )?(support|implement)"
    r"|cannot use|invalid (scalar type|tensor size|device type)|type must be"
    r"|requires (a group|oneCCL|NCCL)|contiguous|dense|unconvertible|support begins with"
    # nccl2 has all_gather_coalesced only with a list for each input, and not for each rank.
    r"|lists must have the same nonzero size",
    re.IGNORECASE,
)


class _LeftUnusable(Exception):
    """The backend refused a call, and has run no other since. The plugin replaces such ranks."""


def name_of(parameter: object) -> str:
    """A form or dtype as it appears in a test's id."""
    return getattr(parameter, "name", None) or str(parameter).removeprefix("torch.")


def sweep(
    world: World,
    cases: Sequence[Case],
    *,
    required: bool = False,
    group: dist.ProcessGroup | None = None,
) -> None:
    """Run every case. Any wrong value fails the test, however many cases were refused.

    A refusal makes the test unsupported, or fails it if the cases are `required`. An optional
    form that is missing altogether is left out, so that it shows in its own tests only.
    A refusal that leaves the backend unusable ends the sweep.
    """
    __tracebackhide__ = True
    members = range(world.size) if group is None else dist.get_process_group_ranks(group)
    wrong: list[str] = []
    refused: dict[Case, str] = {}
    missing: dict[Form, str] = {}
    ran = 0
    for serial, case in enumerate(cases):
        if case.form in missing:
            continue
        if world.rank == 0:
            print(case, flush=True)  # After a crash or hang, the last line names the case.
        trial = Trial(world, case, group, members, serial)
        try:
            refusal = _attempt(trial)
            if refusal is None:
                ran += 1
                wrong += [f"{case}: {problem}" for problem in [trial.problem()] if problem]
            elif not case.form.required and _attempt(Trial(world, Case(case.form), group, members)):
                missing[case.form] = refusal
            else:
                refused[case] = refusal
        except _LeftUnusable as error:
            untried = len(cases) - serial - 1
            refused[case] = f"{error}, with {untried} more cases to try" if untried else str(error)
            break
        except WrongResult as error:
            wrong.append(f"{case}: {error}")
        except Exception as error:
            if wrong:
                raise WrongResult(_listed(wrong, f"and then {case} raised an error")) from error
            raise RuntimeError(f"{case} raised {type(error).__name__}: {error}") from error
    if wrong:
        raise WrongResult(_listed(wrong, f"of {ran} that ran"))
    if refused and required:
        pytest.fail(f"a required feature was refused: {_by_cause(refused)}", pytrace=False)
    if refused and ran:
        unsupported(f"{_by_cause(refused)}. Cases that ran and were right: {ran}")
    if refused:
        unsupported("; ".join(dict.fromkeys(refused.values())) + " (every case tried)")
    if all(case.form in missing for case in cases):
        unsupported("; ".join(f"{form.name}: {cause}" for form, cause in missing.items()))


def start(trial: Trial) -> Any:
    """Make the call, and return what there is to wait for."""
    with warnings.catch_warnings():
        # The coalesced calls are deprecated, and backends must serve them until they go.
        warnings.filterwarnings("ignore", ".*_coalesced", FutureWarning)
        work = trial.case.form.call(trial)
    if trial.case.async_op and work is None:
        raise WrongResult("async_op=True returned nothing to wait for")
    return work


def check(*trials: Trial) -> None:
    __tracebackhide__ = True
    wrong = [f"{trial.case}: {problem}" for trial in trials if (problem := trial.problem())]
    if wrong:
        raise WrongResult(_listed(wrong, f"of {len(trials)}"))


def check_equal(actual: object, expected: object) -> None:
    __tracebackhide__ = True
    if actual != expected:
        raise WrongResult(f"got {actual!r:.300}, expected {expected!r:.300}")


@contextmanager
def optional(world: World) -> Iterator[None]:
    """Make a clean refusal of the calls inside "unsupported"."""
    __tracebackhide__ = True
    try:
        yield
    except Exception as error:
        try:
            unsupported(_clean_refusal(error, world, None))
        except _LeftUnusable as unusable:
            unsupported(str(unusable))


def _attempt(trial: Trial) -> str | None:
    """Run a case to its end. Returns the backend's words if it refused."""
    try:
        work = start(trial)
        if trial.case.async_op:
            work.wait()
    except Exception as error:
        return _clean_refusal(error, trial.world, trial.group)
    return None


def _clean_refusal(error: Exception, world: World, group: dist.ProcessGroup | None) -> str:
    """A refusal is clean if it says so, every rank made it, and the group still works."""
    words = refusal_in(error)
    if words is None:
        raise error
    counted = roll_call(world.device, group)
    if counted == dist.get_world_size(group):
        return words
    # A rank that did not refuse is left with a call that nobody joins, and fails the test.
    if counted is None:
        raise _LeftUnusable(f"{words}; that left the backend unusable") from error
    raise RuntimeError("a refusal left the ranks out of step") from error


def refusal_in(error: Exception) -> str | None:
    """The line in which an error says that something is not supported."""
    lines = str(error).strip().splitlines() or [type(error).__name__]
    if isinstance(error, NotImplementedError):
        return lines[0]
    if isinstance(error, RuntimeError | ValueError | TypeError):
        return next(filter(_REFUSAL.search, lines), None)
    return None


def _listed(wrong: Sequence[str], context: str) -> str:
    return "\n  ".join([f"{wrong[0]} ({len(wrong)} wrong {context})", *wrong[1:]])


def _by_cause(refused: dict[Case, str]) -> str:
    cases = defaultdict(list)
    for case, cause in refused.items():
        cases[cause].append(str(case))
    return "; ".join(f"{cause} ({', '.join(names)})" for cause, names in cases.items())
