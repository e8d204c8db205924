#!/usr/bin/env python3
"""Writes the manual's list of patches from the registry. With --check, only compares the two."""

from __future__ import annotations

import importlib
import pkgutil
import re
import sys
from pathlib import Path

import pytest_distparallel
from pytest_distparallel.compat.patches import DECLARED, Where

PAGE = Path(__file__).parent.parent / "docs" / "reference.md"
LIST = re.compile(r"(?<=<!-- patches -->\n).*(?=<!-- /patches -->)", re.DOTALL)


def import_everything(package: str) -> None:
    """A patch is declared as its module loads. The suites have none, nor has `torch.sim`."""
    for module in pkgutil.iter_modules(importlib.import_module(package).__path__, f"{package}."):
        if module.ispkg and not module.name.endswith(".suites"):
            import_everything(module.name)
        elif not module.ispkg and not module.name.endswith(".sim.device_module"):
            importlib.import_module(module.name)


def tables() -> str:
    import_everything(pytest_distparallel.__name__)
    text = ""
    for where in Where:
        rows = sorted((p.what, p.why) for p in DECLARED if p.where is where)
        text += f"\n| {where.value} | Why |\n| --- | --- |\n"
        text += "".join(f"| {what} | {why} |\n" for what, why in rows)
    return f"{text}\n"


def main() -> str | None:
    page = PAGE.read_text("utf-8")
    wanted = LIST.sub(lambda _: tables(), page)
    if sys.argv[1:] == ["--check"]:
        is_in_step = LIST.search(page) and page == wanted
        return None if is_in_step else f"{PAGE.name} is out of date: run python ci/patches.py"
    PAGE.write_text(wanted, "utf-8")
    return None


if __name__ == "__main__":
    sys.exit(main())
