"""Each test misuses streams, memory or devices, and has a twin that does not. For two ranks."""

import io
import threading

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.utils.data import DataLoader

pytestmark = pytest.mark.parametrize("faulty", [True, False], ids=["faulty", "twin"])


class Gpu:
    def __init__(self, device):
        self.device, self.api = device, torch.get_device_module(device)
        self.main, self.side = self.api.current_stream(), self.api.Stream()

    def ones(self, *shape, **options):
        """Ready for any stream."""
        made = torch.ones(shape, device=self.device, **options)
        self.api.synchronize()
        return made

    def aside(self):
        return self.api.stream(self.side)


@pytest.fixture
def gpu(world):
    return Gpu(world.device)


def test_prefetch(gpu, faulty):
    host = torch.ones(8).pin_memory()
    with gpu.aside():
        batch = host.to(gpu.device, non_blocking=True)  # at fault
    faulty or gpu.main.wait_stream(gpu.side)
    batch.sum()  # at fault


def test_side_stream_starts_early(gpu, faulty):
    x = gpu.ones(8) * 2  # at fault
    faulty or gpu.side.wait_stream(gpu.main)
    with gpu.aside():
        x.sum().item()  # at fault


def test_input_overwritten(gpu, faulty):
    x = gpu.ones(8)
    with gpu.aside():
        x.sum()  # at fault
    faulty or gpu.main.wait_stream(gpu.side)
    x.zero_()  # at fault


def test_event_recorded_too_soon(gpu, faulty):
    x = gpu.ones(8)
    with gpu.aside():
        early = gpu.side.record_event()
        x.mul_(2)  # at fault
    gpu.main.wait_event(early if faulty else gpu.side.record_event())
    x.sum()  # at fault


def test_host_waits_for_the_wrong_stream(gpu, faulty):
    x = gpu.ones(8)
    with gpu.aside():
        x.mul_(2)  # at fault
    (gpu.main if faulty else gpu.side).synchronize()
    x.cpu()  # at fault


def test_parts_of_a_bucket(gpu, faulty):
    bucket = gpu.ones(8)
    with gpu.aside():
        bucket[:4].mul_(2)  # at fault
    bucket[4 - faulty :].mul_(3)  # at fault


def test_columns(gpu, faulty):
    x = gpu.ones(4, 6)
    with gpu.aside():
        x[:, ::2].mul_(2)  # at fault
    x[1:, 3 - faulty :: 2].sum()  # at fault


def test_synchronous_call_on_a_side_stream(gpu, faulty):
    x = gpu.ones(8)
    with gpu.aside():
        dist.all_reduce(x)  # at fault
    faulty or gpu.main.wait_stream(gpu.side)
    x.sum()  # at fault


def test_wait_on_the_wrong_stream(gpu, faulty):
    x = gpu.ones(8)
    work = dist.all_reduce(x, async_op=True)  # at fault
    work.wait()
    with gpu.aside():
        faulty or work.wait()
        x.sum().item()  # at fault


def test_call_before_its_input(gpu, faulty):
    x = gpu.ones(8)
    with gpu.aside():
        x.mul_(2)  # at fault
    faulty or gpu.main.wait_stream(gpu.side)
    dist.all_reduce(x, async_op=True).wait()  # at fault


def test_gradient_of_the_backward_pass(gpu, faulty):
    weight = gpu.ones(8, requires_grad=True)
    (weight * 2).sum().backward()  # at fault
    faulty or gpu.side.wait_stream(gpu.main)
    with gpu.aside():
        weight.grad.sum().item()  # at fault


def test_running_statistics(gpu, faulty):
    norm, x = nn.BatchNorm1d(4).to(gpu.device).train(faulty), gpu.ones(2, 4)
    with gpu.aside():
        norm(x)  # at fault
    norm.running_mean.sum()  # at fault
    gpu.api.synchronize()


def test_kernel_that_spares_the_host(gpu, faulty):
    x, counts = gpu.ones(8), gpu.ones(2, dtype=torch.int64)
    x.mul_(2)  # at fault
    counts.repeat_interleave(counts, output_size=2 if faulty else None)
    with gpu.aside():
        x.sum().item()  # at fault


def test_on_another_thread(gpu, faulty):
    def log():
        gpu.api.set_device(gpu.device)
        faulty or gpu.main.wait_stream(gpu.side)
        x.sum()  # at fault

    x = gpu.ones(8)
    with gpu.aside():
        x.mul_(2)  # at fault
    (thread := threading.Thread(target=log)).start()
    thread.join()


def test_result_of_a_functional_call(gpu, faulty):
    x = torch.ops._c10d_functional.all_reduce(gpu.ones(8), "sum", dist.group.WORLD.group_name)
    faulty or torch.ops._c10d_functional.wait_tensor(x)
    x.sum()  # at fault
    torch.ops._c10d_functional.wait_tensor(x)


def test_freed(gpu, faulty):
    x = gpu.ones(8)
    with gpu.aside():
        x.sum()  # at fault
    faulty or x.record_stream(gpu.side)
    del x  # at fault
    torch.zeros(8, device=gpu.device)  # at fault


def test_freed_by_a_resize(gpu, faulty):
    x = gpu.ones(8)
    with gpu.aside():
        x.sum()  # at fault
    x.untyped_storage().resize_(0)  # at fault
    faulty or gpu.main.wait_stream(gpu.side)
    torch.zeros(8, device=gpu.device)  # at fault


def test_prefetched_batch_freed(gpu, faulty):
    batch = None
    for _ in range(3):
        with gpu.aside():
            coming = torch.ones(8).to(gpu.device, non_blocking=True)  # at fault
        gpu.main.wait_stream(gpu.side)
        batch = coming  # at fault
        faulty or batch.record_stream(gpu.main)
        batch.sum()  # at fault


def test_freed_after_a_synchronous_call(gpu, faulty):
    x = gpu.ones(8)
    with gpu.aside():
        work = dist.all_reduce(x, async_op=not faulty)  # at fault
    del x  # at fault
    torch.zeros(8, device=gpu.device)  # at fault
    faulty or work.wait()


def test_resized_in_flight(gpu, faulty):
    x = gpu.ones(8)
    work = dist.all_reduce(x, async_op=True)  # at fault
    faulty or work.wait()
    x.untyped_storage().resize_(0)  # at fault
    work.wait()


def test_new_memory_filled_aside(gpu, faulty):
    gpu.ones(8).mul_(2)  # at fault
    buffer = torch.empty(8, device=gpu.device)
    faulty or gpu.side.wait_stream(gpu.main)
    with gpu.aside():
        buffer.zero_()  # at fault
    gpu.main.wait_stream(gpu.side)


def test_offload_read(gpu, faulty):
    host = gpu.ones(8).to("cpu", non_blocking=True)  # at fault
    faulty or gpu.main.synchronize()
    host.sum()  # at fault


def test_offload_read_as_a_list(gpu, faulty):
    host = torch.zeros(2, 8).pin_memory()
    host[0].copy_(gpu.ones(8), non_blocking=True)  # at fault
    host[1 - faulty].tolist()  # at fault


def test_offload_saved(gpu, faulty):
    host = gpu.ones(8).to("cpu", non_blocking=True)  # at fault
    faulty or gpu.main.record_event().synchronize()
    torch.save(host, io.BytesIO())  # at fault


def test_offload_read_as_an_array(gpu, faulty):
    host = torch.zeros(16).pin_memory()
    host[:8].copy_(gpu.ones(8), non_blocking=True)  # at fault
    array = host[:8].numpy()  # at fault
    faulty or gpu.main.synchronize()
    array.sum()


def test_offload_read_through_an_earlier_array(gpu, faulty):
    host = torch.zeros(8).pin_memory()
    array = host.numpy()
    host.copy_(gpu.ones(8), non_blocking=True)  # at fault
    host.to(gpu.device, non_blocking=True)
    faulty or gpu.main.synchronize()
    total = array.sum()  # at fault
    gpu.main.synchronize()
    assert total == 8


def test_only_a_stream_waits_for_the_offload(gpu, faulty):
    x = gpu.ones(8)
    with gpu.aside():
        host = x.to("cpu", non_blocking=True)  # at fault
    gpu.main.wait_stream(gpu.side)
    # Going back needs no more.
    host.clone() if faulty else host.to(gpu.device, non_blocking=True)  # at fault


def test_source_refilled(gpu, faulty):
    host = torch.ones(8).pin_memory() if faulty else torch.ones(8)
    host.to(gpu.device, non_blocking=True)  # at fault
    host.zero_()  # at fault


def test_source_refilled_through_an_array(gpu, faulty):
    host = torch.ones(8).pin_memory()
    batch = host.to(gpu.device, non_blocking=faulty)  # at fault
    host.numpy()[3] = 2
    del host
    batch.sum().item()  # at fault


def test_loaded_where_it_was_saved(gpu, faulty, dist_tmp_path):
    x = gpu.ones(8)
    dist.get_rank() or torch.save(x, dist_tmp_path / "x.pt")
    dist.barrier()
    torch.load(dist_tmp_path / "x.pt", map_location=None if faulty else gpu.device)  # at fault


def test_tensor_in_an_object(gpu, faulty):
    objects = [gpu.ones(8) if faulty else torch.ones(8)]
    dist.broadcast_object_list(objects, 0)  # at fault


def in_a_thread(gpu, faulty, function):
    def run():
        faulty or gpu.api.set_device(gpu.device)
        function()

    (thread := threading.Thread(target=run, name="reader")).start()
    thread.join()


def test_thread_allocates(gpu, faulty):
    in_a_thread(gpu, faulty, lambda: torch.ones(8, device=gpu.device.type))  # at fault


def test_thread_pins(gpu, faulty):
    in_a_thread(gpu, faulty, lambda: torch.ones(8).pin_memory())  # at fault


def test_thread_starts_a_loader(gpu, faulty):
    loader = DataLoader(torch.ones(4), num_workers=1, pin_memory=True)
    in_a_thread(gpu, faulty, lambda: list(loader))  # at fault


def test_devices_shared_out_anew(world, faulty):
    index = 0 if faulty else 1 - world.rank
    torch.ones(8, device=torch.device(world.device.type, index))  # at fault
