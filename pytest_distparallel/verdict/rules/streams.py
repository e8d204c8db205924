"""The rules on streams, memory and devices. The simulated device finds these for itself."""

from __future__ import annotations

from collections.abc import Iterator

from pytest_distparallel.protocol.streams import LeftDevice, OtherDevice, Stream, StreamRace, Use
from pytest_distparallel.verdict.findings import Activity, Breach, called_from
from pytest_distparallel.verdict.rules.evidence import Evidence

_VERBS = {True: "wrote", False: "read", None: "used"}


def races(evidence: Evidence) -> Iterator[Breach]:
    for rank, found in evidence.races.items():
        yield from (breach_of(each, rank) for each in found if isinstance(each, StreamRace))


def other_devices(evidence: Evidence) -> Iterator[Breach]:
    """Ranks may share the devices out in a way of their own, as when each takes two."""
    moved = {rank for rank, found in evidence.races.items() if LeftDevice() in found}
    for rank, found in evidence.races.items():
        for stray in (each for each in found if isinstance(each, OtherDevice)):
            if stray.owner is not None and stray.owner not in moved:
                title = "a rank used another rank's device"
                yield Breach("other-device", title, {rank: _stray_steps(stray)}, _keep_to(stray))


def _stray_steps(stray: OtherDevice) -> list[Activity]:
    doing = "pinned memory under" if stray.pins else "allocated on"
    thread = f', on thread "{stray.thread}"' if stray.thread else ""
    what = f"{doing} {stray.device}, which is rank {stray.owner}'s{thread}"
    return [Activity(what, stray.site), *called_from(stray.through)]


def _keep_to(stray: OtherDevice) -> str:
    if stray.loader == "object":
        cure = "A tensor in an object arrives on its sender's device: move it to the CPU first."
    elif stray.loader:
        cure = "A tensor is loaded onto the device that it was saved from: pass map_location."
    elif stray.thread:
        cure = "A new thread starts on device 0: set the rank's device in it first."
    else:
        cure = "Name the rank's own device, or leave the index out."
    return f"{cure} Each rank that uses a GPU can leave a context there, and so fill it."


def breach_of(race: StreamRace, rank: int) -> Breach:
    names = _StreamNames(race)
    explain = {"stream-race": _race, "early-free": _early_free, "host-race": _host_race}
    title, steps, advice = explain[race.rule](race, names)
    places = race.earlier.site, race.later.site
    return Breach(race.rule, title, {rank: [*steps, *names.origins()]}, advice, places=places)


class _StreamNames:
    """By their parts in one finding, since their ids differ from rank to rank."""

    def __init__(self, race: StreamRace) -> None:
        streams = [s for s in (race.earlier.stream, race.later.stream, race.allocated_on) if s]
        self._sides = list(dict.fromkeys(s for s in streams if s.id and not s.is_pooled))
        self._has_two_devices = len({stream.device for stream in streams}) > 1

    def variable(self, stream: Stream) -> str:
        if stream not in self._sides:
            return f"default{stream.device}" if self._has_two_devices else "default"
        return "side" if len(self._sides) == 1 else f"side{self._sides.index(stream) + 1}"

    def __call__(self, stream: Stream | None) -> str:
        if stream is None:
            return "the host"
        name = "the default stream" if stream.id == 0 else f'the stream "{self.variable(stream)}"'
        name = "a callback's stream" if stream.is_pooled else name
        return f"{name} of device {stream.device}" if self._has_two_devices else name

    def origins(self) -> list[Activity]:
        made = [stream for stream in self._sides if stream.made_at]
        return [Activity(f'("{self.variable(s)}" was made here)', s.made_at) for s in made]

    def wait(self, waiter: Stream, use: Use) -> str:
        """The call that makes a stream come after a use."""
        assert use.stream
        if use.is_in_flight:
            return "the work's wait()"
        if use.stream.is_pooled:
            return "wait() on the callback's future"
        waiting = "current_stream()" if waiter.is_pooled else self.variable(waiter)
        return f"{waiting}.wait_stream({self.variable(use.stream)})"


_Words = tuple[str, list[Activity], str]


def _race(race: StreamRace, name: _StreamNames) -> _Words:
    earlier, later = race.earlier, race.later
    assert later.stream
    return (
        "two streams use the same memory, and nothing orders them",
        [*_steps(earlier, earlier.data, name), *_steps(later, "it", name, "and ")],
        f"On a GPU either may come first: call {name.wait(later.stream, earlier)} between them, "
        "or wait for an event that is recorded after the first.",
    )


def _early_free(race: StreamRace, name: _StreamNames) -> _Words:
    earlier, later, owner = race.earlier, race.later, race.allocated_on
    assert owner and earlier.stream and later.stream
    used, reused = _steps(earlier, earlier.data, name), f"a new {later.data}"
    if earlier.stream == owner:
        return (
            "a new tensor's memory may still be in use by the stream that allocated it",
            [*used, *_steps(later, reused, name, "and freed it, and ")],
            "Even torch.empty comes after that stream's earlier work: call "
            f"{name.wait(later.stream, earlier)} after the allocation, or allocate on the stream "
            "that fills the tensor.",
        )
    freed = Activity(f"and freed it, so that {name(owner)} may reuse its memory", race.freed_at)
    user = "current_stream()" if earlier.stream.is_pooled else name.variable(earlier.stream)
    return (
        "a tensor was freed while another stream may still use it",
        [*used, freed, *_steps(later, reused, name, "and ")],
        "The allocator knows only the stream that a tensor was allocated on: call "
        f"tensor.record_stream({user}), or {name.wait(owner, earlier)} before the free.",
    )


def _host_race(race: StreamRace, name: _StreamNames) -> _Words:
    earlier, later = race.earlier, race.later
    side = "target" if earlier.writes else "source"
    if later.action:
        second = _steps(later, "it", name, "and ")
    else:
        second = [Activity("and had changed it by the time that the host waited", later.site)]
    return (
        f"the host {_VERBS[later.writes]} the {side} of a non-blocking copy too early",
        [*_steps(earlier, f"pinned {earlier.data}", name), *second],
        "The copy may not have run yet: call synchronize() on its stream first, or on an event "
        "that is recorded after it. wait_stream() does not make the host wait.",
    )


def _steps(use: Use, what: str, name: _StreamNames, lead: str = "") -> list[Activity]:
    where = f"{'launched from' if use.is_in_flight else 'on'} {name(use.stream)}"
    doing = f"{lead}{_VERBS[use.writes]} {what} in {use.action}, {where}"
    doing += ", in the backward pass" * use.in_backward_pass
    return [Activity(doing, use.site), *called_from(use.through)]
