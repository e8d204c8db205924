"""Random programs of streams, run on the simulated device and on a model that tries every order.

The model has no clocks. It is a machine with a host, queues and a caching allocator, and a race is
a state of it in which an access has run before an earlier one to the same bytes.
"""

import itertools
import random
from dataclasses import dataclass

import torch
import torch.distributed as dist

from pytest_distparallel.comms.streams import StreamChecks

PROGRAMS = 1000
STREAMS = "default", "one", "two"
QUEUES = *STREAMS, "group"
ELEMENTS = torch.arange(16).view(4, 4)
VIEWS = (
    "",
    "",
    "[0]",
    "[1]",
    "[:2]",
    "[2:]",
    "[:, 0]",
    "[:, 1]",
    "[::2]",
    "[1::2, ::2]",
    "[1:3, 1:3]",
)
ROWS = VIEWS[:6]


@dataclass(frozen=True)
class Access:
    tensor: str
    view: str
    writes: bool

    def meets(self, other):
        mine, theirs = (set(eval(f"ELEMENTS{a.view}").flatten().tolist()) for a in (self, other))
        return (self.writes or other.writes) and bool(mine & theirs)


@dataclass(frozen=True)
class Step:
    """One line of a program. It is the host's own unless it names a queue."""

    source: str
    queue: str | None = None
    accesses: tuple = ()
    # The steps that its queue first waits for, and the queues that the host then waits for.
    after: tuple = ()
    host_awaits: tuple = ()
    # A tensor and the stream that it is allocated on.
    allocates: tuple | None = None
    # A tensor, and the steps that have to end before its memory is handed out again.
    frees: tuple | None = None


class Writer:
    def __init__(self, seed):
        self.draw = random.Random(seed)
        self.steps, self.events, self.works, self.kept_by = [], [], {}, {"a": [], "b": []}
        self.last = dict.fromkeys(QUEUES)
        self.numbers = itertools.count()
        kinds = [self.kernel] * 4 + [self.wait_stream] * 4 + [self.record, self.wait_event] * 2
        kinds += [self.host_waits, *self.draw.choice(self.specialities()) * 2]
        while len(self.steps) < 5 + seed % 11:
            self.draw.choice(kinds)(self.draw.choice(STREAMS))

    def specialities(self):
        memory = [self.allocate, self.replace, self.replace, self.record_stream]
        calls, host = [self.call, self.wait], [self.copy, self.copy, self.host_uses]
        return memory, calls, host, memory + calls + host

    def add(self, source, queue=None, **fields):
        if queue:
            self.last[queue] = len(self.steps)
        self.steps.append(Step(source, queue, **fields))

    def ends(self, *queues):
        return tuple(self.last[queue] for queue in queues if self.last[queue] is not None)

    def access(self, views=VIEWS, writes=None):
        writes = self.draw.random() < 0.5 if writes is None else writes
        return Access(self.draw.choice(list(self.kept_by)), self.draw.choice(views), writes)

    def kernel(self, stream):
        self.use(stream, self.access())

    def use(self, stream, used):
        # The result is kept, and has its own memory.
        does = "{}.add_(1)" if used.writes else "torch.sum({}, (), out=next(results))"
        self.add(f"with {stream}: {does.format(used.tensor + used.view)}", stream, accesses=(used,))

    def wait_stream(self, stream):
        other = self.draw.choice([each for each in STREAMS if each != stream])
        self.add(f"{stream}.wait_stream({other})", stream, after=self.ends(other))

    def record(self, stream):
        self.events.append((name := f"event{next(self.numbers)}", self.ends(stream)))
        self.add(f"{name} = {stream}.record_event()")

    def wait_event(self, stream):
        if self.events:
            name, ends = self.draw.choice(self.events)
            self.add(f"{stream}.wait_event({name})", stream, after=ends)

    def host_waits(self, stream):
        ways = [(f"{stream}.synchronize()", self.ends(stream))] * 2
        ways += [("torch.accelerator.synchronize()", self.ends(*QUEUES))]
        ways += [(f"with {stream}: next(results).item()", self.ends(stream))]
        ways += [(f"{name}.synchronize()", ends) for name, ends in self.events]
        source, ends = self.draw.choice(ways)
        self.add(source, host_awaits=ends)

    def call(self, stream):
        used, name = self.access(ROWS, writes=True), f"work{next(self.numbers)}"
        source = f"with {stream}: {name} = dist.all_reduce({used.tensor}{used.view}, async_op=True)"
        self.works[name] = used.tensor, len(self.steps), False
        self.add(source, "group", accesses=(used,), after=self.ends(stream))

    def wait(self, stream):
        if self.works:
            tensor, step, _ = self.works[name := self.draw.choice(list(self.works))]
            self.works[name] = tensor, step, True
            self.add(f"with {stream}: {name}.wait()", stream, after=(step,))

    def copy(self, stream):
        used = self.access(ROWS)
        pinned = Access("pinned", used.view, not used.writes)
        to, of = (a.tensor + a.view for a in sorted((used, pinned), key=lambda a: not a.writes))
        blocks = self.draw.random() < 0.2
        source = f"with {stream}: {to}.copy_({of}, non_blocking={not blocks})"
        self.add(source, stream, accesses=(used, pinned), host_awaits=(len(self.steps),) * blocks)

    def host_uses(self, _):
        used = Access("pinned", self.draw.choice(VIEWS), self.draw.random() < 0.5)
        self.add(f"pinned{used.view}.{'add_(1)' if used.writes else 'sum()'}", accesses=(used,))

    def allocate(self, stream):
        self.kept_by[name := f"t{next(self.numbers)}"] = []
        source = f"with {stream}: {name} = torch.empty(4, 4, device=device)"
        self.add(source, allocates=(name, stream))

    def record_stream(self, stream):
        tensor = self.draw.choice(list(self.kept_by))
        if owner_of(self.steps, tensor) != stream:
            self.kept_by[tensor].append(stream)
        self.add(f"{tensor}.record_stream({stream})")

    def replace(self, stream):
        tensor = self.draw.choice(list(self.kept_by))
        works = {n: self.works.pop(n) for n, (of, *_) in list(self.works.items()) if of == tensor}
        held = [step for _, step, is_waited in works.values() if not is_waited]
        ends = *self.ends(*self.kept_by.pop(tensor)), *held
        self.add(f"del {', '.join([*works, tensor])}", frees=(tensor, ends))
        self.allocate(self.draw.choice([stream, owner_of(self.steps, tensor)]))
        if self.draw.random() < 0.6:
            self.use(self.draw.choice(STREAMS), Access(list(self.kept_by)[-1], "", True))


def owner_of(steps, tensor):
    return dict(step.allocates for step in steps if step.allocates).get(tensor, "default")


def racing_pairs(steps):
    """From every state that the machine can reach."""
    queues = {queue: [n for n, s in enumerate(steps) if s.queue == queue] for queue in QUEUES}
    pairs = [
        (first, second, one.tensor, other.tensor)
        for first, second in itertools.combinations(range(len(steps)), 2)
        for one, other in itertools.product(steps[first].accesses, steps[second].accesses)
        if (one.meets(other) if one.tensor == other.tensor else other.writes)
    ]
    found, seen = set(), set()
    # How many steps the host has issued, those that have ended, and who has got whose memory.
    todo = [(0, frozenset(), frozenset())]
    while todo:
        if (state := todo.pop()) in seen:
            continue
        seen.add(state)
        issued, ended, reuses = state
        for first, second, one, other in pairs:
            if second in ended and first not in ended and (one == other or (one, other) in reuses):
                found.add((first, second))
        for queue in queues.values():
            head = next((n for n in queue if n not in ended), issued)
            if head < issued and ended.issuperset(steps[head].after):
                todo.append((issued, ended | {head}, reuses))
        if issued == len(steps) or (issued and not ended.issuperset(steps[issued - 1].host_awaits)):
            continue
        step = steps[issued]
        then = issued + 1, ended if step.queue else ended | {issued}
        todo.append((*then, reuses))
        if step.allocates:
            tensor, stream = step.allocates
            for freed, ends in (each.frees for each in steps[:issued] if each.frees):
                is_free = ended.issuperset(ends) and freed not in dict(reuses)
                if is_free and owner_of(steps, freed) == stream:
                    todo.append((*then, reuses | {(freed, tensor)}))
    return found


def reported_pairs(steps, device, checks, told):
    api = torch.get_device_module(device)
    names = {"torch": torch, "dist": dist, "api": api, "device": device}
    names["pinned"] = torch.zeros(4, 4).pin_memory()
    names |= {"default": api.current_stream(), "one": api.Stream(), "two": api.Stream()}
    names |= {name: torch.zeros(4, 4, device=device) for name in "ab"}
    results = torch.zeros(len(steps), device=device)
    names["results"] = iter(results.unbind())
    source = "\n".join(step.source for step in steps).replace("with ", "with api.stream(")
    program = compile(source.replace(": ", "): "), "/generated/test_program.py", "exec")
    told.clear()
    checks.work_began(())
    exec(program, names)
    torch.accelerator.synchronize()
    checks.work_ended(is_clean=True)
    return {(each.earlier.site.line - 1, each.later.site.line - 1): each.rule for each in told}


def test_the_device_agrees_with_the_model():
    device = torch.device(torch.accelerator.current_accelerator().type, 0)
    backend = dist.get_default_backend_for_device(device)
    dist.init_process_group(backend, store=dist.HashStore(), rank=0, world_size=1)
    told, rules, clean = [], [], 0
    checks = StreamChecks(told.append, is_strict=True)
    checks.install()
    for seed in range(PROGRAMS):
        steps = Writer(seed).steps
        possible, reported = racing_pairs(steps), reported_pairs(steps, device, checks, told)
        listing = "\n".join(f"{number:3} {step.source}" for number, step in enumerate(steps))
        assert reported.keys() <= possible, f"seed {seed}\n{listing}"
        # Of the earlier lines that one races with, one is reported.
        assert {n for _, n in reported} == {n for _, n in possible}, f"seed {seed}\n{listing}"
        rules += set(reported.values())
        clean += not possible and sum(bool(step.accesses) for step in steps) > 1
    dist.destroy_process_group()
    counts = {rule: rules.count(rule) for rule in ("stream-race", "early-free", "host-race")}
    print(counts, clean)
    assert min(counts.values()) >= 30 and clean >= 200
