"""Each rank's data, tensor and pipeline groups hold the ranks that the layout says."""

import torch
import torch.distributed as dist

from pytest_distparallel.suites.hybrid.layout import all_layouts


def test_groups_of_every_layout_hold_the_right_ranks(world):
    for layout in all_layouts(world.size):
        mesh = layout.mesh(world)
        strides = {"tp": 1, "dp": layout.tp, "pp": layout.tp * layout.dp}
        for name, stride in strides.items():
            size = getattr(layout, name)
            place = world.rank // stride % size
            members = [torch.tensor([-1], device=world.device) for _ in range(size)]
            own = torch.tensor([world.rank], device=world.device)

            dist.all_gather(members, own, group=mesh.get_group(name))

            expected = [world.rank + (other - place) * stride for other in range(size)]
            assert torch.cat(members).tolist() == expected, f"{name} of {layout}"
            assert mesh.get_local_rank(name) == place
