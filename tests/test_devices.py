"""The choice of device and backend, against stand-ins for hardware that is absent."""

from dataclasses import replace
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch

from pytest_distparallel import devices
from pytest_distparallel.controller.new_ranks import Placement, apparent_machines
from pytest_distparallel.controller.plan import Kind, plan_for
from pytest_distparallel.controller.start_method import StartMethod, Templates
from pytest_distparallel.devices import Device, DeviceError, Survey, select
from pytest_distparallel.options import Demand, Options

DEFAULTS = {"cpu": "gloo", "cuda": "nccl", "xpu": "xccl", "mps": "gloo", "hpu": "fake"}
GLOO = {"gloo": ["cpu", "cuda"]}
CPU_ONLY = Survey("2.13.0", None, GLOO, DEFAULTS)
IPEX, BINDINGS = "intel_extension_for_pytorch", "oneccl_bindings_for_pytorch"


def machine(kind, count, **backends):
    return Survey("2.8.0+x", Device(kind, count), GLOO | backends, DEFAULTS)


def cuda(count):
    return machine("cuda", count, nccl=["cuda"])


def xpu(count):
    return machine("xpu", count, xccl=["xpu"])


@pytest.mark.parametrize(
    ("survey", "options", "expected"),
    [
        (CPU_ONLY, (None, None, None), ("cpu", "gloo", 4, None)),
        (CPU_ONLY, (None, None, 2), ("cpu", "gloo", 2, 2)),
        (cuda(8), (None, None, None), ("cuda", "nccl", 8, 8)),
        (cuda(8), ("cpu", None, None), ("cpu", "gloo", 4, None)),
        (cuda(1), ("cuda", "gloo", 4), ("cuda", "gloo", 4, 4)),
        (cuda(2), (None, "cpu:gloo,cuda:nccl", 2), ("cuda", "cpu:gloo,cuda:nccl", 2, 2)),
        (xpu(2), (None, None, None), ("xpu", "xccl", 2, 2)),
        (machine("npu", 2, hccl=["npu"]), ("npu", "hccl", None), ("npu", "hccl", 2, 2)),
    ],
)
def test_choice(survey, options, expected):
    chosen = select(survey, *options)
    assert (chosen.device.type, chosen.backend, chosen.world_size, chosen.cap) == expected
    assert chosen.fallback is None


@pytest.mark.parametrize(
    ("survey", "why"),
    [
        (cuda(2), "4 ranks need 4 cuda devices, and 2 are visible"),
        (cuda(0), "no cuda device is visible"),
        (machine("hpu", 4), "no available fake backend serves hpu"),
    ],
)
def test_auto_falls_back_to_cpu_and_says_why(survey, why):
    chosen = select(survey, None, None, 4)
    assert (chosen.device.type, chosen.fallback) == ("cpu", why)


@pytest.mark.parametrize(
    ("survey", "options", "error"),
    [
        (cuda(2), ("cuda", None, 4), "4 ranks need 4 cuda devices"),
        (cuda(0), ("cuda", None, None), "no cuda device is visible"),
        (cuda(2), ("xpu", None, None), "no such device here; use cpu or cuda"),
        (cuda(2), (None, "nccl", 4), "2 are visible, and no available nccl backend serves cpu"),
        (xpu(2), ("xpu", "gloo", 2), "no available gloo backend serves xpu"),
        (CPU_ONLY, (None, "nccl", None), "has no nccl backend here"),
    ],
)
def test_what_was_named_is_never_replaced(survey, options, error):
    with pytest.raises(DeviceError, match=error):
        select(survey, *options)


def test_apple_silicon_is_a_machine_with_no_accelerator(monkeypatch):
    chosen = select(machine("mps", 1), None, None, None)
    assert (chosen.device.type, chosen.world_size, chosen.fallback) == ("cpu", 4, None)
    monkeypatch.setattr(torch.accelerator, "current_accelerator", lambda: torch.device("mps"))
    assert devices.built_in_accelerator() is None
    monkeypatch.setitem(torch.distributed.Backend.backend_capability, "metal", ["mps"])
    assert devices.built_in_accelerator() == "mps"
    assert select(machine("mps", 1, metal=["mps"]), None, "metal", None).device.type == "mps"


@pytest.mark.parametrize("name", ["nccl", "nccl2", "nccl-lazy"])
def test_nccl_is_known_under_each_of_its_names(name):
    chosen = select(machine("cuda", 1, **{name: ["cuda"]}), None, name, 2, share=True)
    assert chosen.binds_group_to_device
    assert chosen.runs_in_order
    assert chosen.host_id_variable == "NCCL_HOSTID"
    assert devices.default_variables(chosen, 0, 2, one_machine=True)["NCCL_NET"] == "Socket"


@pytest.mark.parametrize(
    ("variables", "expected"),
    [
        ({}, "1,2"),
        ({"CUDA_VISIBLE_DEVICES": "4,5,6"}, "5,6"),
        ({"CUDA_VISIBLE_DEVICES": "4,5,6", "HIP_VISIBLE_DEVICES": "3,2,1"}, "2,1"),
    ],
)
def test_a_lease_on_rocm_stays_within_either_of_the_users_masks(variables, expected):
    assert devices.visibility_mask("HIP_VISIBLE_DEVICES", [1, 2], variables) == expected


def install_backend(project, source):
    project.write(vendor=source, test_it="def test_it(world): assert world.backend == 'vccl'")
    (info := project.folder / "vendor-1.dist-info").mkdir()
    (info / "METADATA").write_text("Name: vendor\nVersion: 1\n")
    (info / "entry_points.txt").write_text("[torch.distributed.backends]\nvccl = vendor:register")


needs_entry_points = pytest.mark.skipif(
    torch.__version__ < "2.14", reason="backends have entry points from torch 2.14 on"
)


@needs_entry_points
def test_a_backend_is_found_by_its_entry_point(project):
    source = """
        import torch.distributed as dist

        def register():
            dist.Backend.register_backend("vccl", dist.ProcessGroupGloo, devices=["cpu"])
    """
    install_backend(project, source)
    options = "--dist-device=cpu", "--dist-world-size=2"
    assert project.run(*options, "--dist-backend=vccl").outcomes == {"test_it": "passed"}
    assert " or vccl, name its device" in project.run(*options, "--dist-backend=vcl").output


@needs_entry_points
def test_an_entry_point_that_fails_is_a_usage_error(project):
    install_backend(project, "import libvendor")
    run = project.run("--dist-backend=vccl")
    assert run.status == pytest.ExitCode.USAGE_ERROR
    assert "cannot load the vccl backend: ModuleNotFoundError: No module named" in run.output


@pytest.mark.parametrize("is_broken", [False, True])
def test_a_driver_that_another_library_started_rules_out_a_fork(project, is_broken):
    project.write(
        vendor=f"""
            import os, torch

            class Module:
                started_in = None

                def device_count(self):
                    if {is_broken} or self.started_in not in (None, os.getpid()):
                        raise RuntimeError("initialization error")
                    return 1

                def is_available(self):
                    return False

            torch.utils.rename_privateuse1_backend("toy")
            torch._register_device_module("toy", Module())
            torch.distributed.Backend.register_backend("toyccl", print, devices=["toy"])
        """,
        conftest="""
            import os, pytest, torch, vendor

            torch.toy.started_in = os.getpid()

            def pytest_distparallel_planned():
                pytest.exit("no rank can run on it")
        """,
        test_it="def test_it(world): pass",
    )
    output = project.run("--dist-import=vendor", "--dist-device=toy").output
    assert ("spawned because collection initialised the toy driver" in output) != is_broken
    assert ("looking for devices failed: RuntimeError: initialization" in output) == is_broken


def test_only_this_machines_share_needs_devices_here():
    assert select(cuda(4), "cuda", None, 8, machine_ranks=4).world_size == 8


@pytest.mark.parametrize(
    ("survey", "ipex", "expected"),
    [
        (xpu(2), "2.8.10+xpu", ("xccl", (IPEX,))),
        (xpu(2), "2.7.10+xpu", ("xccl", ())),
        (machine("xpu", 2), "2.8.10+xpu", ("ccl", (IPEX, BINDINGS))),
        (machine("xpu", 2), "2.7.10+xpu", ("gloo", ())),
    ],
)
def test_ipex_is_used_only_beside_its_own_torch(survey, ipex, expected):
    chosen = select(replace(survey, ipex_version=ipex, has_ccl_bindings=True), None, None, 2)
    assert (chosen.backend, chosen.rank_imports) == expected


def specs_for(selection, size, config, leased=None):
    placement = Placement(
        config, Options(), selection, Path("base"), Templates(StartMethod("fork"))
    )
    return placement.specs(1, Kind(size), [0] * size, leased)


def test_cuda_ranks_get_a_device_each_and_bind_their_group(pytestconfig):
    specs = specs_for(select(cuda(4), None, None, 2), 2, pytestconfig)
    assert [(spec.device_index, spec.bind_group_to_device) for spec in specs] == [
        (0, True),
        (1, True),
    ]
    assert specs[1].default_variables["NCCL_SOCKET_IFNAME"].startswith("lo")


def test_gloo_ranks_share_a_gpu_but_cannot_send_from_it(pytestconfig):
    specs = specs_for(select(cuda(1), "cuda", "gloo", 2), 2, pytestconfig)
    assert [spec.device_index for spec in specs] == [0, 0]
    assert "point_to_point" not in specs[0].capabilities


def test_xpu_ranks_get_ccl_defaults_and_no_device_id(pytestconfig):
    spec = specs_for(select(xpu(2), None, None, None), 2, pytestconfig)[1]
    assert (spec.device_index, spec.bind_group_to_device) == (1, False)
    wanted = {"CCL_PROCESS_LAUNCHER": "none", "CCL_LOCAL_RANK": "1", "CCL_LOCAL_SIZE": "2"}
    assert wanted.items() <= spec.default_variables.items()
    assert "ZE_AFFINITY_MASK" not in spec.variables


def test_a_lease_masks_the_whole_world_within_the_users_mask(pytestconfig, monkeypatch):
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "7, 5,GPU-a,3")
    device = Device("cuda", 4, visibility_variable="CUDA_VISIBLE_DEVICES")
    selection = select(replace(cuda(4), accelerator=device), None, None, 2)
    specs = specs_for(selection, 2, pytestconfig, leased=[1, 2])
    assert [(s.variables["CUDA_VISIBLE_DEVICES"], s.device_index) for s in specs] == [
        ("5,GPU-a", 0),
        ("5,GPU-a", 1),
    ]


def test_an_intel_gpu_without_float64_says_so(monkeypatch):
    monkeypatch.setattr(torch.xpu, "device_count", lambda: 2)
    monkeypatch.setattr(torch.xpu, "is_bf16_supported", lambda: True)
    properties = SimpleNamespace(has_fp64=False, name="Arc")
    monkeypatch.setattr(torch.xpu, "get_device_properties", lambda _: properties)
    found = devices.survey_machine("xpu").accelerator
    assert (found.count, found.name, found.visibility_variable) == (2, "Arc", "ZE_AFFINITY_MASK")
    assert "bfloat16" in found.capabilities
    assert "float64" not in found.capabilities


def test_a_registered_device_is_counted_outside_the_controller(project):
    project.write(
        vendor="""
            import os, torch
            from torch.utils import backend_registration

            class Module:
                def device_count(self):
                    with open("counted-in", "a") as file:
                        print(os.getpid(), file=file)
                    return 1

                def is_available(self):
                    return False

            torch.utils.rename_privateuse1_backend("toy")
            torch._register_device_module("toy", Module())
            torch.distributed.Backend.register_backend("toyccl", print, devices=["toy"])
        """,
        test_it="def test_it(world): pass",
    )
    options = ["--dist-import=vendor", "--dist-world-size=2", "-q"]
    run = project.run(*options, "--dist-strict")
    assert run.status == pytest.ExitCode.USAGE_ERROR
    assert "forbids the fall-back to CPU: 2 ranks need 2 toy devices, and 1 is" in run.output
    assert str(run.process.pid) not in (project.folder / "counted-in").read_text().split()


def test_a_fall_back_is_reported_even_when_quiet(project):
    project.write(
        conftest="""
            from pytest_distparallel import Device

            def pytest_distparallel_device():
                return Device("toy", count=1, backend="gloo", torch_type="cpu")
        """,
        test_it="def test_it(world): assert world.size == 2",
    )
    run = project.run("--dist-world-size=2", "-qq")
    assert run.status == 0
    assert "fell back to CPU: 2 ranks need 2 toy devices, and 1 is visible" in run.output


@pytest.mark.parametrize(
    ("count", "size", "expected"),
    [(1, None, (4, None)), (8, None, (8, None)), (2, 3, (3, 3)), (4, 2, (2, 2))],
)
def test_sharing_lifts_the_cap_of_the_device_count(count, size, expected):
    chosen = select(cuda(count), None, None, size, share=True)
    assert (chosen.backend, chosen.fallback, chosen.exclusive) == ("nccl", None, False)
    assert (chosen.world_size, chosen.cap) == expected


def test_sharing_needs_a_device_and_changes_nothing_on_cpu():
    assert select(cuda(0), None, None, 4, share=True).fallback == "no cuda device is visible"
    assert select(CPU_ONLY, None, None, None, share=True).world_size == 4


def test_nccl_ranks_on_one_gpu_pose_as_machines(pytestconfig):
    specs = specs_for(select(cuda(2), "cuda", None, 5, share=True), 5, pytestconfig)
    names = ("LOCAL_RANK", "LOCAL_WORLD_SIZE", "GROUP_RANK")
    assert ["".join(map(s.variables.get, names)) for s in specs] == [
        "020",
        "120",
        "021",
        "121",
        "012",
    ]
    assert [spec.device_index for spec in specs] == [0, 1, 0, 1, 0]
    assert len({spec.variables["NCCL_HOSTID"] for spec in specs}) == 5
    defaults = specs[4].default_variables
    assert (defaults["NCCL_NET"], defaults["NCCL_SOCKET_IFNAME"][:2]) == ("Socket", "lo")


def test_a_world_that_fits_is_not_made_to_share(pytestconfig):
    specs = specs_for(select(cuda(2), "cuda", None, 4, share=True), 2, pytestconfig)
    assert not {"NCCL_HOSTID", "NCCL_NET"} & {*specs[1].variables, *specs[1].default_variables}


def test_real_machines_are_split_apart_from_one_another():
    assert apparent_machines([0, 0, 0, 1, 1, 1], 2) == [0, 0, 1, 2, 2, 3]


@pytest.mark.parametrize(("version", "expected"), [("2.8.0+xpu", False), ("2.9.0+xpu", True)])
def test_xccl_has_a_flight_recorder_from_torch_2_9(version, expected):
    chosen = select(replace(xpu(2), torch_version=version), None, None, 2)
    assert ("flight_recorder" in chosen.capabilities) == expected


@pytest.mark.parametrize(
    ("traits", "expected"),
    [
        ({"backend": "accl"}, {"gloo"}),
        ({"backend": "accl", "honours_tags": True}, {"gloo", "accl"}),
        ({"backend": "cpu:gloo,acme:accl", "honours_tags": True}, {"gloo", "accl"}),
    ],
)
def test_a_port_says_whether_its_backend_honours_tags(traits, expected):
    survey = Survey("2.13.0", Device("acme", 2, **traits), GLOO | {"accl": ["acme"]}, DEFAULTS)
    assert set(select(survey, "acme", None, None).backends_with_tags) == expected


@pytest.mark.parametrize(
    ("version", "backend", "unset", "zero", "one"),
    [
        ("2.13.0+cpu", "gloo", False, False, False),
        ("2.14.1", "nccl", False, False, True),
        ("2.14.1", "cpu:gloo,cuda:nccl-lazy", True, True, True),
        ("2.15.0.dev1", "nccl", True, False, True),
        ("2.15.0", "nccl-legacy", False, False, False),
        ("2.16.0", "gloo", True, True, True),
        ("3.0.0", "nccl", True, True, True),
    ],
)
def test_which_nccl_backend_the_rules_follow(version, backend, unset, zero, one):
    chosen = devices.Selection(Device("cuda"), backend, 2, None, True, torch_version=version)
    environments = [{}, {"TORCH_DIST_USE_NCCL2": "0"}, {"TORCH_DIST_USE_NCCL2": "1"}]
    assert list(map(chosen.follows_rewrite, environments)) == [unset, zero, one]


@pytest.mark.parametrize(
    ("backend", "is_rewritten", "unbound", "bound"),
    [
        ("nccl", False, True, False),
        ("nccl", True, False, False),
        ("nccl2", False, False, False),
        ("nccl-legacy", True, True, False),
        ("nccl-lazy", True, True, True),
        ("xccl", True, True, True),
        ("a-vendors", True, True, False),
    ],
)
def test_which_groups_have_a_queue_for_each_pair(backend, is_rewritten, unbound, bound):
    found = [
        devices.has_queues_for_pairs(f"cpu:gloo,gpu:{backend}", "gpu", is_bound, is_rewritten)
        for is_bound in (False, True)
    ]
    assert found == [unbound, bound]


def simulated(count):
    sizing = {"max_count": 127, "count_variable": "COUNT", "memory_variable": "MEMORY"}
    device = Device("sim:cuda", count, torch_type="cuda", simulated=True, **sizing)
    return replace(cuda(count), accelerator=device)


def test_a_simulated_machine_grows_with_its_world(pytestconfig):
    chosen = select(simulated(8), "sim:cuda", None, None)
    assert (chosen.backend, chosen.world_size, chosen.cap) == ("nccl", 8, 127)
    assert "flight_recorder" not in chosen.capabilities
    for size, count in (2, "8"), (64, "64"):
        specs = specs_for(chosen, size, pytestconfig)
        assert [(s.device_index, s.variables["COUNT"]) for s in specs] == [
            (rank, count) for rank in range(size)
        ]
    with pytest.raises(DeviceError, match="128 ranks need 128 sim:cuda devices, and 127 are"):
        select(simulated(8), "sim:cuda", None, 128)


def test_a_test_with_a_memory_limit_needs_a_simulated_device():
    demand = Demand.from_marker(pytest.mark.world(memory="1KiB").mark)
    plan = plan_for(demand, select(simulated(2), "sim:cuda", None, None), Options())
    assert (plan.kind.memory, plan.skip) == (1024, None)
    assert plan_for(demand, select(cuda(2), None, None, None), Options()).skip.startswith(
        "unsupported"
    )
