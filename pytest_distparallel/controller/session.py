"""Brings the controller up before the first test, and takes everything down after the last."""

from __future__ import annotations

import contextlib
import gc
import math
import sys
import tempfile
import time
from collections.abc import Iterator, Sequence
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING

import pytest

from pytest_distparallel.compat import private_pytest
from pytest_distparallel.compat.private_python import freeze_garbage
from pytest_distparallel.controller import detection, hosts, marks, nodes, quick_exit, start_method
from pytest_distparallel.controller.adoption import adoption_of
from pytest_distparallel.controller.console import Console
from pytest_distparallel.controller.dispatch import Dispatcher
from pytest_distparallel.controller.head_start import HEAD_START
from pytest_distparallel.controller.hosts import Hosts
from pytest_distparallel.controller.leases import Lease
from pytest_distparallel.controller.new_ranks import NewRanks, Placement
from pytest_distparallel.controller.overwritten_files import RanksFiles
from pytest_distparallel.controller.plan import Kind, Plan, check_level, plan_for
from pytest_distparallel.controller.pool import Pool
from pytest_distparallel.controller.pools import Pools
from pytest_distparallel.controller.reports import SessionState, notify, report_at_the_end
from pytest_distparallel.controller.schedule import Scheduler
from pytest_distparallel.controller.scopes import Scopes
from pytest_distparallel.controller.spares import Spares, may_overlap, starts_with_users_code
from pytest_distparallel.controller.watching import Watch
from pytest_distparallel.devices import DeviceError, Selection
from pytest_distparallel.integrations import benchmark, session_end
from pytest_distparallel.integrations.timeout import TimeoutGuard
from pytest_distparallel.launch import fork_safety, host, parameter_order, processes, recipe
from pytest_distparallel.launch.collection_watch import EVERY_VARIABLE, CollectionWatch
from pytest_distparallel.launch.processes import HostProcess
from pytest_distparallel.launch.rank_variables import Torchrun
from pytest_distparallel.launch.torchrun import end_as_on_ctrl_c, serve_as_host
from pytest_distparallel.options import DEFAULT_TIMEOUT, MarkerError, Options
from pytest_distparallel.outcomes import Environment
from pytest_distparallel.protocol.channel import Channel
from pytest_distparallel.protocol.keys import key_of
from pytest_distparallel.protocol.messages import Loaded
from pytest_distparallel.protocol.specs import Hazards
from pytest_distparallel.rank import master_port
from pytest_distparallel.results import summary
from pytest_distparallel.verdict.aftermath import Aftermath
from pytest_distparallel.verdict.explain.narrator import Narrator
from pytest_distparallel.verdict.judging import judge_watched
from pytest_distparallel.verdict.waiting import Limits

if TYPE_CHECKING:
    from pytest_distparallel.launch.template import Template

_JOIN_PATIENCE = 60.0


@contextlib.contextmanager
def controlling(
    session: pytest.Session, options: Options, watch: CollectionWatch
) -> Iterator[None]:
    config = session.config
    with contextlib.ExitStack() as stack:
        try:
            _Controller(session, options, watch, stack).start()
        except pytest.UsageError as error:
            if not hasattr(config, "workeroutput"):
                raise
            config.workeroutput[summary.USAGE_ERROR_KEY] = str(error)
            pytest.exit(str(error))
        quick_exit.arrange(watch.held_before)
        yield


class _Controller:
    def __init__(
        self,
        session: pytest.Session,
        options: Options,
        watch: CollectionWatch,
        stack: contextlib.ExitStack,
    ) -> None:
        self._session, self._config, self._options = session, session.config, options
        self._watch, self._stack = watch, stack
        self._torchrun = Torchrun.detect()
        self._items = [item for item in session.items if marks.is_distributed(item, options)]
        self._hosts, self._head_start = Hosts(), session.config.stash[HEAD_START]
        self._method, self._hazards = start_method.StartMethod("spawn"), Hazards()
        self._on_cpu = True
        self._template: Template | None = None
        self._adoption = adoption_of(session.config)
        self._adopted = set(filter(self._adoption.has_adopted, self._items))
        self._only_workers = len(self._adopted) == len(self._items)
        self._plans: dict[pytest.Item, Plan] = {}
        self._shortcomings: list[str] = []

    def start(self) -> None:
        config = self._config
        if self._torchrun and hasattr(config, "workerinput"):
            raise pytest.UsageError("pytest-xdist cannot be used under torchrun: leave out -n")
        problem = None
        if marks.stops_after_collection(self._session):
            problem = "collection failed there"
        try:
            selection = self._look_around()
        except pytest.UsageError as error:
            if self._torchrun is None:
                raise
            selection, problem = None, str(error)
        # A spawned rank has about as much to do as this process has done so far.
        self._own_start_up = time.process_time()
        users = [i for i in self._session.items if marks.may_use_ranks(i, self._options)]
        self._recipe = recipe.write_recipe(
            self._session,
            users,
            workers=self._adoption.recipe_for_workers(),
            insists=self._options.start_method is not None,
            on_cpu=self._on_cpu,
        )
        if self._torchrun and self._torchrun.rank > 0:
            serve_as_host(self._torchrun, self._keys(), problem, self._start_host, self._patience())
        self._stack.callback(self._hosts.close_local_host)
        self._hosts.start_local_host(self._start_host)
        if self._torchrun:
            self._gather(self._torchrun, agree=problem is None)
        if selection is None:
            raise pytest.UsageError(problem)
        if problem is None:
            self._plan_for_machines(selection)
            self._take_over(selection)

    def _look_around(self) -> Selection:
        config, options = self._config, self._options
        try:
            detection.import_requirements(config, options)
        finally:
            self._watch.stop()
        selection = detection.select_device(config, options, self._torchrun)
        # Whether torchrun's machines are enough is known once they have all come.
        is_spread = self._torchrun and selection.world_size > self._torchrun.local_size
        if options.nodes and not is_spread:
            is_size_given = bool(options.world_size or self._torchrun)
            try:
                selection = nodes.fit_run(selection, options.nodes, is_size_given)
            except DeviceError as error:
                raise pytest.UsageError(str(error)) from None
        # Workers are no forks of this process, so only a system without forks matters to them.
        if not self._only_workers or fork_safety.has_no_forks():
            self._hazards = detection.find_hazards(config, options, self._watch, selection)
        self._method = start_method.choose_start_method(options.start_method, self._hazards)
        self._on_cpu = selection.device.tensor_type == "cpu"
        self._plans = {item: self._plan(item, selection) for item in self._items}
        levels = {plan.kind.checks for plan in self._plans.values()}
        self._shortcomings = detection.check_names(
            options, levels or {check_level(None, selection, options)}
        )
        return selection

    def _keys(self) -> list[str]:
        return sorted(map(key_of, self._items))

    def _patience(self) -> float:
        """For the other machines to finish collecting."""
        return (
            min(self._options.timeout or DEFAULT_TIMEOUT, _JOIN_PATIENCE) + 10 * self._own_start_up
        )

    def _start_host(self, channel: Channel, ours: Sequence[Channel] = ()) -> HostProcess:
        if self._method.name != "fork" and self._recipe.refusal and not self._only_workers:
            raise pytest.UsageError(self._recipe.refusal)
        if self._method.name == "spawn":
            self._head_start.call_off()
            return host.spawn_host(self._recipe, channel)
        if self._is_fit_for_some_ranks():
            from pytest_distparallel.launch.template import Template
            from pytest_distparallel.rank.seeds import Origin

            session, watch = self._session, self._watch
            origin = Origin(watch.python_random_state[1], None, watch.first_torch_seed)
            self._template = Template(session, session.items, watch, origin, bool(self._torchrun))
        # Collecting what has been imported over and over would copy the pages that the host shares.
        if not gc.get_freeze_count():
            self._config.add_cleanup(freeze_garbage())
        with self._head_start.handing_over() as early:
            return host.fork_host(self._recipe, self._template, channel, ours, early)

    def _is_fit_for_some_ranks(self) -> bool:
        if self._method.name == "fork":
            return not self._only_workers
        # Under torchrun this process has a rank's variables, but for its own MASTER_PORT.
        has_its_port = {*master_port.VARIABLES, EVERY_VARIABLE} & self._watch.looks().keys()
        if not self._torchrun or self._hazards.needs_new_process or has_its_port:
            return False
        from pytest_distparallel.integrations.frameworks import lightning

        # It was not told to join the world. accelerate makes a group, which rules out any fork.
        return not lightning.is_lightning_set_up()

    def _spawn_host(self) -> None:
        self._hosts.start_local_host(lambda channel, _: host.spawn_host(self._recipe, channel))

    def _share_parameters(self) -> None:
        """Only now, as this runs their own `__repr__`. Under torchrun each host has an order."""
        if not (self._torchrun or self._only_workers):
            files = set(self._recipe.files)
            items = (item for item in self._session.items if str(item.path) in files)
            families = parameter_order.families(self._config, items)
            self._recipe = replace(self._recipe, parameters=families)
            self._hosts.send(0, self._recipe)

    def _settle_templates(self, placement: Placement, console: Console, limits: Limits) -> None:
        planned, template = placement.templates, self._template
        # Those whose ranks are to come from two templates.
        items = [
            item
            for item, plan in self._plans.items()
            if plan.kind.size > 1 and not (plan.skip or plan.error or item in self._adopted)
        ]
        if self._method.name != "fork":
            return self._share_parameters()
        if template is None or self._options.start_method or self._torchrun:
            return None

        def collect_again(hash_seed: int | None) -> Loaded | str:
            if self._recipe.refusal:
                return self._recipe.refusal
            self._share_parameters()
            pool = Pool(self._hosts, console, 1, limits)
            (spec,) = placement.specs(pool.id, Kind(1), [0], None)
            spec = replace(spec, variables={}, default_variables={}, hash_seed=hash_seed)
            patience = max(limits.deadline(), DEFAULT_TIMEOUT) + 10 * self._own_start_up
            return pool.try_template(replace(spec, is_trial=True), patience)

        differ = items and (planned.sets_hash_seeds or template.drawn)
        if differ or fork_safety.may_have_looked_earlier(self._watch):
            placement.templates = start_method.settle(planned, items, template.drawn, collect_again)
        for item in placement.templates.one_template_tests:
            plan = self._plans[item]
            self._plans[item] = replace(plan, kind=replace(plan.kind, needs_one_template=True))
        self._method = placement.templates.method
        return None

    def _settle_nodes(self, placement: Placement, selection: Selection) -> str | None:
        """Has nodes collect for themselves if they must. Gives what the header is to say."""
        variable = selection.device.visibility_variable
        look = variable and fork_safety.look_at_devices(self._config, self._watch, variable)
        has_nodes = any(plan.kind.nodes > 1 for plan in self._plans.values())
        if not (look and has_nodes and self._method.name == "fork"):
            return None
        if self._options.start_method or self._recipe.refusal:
            notify(self._config, f"{look}, and forked ranks keep that answer on every node")
            return None
        placement.templates = replace(placement.templates, collects_on_each_node=True)
        self._share_parameters()
        return f"ranks on nodes come from fork servers because {look}, and each node has its own"

    def _plan_for_machines(self, selection: Selection) -> None:
        machines = [self._hosts.machine_of(rank) for rank in range(selection.world_size)]
        wanted, spanned = self._options.nodes, len(set(machines))
        if spanned == 1:
            return
        if wanted and wanted != spanned:
            raise pytest.UsageError(
                f"--dist-nodes={wanted}: the ranks are on {spanned} machines, which are their "
                "nodes; leave the option out"
            )
        self._plans = {item: self._plan(item, selection, machines) for item in self._items}

    def _gather(self, torchrun: Torchrun, agree: bool) -> None:
        def dismiss() -> None:
            # torchrun ends us as soon as one of them exits, so this waits for the reports.
            sys.stdout.flush()
            self._hosts.dismiss_remote_hosts(int(self._session.exitstatus))

        self._config.add_cleanup(dismiss)
        self._stack.enter_context(end_as_on_ctrl_c())
        hellos = hosts.gather_hosts(self._hosts, torchrun, self._patience())
        if agree and (problem := hosts.disagreement(self._keys(), hellos)):
            raise pytest.UsageError(problem)

    def _take_over(self, selection: Selection) -> None:
        import torch

        config, options, hosts, plans = self._config, self._options, self._hosts, self._plans
        basetemp, console = self._basetemp(), Console(config)
        limits = Limits(DEFAULT_TIMEOUT, options.stall, run_timeout=options.timeout)
        hash_seed = start_method.users_hash_seed()
        is_set = hash_seed is not None or options.start_method == "fork" or bool(self._torchrun)
        planned = start_method.Templates(self._method, hash_seed, sets_hash_seeds=not is_set)
        narrator = Narrator(
            str(config.invocation_params.dir),
            config.getoption("tbstyle", "auto"),
            config.getoption("fulltrace", False),
            config.get_verbosity() > 0,
        )
        watch = self._listen_for_launchers(narrator)
        address = watch.address if watch else None
        placement = Placement(config, options, selection, basetemp, planned, address)
        self._settle_templates(placement, console, limits)
        of_nodes = self._settle_nodes(placement, selection)
        is_laid_out = (options.nodes or 1) > 1 and hosts.machine_of(selection.world_size - 1) == 0
        here = min(self._torchrun.local_size if self._torchrun else math.inf, selection.world_size)
        environment = Environment(
            selection.device.type,
            selection.device.name,
            selection.backend,
            selection.world_size,
            self._method.name,
            str(torch.__version__),
            hosts.machines,
            selection.fallback,
            self._method.reason,
            selection.device.simulated,
            selection.device.count if selection.shares_devices(int(here)) else None,
            placement.templates.remark,
            options.nodes if is_laid_out else None,
        )
        if terminal := config.pluginmanager.get_plugin("terminalreporter"):
            summary.announce(terminal, environment)
            summary.announce_checks(terminal, check_level(None, selection, options), options.vary)
            if of_nodes:
                terminal.write_line(f"distparallel: {of_nodes}")
            if is_laid_out and options.adopt:
                terminal.write_line("distparallel: adopted workers stay on one node")
        for warning in filter(None, [self._method.warning, *self._shortcomings]):
            notify(config, warning)
        lease = None
        if hasattr(config, "workerinput") and selection.exclusive and selection.device.count:
            lease = Lease(basetemp.parent, selection.device.count)
        new_ranks = NewRanks(
            hosts,
            placement,
            selection.device,
            environment,
            self._own_start_up,
            self._spawn_host,
            self._recipe.refusal,
            self._head_start.note,
        )
        dispatched = {item: plan for item, plan in plans.items() if item not in self._adopted}
        runs_tests = len(dispatched) < len(self._session.items)
        files = RanksFiles(self._watch, runs_tests or session_end.suite_hears_reports(config))
        config.pluginmanager.register(files)
        state = SessionState(self._session)
        may_start_ahead = may_overlap(selection.device, bool(lease), bool(self._torchrun))
        may_start_ahead &= not starts_with_users_code(config, options)
        spares = Spares(new_ranks) if may_start_ahead else None
        pools = Pools(
            new_ranks, console, narrator, limits, lease, state.hear, files.remember, spares
        )

        @self._stack.push
        def close(kind: object, error: BaseException | None, _: object) -> None:
            try:
                pools.close(is_interrupted=kind is KeyboardInterrupt)
            finally:
                report_at_the_end(self._session, pools.take_aftermath(), error)

        timeouts = TimeoutGuard(plans)
        scopes = Scopes(pools, dispatched, timeouts)
        scheduler = Scheduler(pools, watch)
        self._stack.callback(scheduler.abandon_window)
        dispatcher = Dispatcher(self._session, options, dispatched, scheduler, scopes, basetemp)
        for plugin in (timeouts, scopes, dispatcher):
            config.pluginmanager.register(plugin)
        sizes = {item: plan.kind.size for item, plan in plans.items()}
        adopted = {item: sizes[item] for item in self._adopted}
        self._adoption.start(adopted, dispatcher, selection, timeouts, self._stack)
        config.hook.pytest_distparallel_planned(
            config=config, environment=environment, world_sizes=sizes
        )

    def _listen_for_launchers(self, narrator: Narrator) -> Watch | None:
        config = self._config
        if self._options.checks == "off":
            return None
        try:
            watch = Watch(self._options, narrator, lambda: private_pytest.uncaptured(config))
        except OSError as error:
            cause = processes.explain_full_disk(error)
            notify(config, f"the processes that tests start cannot be watched: {cause}")
            return None
        self._hosts.once_readable(watch.listener, watch.start)

        @self._stack.push
        def close(_kind: object, error: BaseException | None, _: object) -> None:
            try:
                settled = watch.settle(has_failed=False, is_last=True)
            finally:
                watch.close()
            errors = (judge_watched(settled.reports),) if settled.faults else ()
            report_at_the_end(self._session, Aftermath(errors), error)

        return watch

    def _plan(self, item: pytest.Item, selection: Selection, machines: Sequence[int] = ()) -> Plan:
        if item not in self._adopted and (refusal := benchmark.refusal_of_test(item)):
            return Plan(Kind(selection.world_size), error=refusal)
        options = replace(self._options, nodes=None) if item in self._adopted else self._options
        try:
            return plan_for(marks.demand_of(item), selection, options, machines)
        except MarkerError as error:
            return Plan(Kind(selection.world_size), error=str(error))

    def _basetemp(self) -> Path:
        try:
            if factory := private_pytest.temp_path_factory(self._config):
                return factory.getbasetemp()
            return Path(self._stack.enter_context(tempfile.TemporaryDirectory()))
        except OSError as error:
            cause = processes.explain_full_disk(error)
            raise pytest.UsageError(f"the ranks have no temporary folder: {cause}") from None
