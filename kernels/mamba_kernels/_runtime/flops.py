"""Tells `FlopCounterMode` about our operators, once something else has imported it.

Its module imports Triton, after which it is too late for the caller to set TRITON_INTERPRET.
"""

import sys
from collections.abc import Callable
from importlib.machinery import PathFinder
from typing import Any

_COUNTER = "torch.utils.flop_counter"
_waiting: dict[Any, Callable[..., int]] = {}


def register(packet: Any, formula: Callable[..., int]) -> None:
    if _COUNTER in sys.modules:
        sys.modules[_COUNTER].register_flop_formula(packet, get_raw=True)(formula)
    else:
        _waiting[packet] = formula


class _AfterImport:
    @staticmethod
    def find_spec(name: str, path: Any, target: Any = None) -> Any:
        spec: Any = PathFinder.find_spec(name, path) if name == _COUNTER else None
        if spec is not None:
            load = spec.loader.exec_module

            def load_and_register(module: Any) -> None:
                load(module)
                while _waiting:
                    register(*_waiting.popitem())

            spec.loader.exec_module = load_and_register
        return spec


if _COUNTER not in sys.modules:
    sys.meta_path.insert(0, _AfterImport)
