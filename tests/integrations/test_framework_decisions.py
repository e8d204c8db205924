"""When a framework counts as having joined the world."""

from dataclasses import replace

import pytest

from pytest_distparallel.integrations.frameworks.mismatch import (
    ACCELERATE,
    LIGHTNING,
    Place,
    Setup,
    mismatch,
)

CPU, GPU = Place(4, 4, "cpu", None), Place(4, 2, "cuda", 1)
JOINED = Setup(LIGHTNING, 4, "cuda", 1)


@pytest.mark.parametrize(
    ("place", "changes"),
    [
        (GPU, {}),
        (GPU, {"device_index": None}),
        (CPU, {"device_type": "cpu", "device_index": 0}),
        (GPU, {"device_type": "cpu", "device_index": 0, "chose_device": True}),
        (GPU, {"device_index": 3, "chose_device": True}),
        (GPU, {"processes": 1, "device_index": 0, "chose_one_process": True}),
        (GPU, {"is_inherited": True}),
        (Place(1, 1, "cuda", 1), {"processes": 1, "start_method": "spawn"}),
    ],
)
def test_what_passes(place, changes):
    assert mismatch(replace(JOINED, **changes), place) is None


@pytest.mark.parametrize(
    ("place", "changes", "fault", "advice"),
    [
        (GPU, {"processes": 8}, "has 8 processes in a world of 4", "devices=2 and num_nodes=2"),
        (GPU, {"processes": 1, "chose_device": True}, "has 1 process in", "devices=2"),
        (GPU, {"start_method": "fork"}, "processes of its own, by fork", 'strategy="ddp"'),
        (GPU, {"device_index": 0}, "is on cuda:0 where the rank is on cuda:1", "world.device"),
        (
            GPU,
            {"processes": 1, "device_type": "cpu"},
            "has 1 process in a world of 4, and is on cpu where the rank is on cuda",
            "--dist-device=cpu",
        ),
        (CPU, {"processes": 1, "chose_one_process": True}, "it is on cuda where", "accelerator="),
        (CPU, {"framework": ACCELERATE}, "is on cuda where", "ACCELERATE_USE_CPU=1"),
        (GPU, {"framework": ACCELERATE, "device_index": 0}, "cuda:0", "ACCELERATE_TORCH_DEVICE"),
        (GPU, {"framework": ACCELERATE, "processes": 1}, "accelerate did not", "no backend"),
        (GPU, {"processes": 1, "is_inherited": True}, "Lightning did not", "in a test"),
        (
            CPU,
            {"device_type": "cpu", "chose_device": True, "dropped_plugin": "DeepSpeed"},
            "dropped its DeepSpeed plugin on cpu",
            "on GPUs",
        ),
    ],
)
def test_what_fails(place, changes, fault, advice):
    said, advised = mismatch(replace(JOINED, **changes), place)
    assert fault in said
    assert advice in advised
