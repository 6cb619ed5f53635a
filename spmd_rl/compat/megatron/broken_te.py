"""Megatron and Bridge do without Transformer Engine only if it is absent.

One that was built for another torch or CUDA is found, and then fails to import. It is made to be absent.
"""

import importlib
import importlib.util
import sys

_NAME = "transformer_engine"


def apply() -> None:
    try:
        importlib.import_module(f"{_NAME}.pytorch")
    except Exception:  # also OSError and RuntimeError, from its shared libraries
        if importlib.util.find_spec(_NAME) is not None:
            for name in [name for name in sys.modules if name.startswith(f"{_NAME}.")]:
                del sys.modules[name]
            sys.modules[_NAME] = None  # type: ignore[assignment]
