"""The patch of expecttest."""

from __future__ import annotations

import sys
from collections.abc import Callable


def replace_inline_assertion(replacement: Callable[..., None]) -> None:
    import expecttest

    original = expecttest.assert_expected_inline
    # Test modules have imported the function by name.
    for module in list(sys.modules.values()):
        for name, value in list(getattr(module, "__dict__", {}).items()):
            if value is original:
                vars(module)[name] = replacement
