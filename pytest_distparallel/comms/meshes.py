"""Where this rank stands in the meshes that a test has made."""

from __future__ import annotations

from collections.abc import Iterable
from typing import Any

from pytest_distparallel.comms.describe import describe_group
from pytest_distparallel.compat import private_torch
from pytest_distparallel.protocol import lanes
from pytest_distparallel.protocol.calls import Operation


class Meshes:
    def __init__(self) -> None:
        # By the lane of each of a mesh's groups. The mesh itself would keep those alive.
        self._coordinates: dict[str, str] = {}

    def install(self) -> None:
        private_torch.watch_meshes(self._note)

    def _note(self, mesh: Any) -> None:
        groups = private_torch.groups_of_mesh(mesh)
        # In one dimension, a rank's number says as much.
        if len(groups) < 2:
            return
        places = [group.rank() for group in groups]
        names = mesh.mesh_dim_names or [f"dim{index}" for index in range(len(groups))]
        text = ", ".join(f"{name}={place}" for name, place in zip(names, places, strict=False))
        for group in filter(None, map(describe_group, groups)):
            self._coordinates[group.lane] = text

    def behind(self, latest_first: Iterable[Operation]) -> str:
        """Those in the mesh that was last used."""
        found = (self._coordinates.get(lanes.group_of(call.lane)) for call in latest_first)
        return next(filter(None, found), "")
