"""What the device refuses is told from a failure, and from what is known of hardware."""

import pickle
import sys
from dataclasses import replace
from multiprocessing.pool import MaybeEncodingError

import pytest
from report_samples import CPU

from pytest_distparallel.results.known_failures import KnownFailure
from pytest_distparallel.sim.refusals import refusal_in, refuse

WORDS = "the simulated device does not model graphs"
HANDLED = "During handling of the above exception, another exception occurred:"


def linked(error, how, other):
    setattr(error, how, other)
    return error


@pytest.mark.parametrize(
    "error",
    [
        NotImplementedError(WORDS),
        pickle.loads(pickle.dumps(MaybeEncodingError(NotImplementedError(WORDS), "a result"))),
        linked(RuntimeError("the backend failed"), "__cause__", NotImplementedError(WORDS)),
        Exception(f"Traceback of a worker\nNotImplementedError: {WORDS}\n\nTo repeat it, run"),
    ],
)
def test_a_refusal_is_found(error):
    assert refusal_in(error) == WORDS


def second_choice():
    try:
        {}["first"]
    except KeyError:
        refuse("graphs")


def clean_up():
    try:
        {}["typo"]
    finally:
        refuse("graphs")


def second_choice_if_allowed(is_strict=False):
    try:
        {}["first"]
    except KeyError:
        if is_strict:
            raise
        refuse("graphs")


def second_choice_or_error(is_allowed=True):
    try:
        {}["first"]
    except KeyError:
        if is_allowed:
            try:
                refuse("graphs")
            except OSError:
                raise ValueError from None
        else:
            raise


def condition():
    assert refuse("graphs"), "a message"


def dump_on_any_error():
    try:
        {}["typo"]
    except Exception:
        refuse("graphs")


def dump_and_assert():
    try:
        {}["typo"]
    except KeyError:
        refuse("graphs")
        assert 0


def dump_on_any_error_or_interrupt():
    try:
        {}["typo"]
    except (Exception, KeyboardInterrupt):
        refuse("graphs")


def dump_and_raise(is_strict=True):
    try:
        {}["typo"]
    except KeyError:
        refuse("graphs")
        if is_strict:
            raise


def dump_and_fail():
    try:
        {}["typo"]
    except KeyError:
        refuse("graphs")
        pytest.fail("no such key")


def clean_up_after_second_choice():
    try:
        {}["first"]
    except KeyError:
        try:
            {}["typo"]
        finally:
            refuse("graphs")


def dump_in_a_message(loss=1):
    assert loss == 0, refuse("graphs")


def dump_in_an_error():
    raise ValueError(f"wrong: {refuse('graphs')}")


def dump_in_a_failure():
    pytest.fail(refuse("graphs"))


def refusal_of(code):
    with pytest.raises(NotImplementedError) as raised:
        code()
    return refusal_in(raised.value)


@pytest.mark.parametrize(
    "code", [second_choice, second_choice_if_allowed, second_choice_or_error, condition]
)
def test_a_refusal_is_found_where_nothing_had_failed(code):
    assert refusal_of(code) == WORDS


@pytest.mark.skipif(sys.version_info < (3, 11), reason="frames have no columns")
@pytest.mark.parametrize("code", [dump_in_a_message, dump_in_an_error, dump_in_a_failure])
def test_a_refusal_in_a_failures_message_does_not_hide_it(code):
    assert refusal_of(code) is None


@pytest.mark.parametrize(
    "code",
    [
        clean_up,
        dump_on_any_error,
        dump_on_any_error_or_interrupt,
        dump_and_assert,
        dump_and_raise,
        dump_and_fail,
        clean_up_after_second_choice,
    ],
)
def test_a_refusal_hides_no_failure(code):
    assert refusal_of(code) is None


def test_a_library_that_needs_cuda_is_a_refusal():
    assert "libc10_cuda.so" in refusal_in(ImportError("libc10_cuda.so: cannot open shared object"))


@pytest.mark.parametrize(
    "error",
    [
        NotImplementedError("graphs"),
        ModuleNotFoundError("No module named 'cuda'"),
        AssertionError(f"assert '{WORDS}' == ''"),
        linked(ValueError("wrong"), "__context__", NotImplementedError(WORDS)),
        linked(NotImplementedError(WORDS), "__context__", AssertionError("before a finally")),
        RuntimeError(f"the child said:\n{WORDS}\nTraceback\nAssertionError"),
        OSError("no permission to copy libcudart.so"),
        Exception(f"NotImplementedError: {WORDS}\n\n{HANDLED}\n\nValueError: wrong"),
    ],
)
def test_a_failure_stays_one(error):
    assert refusal_in(error) is None


@pytest.mark.parametrize(
    ("known_on", "run_on", "holds"),
    [("cuda", "sim:cuda", True), ("sim:cuda", "cuda", False), ("sim", "sim:cuda", False)],
)
def test_known_failures_pass_from_hardware_to_the_simulation_only(known_on, run_on, holds):
    entry = KnownFailure("", "t.py", "fail", "why", frozenset([known_on]), frozenset(["nccl"]))
    assert entry.holds_in(replace(CPU, device=run_on, backend="cpu:gloo,cuda:nccl")) is holds
