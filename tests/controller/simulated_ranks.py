"""Hosts and ranks with no processes, on a clock that jumps from one event to the next."""

import heapq
import itertools
import signal
from collections import Counter, defaultdict, deque
from types import SimpleNamespace

from endings import GROUPS, Script, covers

from pytest_distparallel.protocol import messages as m
from pytest_distparallel.protocol.calls import Operation, Tally
from pytest_distparallel.protocol.codec import encode
from pytest_distparallel.verdict.window import Window

DEADLINE = 8
RAISED = {
    "fail": ("ValueError", "ValueError: planted"),
    "named": ("NotImplementedError", "NotImplementedError"),
    "mimic": ("RuntimeError", "RuntimeError: Connection reset by peer"),
    "xfail": ("XFailed", "XFailed: planted"),
    "lost": ("RuntimeError", "RuntimeError: in any words"),
}
FOR_EVER = object()


def expectation(marker):
    raises = None if marker and marker.startswith("any") else ["NotImplementedError"]
    return marker and m.Expectation("known", marker.endswith("strict"), raises)


class Interrupted(Exception):
    pass


class LostPeer(Exception):
    pass


class Died(Exception):
    pass


class SimulatedHosts:
    """Stands in for `Hosts`. All that concerns timing, and nothing else, comes from `draw`."""

    def __init__(self, scripts, draw):
        self.scripts, self.draw = scripts, draw
        # gloo raises when a peer dies, and can be woken. A device's backend just goes on waiting.
        self.is_like_gloo = draw.random() < 0.75
        self.latency = draw.choice([0.0001, 0.0001, 0.01, 0.1])
        self.suspended_at = draw.choice([1, 2, 3, 5, 8, 13, 21, 0, 0, 0, 0, 0])
        self.time = self.time_suspended = self.polls = 0
        self.pools = defaultdict(dict)
        self._listeners, self._agenda, self._order = {}, [], itertools.count()
        self._has_news = False
        self._windows, self._counted = {}, {}
        # How often the ranks began a test with no word from the controller.
        self.went_on = 0
        self.begun = []

    def after(self, seconds, action, *arguments):
        heapq.heappush(self._agenda, (self.time + seconds, next(self._order), action, arguments))

    def relay(self, event):
        """As a host does, with its own `Window`."""
        pool = event.pool
        if window := self._windows.get(pool):
            window.count(self.time - self._counted[pool])
            self._counted[pool] = self.time
            if stamp := window.stamp(pool):
                self._deliver(stamp)
        self._deliver(event)
        if window:
            match window.hear(event.rank, event.run, encode(event.message), self.time):
                case m.RunTest() as test:
                    self.went_on += 1
                    self._deliver(m.FromRank(pool, 0, test.run, m.WentOn()))
                    self._begin(pool, test)
                case m.WindowClosed():
                    self._obey(0, m.CloseWindow(pool))

    def _begin(self, pool, test):
        self._counted[pool] = self.time
        for rank in self.pools[pool].values():
            rank.receive(test)

    def _obey(self, rank, order):
        match order:
            case m.RunWindow(pool, size, tests):
                self._windows[pool] = Window(tests, size, self.time)
                self._begin(pool, tests[0])
            case m.ExtendWindow(pool, tests):
                if pool in self._windows:
                    self._windows[pool].extend(tests, self.time)
            case m.CloseWindow(pool):
                if self._windows.pop(pool, None):
                    self._deliver(m.FromRank(pool, 0, 0, m.WindowClosed()))
            case _:
                self.pools[order.pool][rank].receive(order)

    def _deliver(self, event):
        self._has_news = True
        if listener := self._listeners.get(event.pool):
            listener(event)

    def now(self):
        return self.time + self.time_suspended

    def poll(self, timeout):
        self.polls += 1
        assert self.polls < 5000, "the controller is stuck"
        if self.polls == self.suspended_at:
            # The whole machine sleeps, so no rank gets any further.
            self.time_suspended += 100 * DEADLINE
            return
        until, self._has_news = self.time + max(timeout, 0), False
        while self._agenda and self._agenda[0][0] <= until:
            self.time, _, action, arguments = heapq.heappop(self._agenda)
            action(*arguments)
            if self._has_news:
                until = min(until, self.time + 0.001)
        self.time = until

    def pass_time(self, seconds):
        """While the controller is at other work."""
        until = self.time + seconds
        while self.time < until:
            self.poll(until - self.time)

    def let_news_gather(self):
        self.pass_time(0.02)

    def catch_up(self):
        self.poll(0)

    def listen(self, pool, listener):
        self._listeners[pool] = listener

    def share_host(self, rank, other):
        return True

    def start_ranks(self, pool, specs, port, stream):
        for spec in specs:
            self.pools[pool][spec.rank] = SimulatedRank(self, pool, spec.rank)

    def broadcast(self, size, order):
        for rank in range(size):
            self.send(rank, order)

    def send(self, rank, order):
        self.after(self.latency, self._obey, rank, order)


class SimulatedRank:
    """Its work is a generator that yields seconds to sleep, a call to wait for, or FOR_EVER."""

    def __init__(self, hosts, pool, rank):
        self.hosts, self.pool, self.rank, self.draw = hosts, pool, rank, hosts.draw
        self.peers = hosts.pools[pool]
        self.script = Script(None, [])
        self.is_alive = True
        # What really happened, to compare with what the controller made of it.
        self.was_interrupted_at_work = self.was_killed = self.hung_after_interrupt = False
        self.wider_teardown = self.last_words = None
        self.tests = []
        self._deafness = self.draw.choice([0, 0, 0, 0, 0, 0, 1])
        self._outbox, self._outbox_clear_at = deque(), 0
        self._run = self._events = self._turn = 0
        self._work = self._waits_for = self._holds = None
        self._is_alone = False
        self._begin()
        self.say(m.Started(1, 1))
        hosts.after(self.draw.choice([0.01, 0.01, 0.01, 2]), self.say, m.Ready())

    def _begin(self):
        self.made, self._operations, self._comparable = Counter(), [], True
        self._phase, self._passed = "finished", []

    def say(self, message, delay=0):
        """In order for each rank, and in any order between ranks."""
        hosts = self.hosts
        due = hosts.time + delay + hosts.latency * self.draw.random()
        self._outbox_clear_at = max(self._outbox_clear_at, due)
        self._outbox.append(m.FromRank(self.pool, self.rank, self._run, message))
        wait = self._outbox_clear_at - hosts.time
        hosts.after(wait, lambda: hosts.relay(self._outbox.popleft()))

    def receive(self, order):
        if not self.is_alive:
            return
        match getattr(order, "message", order):
            case m.Probe(detailed) if self._deafness:
                self.hosts.after(self._deafness * self.draw.random(), self._answer, detailed)
            case m.Probe(detailed):
                self._answer(detailed)
            case m.DumpStack():
                self.say(m.Stack([], False))
            case m.EndRank(kill=True):
                self.was_killed = True
                self._die(-signal.SIGKILL, 0)
            case m.EndRank() if self._work and not self._waits_for:
                self.was_interrupted_at_work = True
                self._resume(Interrupted())
            case m.BreakOff() if self._waits_for and self.hosts.is_like_gloo:
                self._resume(Interrupted())
            case m.Order() as order:
                assert self._work is None, "an order came to a rank that was at work"
                self._begin()
                self._run, self._work = order.run, self._obey(order)
                self._resume()

    def _tally(self):
        lanes = {group: (GROUPS[group], made, 0) for group, made in self.made.items()}
        return Tally(lanes, self._comparable)

    def _answer(self, detailed):
        if not self.is_alive:
            return
        call = self._waits_for
        state = self._events, self._phase, self._work is None or call is not None
        details = {}
        if detailed:
            details = {"tally": self._tally(), "operations": list(self._operations)}
        self.say(m.Position(*state, [[call.issued]] if call else [], detailed, **details))

    def _resume(self, error=None):
        self._turn += 1
        self._events += 1
        self._waits_for = None
        try:
            wanted = self._work.throw(error) if error else next(self._work)
        except StopIteration:
            self._work, self._phase = None, "finished"
        except Died as death:
            # A large process closes its connections long before its parent can reap it.
            self._die(death.args[0], self.draw.choice([0, 0, 0.3, 3]))
        else:
            if isinstance(wanted, Operation):
                self._waits_for = wanted
                self._look_at_waits()
            elif wanted is not FOR_EVER:
                self.hosts.after(wanted, self._wake, self._turn)

    def _wake(self, turn, error=None):
        if self.is_alive and turn == self._turn:
            self._resume(error)

    def _look_at_waits(self):
        for rank in self.peers.values():
            if rank.is_alive and (call := rank._waits_for):
                members = [self.peers[member] for member in call.members]
                absent = [
                    peer
                    for peer in members
                    if peer.made[call.lane] < call.number or peer._run != rank._run
                ]
                if not absent:
                    self.hosts.after(0, rank._wake, rank._turn)
                    continue
                # As in a ring, where only a dead rank's neighbours notice.
                notices = self.hosts.is_like_gloo and self.draw.random() < 0.7
                if notices and not all(peer.is_alive for peer in absent):
                    self.hosts.after(0.001, rank._wake, rank._turn, LostPeer(call))

    def _die(self, status, delay):
        self.is_alive = False
        self.say(m.Exited(status), delay)
        self._look_at_waits()

    def _delay(self):
        return self.draw.choice([0.001] * 8 + [0.1, 0.1, 1.4])

    def _obey(self, order):
        try:
            if isinstance(order, m.RunTest):
                yield from self._test(order)
            elif isinstance(order, m.LeaveScopes):
                self._is_alone |= order.alone
                yield from self._leave_scopes()
        except Interrupted:
            self._is_alone = True
            self.say(m.ExitRequested("KeyboardInterrupt", None))
            if isinstance(order, m.RunTest) and self._phase != "teardown":
                yield from self._phase_of_test("teardown")
        if isinstance(order, m.Stop):
            yield from self._leave_scopes()
        self.say(m.Finished(self._passed, self._tally()))
        if isinstance(order, m.Stop):
            self.last_words = "crash" if self.script.crashes_at_exit else "none"
            self._die(-signal.SIGSEGV * self.script.crashes_at_exit, 0)

    def _test(self, order):
        self.tests.append(order.test)
        self.hosts.begun += [order.test] * (self.rank == 0)
        if order.test != "case":
            yield 0.001
            self._report("call", "passed")
            return
        self.script = script = self.hosts.scripts[self.rank]
        if script.marker:
            self.say(expectation(script.marker))
        if script.wider:
            self._holds = script.wider
            self.say(m.Holding(True))
        if (yield from self._phase_of_test("setup")):
            yield from self._phase_of_test("call")
        yield from self._phase_of_test("teardown")

    def _phase_of_test(self, when):
        """Returns whether it passed."""
        self._phase, script = when, self.script
        yield self._delay()
        try:
            for group in script.barriers * (when == "call"):
                yield self._issue(group)
                yield 0.001
        except LostPeer as error:
            self._comparable = False
            self._raise(when, "lost", error.args)
            return False
        ending = script.ending if script.phase == when else "pass"
        if ending in ("crash", "exit"):
            raise Died(-signal.SIGSEGV if ending == "crash" else 0)
        if ending == "hang":
            self.hung_after_interrupt = self._is_alone
            yield FOR_EVER
        elif ending == "skip":
            self._report(when, "skipped", ("test.py", 1, "Skipped: planted"))
        elif ending != "pass":
            self.say(m.Raised())
            yield self._delay() / 4
            self._raise(when, ending)
        elif when == "call" and script.marker:
            self._report(when, "xpassed" + "_strictly" * script.marker.endswith("strict"))
        else:
            self._report(when, "passed")
        return ending == "pass"

    def _leave_scopes(self):
        self._phase = "teardown"
        wider, self._holds = self._holds, None
        if wider is None:
            return
        yield self._delay()
        try:
            if wider == "barrier":
                call = self._issue("all")
                if self._is_alone:
                    raise LostPeer(call)
                yield call
        except LostPeer as error:
            self.wider_teardown = "refused"
            self._report("teardown", "failed", "DistError", awaited=error.args, is_secondary=True)
            return
        self.wider_teardown = wider
        if wider == "crashes":
            raise Died(-signal.SIGABRT)
        if wider == "raises":
            self._report("teardown", "failed", f"leak on {self.rank}", raised=["AssertionError"])
        self.say(m.Holding(False))

    def _issue(self, group):
        self._events += 1
        self.made[group] += 1
        number, members = self.made[group], GROUPS[group]
        call = Operation(self._events, "barrier", group, members, group, number, "", "", None)
        self._operations.append(call)
        return call

    def _raise(self, when, ending, awaited=()):
        kind, text = RAISED[ending]
        outcome = "xfailed" if covers(self.script.marker, ending) else "failed"
        details = {
            "raised": [kind],
            "awaited": awaited,
            "is_secondary": bool(awaited),
            "tally": self._tally(),
        }
        self._report(when, outcome, text, xfail_reason="known", **details)

    def _report(self, when, outcome, longrepr=None, **details):
        self._passed.append(m.PhaseResult(when, outcome, 0, 0, longrepr, **details))
        if outcome != "passed":
            for result in self._passed:
                self.say(result)
            self._passed = []


def new_ranks_of(hosts):
    return SimpleNamespace(
        hosts=hosts,
        holds_devices=False,
        obstacle=None,
        specs=lambda pool, kind, leased: [SimpleNamespace(rank=r) for r in range(kind.size)],
        start_allowance=lambda kind: 0,
        replace_lost_host=lambda: None,
    )
