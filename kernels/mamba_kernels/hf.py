"""Make transformers' Mamba, FalconMamba and Jamba run on this package's scan.

Their mixers call module-level functions, which `patch` rebinds. Those are internals, so `patch`
first reads each module's source and refuses unless they are defined and called as it expects.
"""

import ast
import functools
import importlib
import inspect
import threading
from collections.abc import Callable
from typing import Any

from torch import Tensor

from mamba_kernels.selective.api import selective_scan
from mamba_kernels.step.api import selective_state_update

__all__ = ["patch", "unpatch"]

_MIXERS = {"mamba": "MambaMixer", "falcon_mamba": "FalconMambaMixer", "jamba": "JambaMambaMixer"}
_originals: list[tuple[object, str, object]] = []  # (owner, attribute, value) while patched
_carried = threading.local()  # `state`: the cached state of the mixer that is running


def patch() -> None:
    """Use `selective_scan` and `selective_state_update` in transformers, on any device.

    Applies to models that exist already too, in training and in generation. A prompt fed in pieces
    then also continues from the cached state. Calling it again does nothing.

    Raises:
        RuntimeError: If this version's internals are not the known ones. Nothing is changed.
    """
    if _originals:
        return
    version = importlib.import_module("transformers").__version__
    changes: list[tuple[object, str, object]] = []
    for family, mixer in _MIXERS.items():
        try:
            changes += _plan(f"transformers.models.{family}.modeling_{family}", mixer)
        except (ImportError, LookupError, OSError) as error:
            raise RuntimeError(
                f"patch() does not know the internals of transformers {version} ({family}: "
                f"{error}), and changed nothing; it knows those of 5.15 to 5.27"
            ) from error
    for owner, attribute, replacement in changes:
        _originals.append((owner, attribute, getattr(owner, attribute)))
        setattr(owner, attribute, replacement)


def unpatch() -> None:
    """Undo `patch`, if it is in force."""
    while _originals:
        setattr(*_originals.pop())


def _scan(
    hidden_states: Tensor,
    dt: Tensor,
    A: Tensor,
    B: Tensor,
    C: Tensor,
    D: Tensor | None = None,
    z: Tensor | None = None,
    delta_bias: Tensor | None = None,
    delta_softplus: bool = False,
    return_last_state: bool = False,
    use_mambapy: bool = False,
    use_associative_scan: bool = False,
) -> Any:
    arguments = hidden_states, dt, A, B, C, D, z, delta_bias, delta_softplus, return_last_state
    return selective_scan(*arguments, initial_state=getattr(_carried, "state", None))


def _update(
    state: Tensor,
    hidden_states: Tensor,
    dt: Tensor,
    A: Tensor,
    B: Tensor,
    C: Tensor,
    D: Tensor | None = None,
    dt_bias: Tensor | None = None,
    dt_softplus: bool = False,
    z: Tensor | None = None,
) -> Tensor:
    return selective_state_update(state, hidden_states, dt, A, B, C, D, z, dt_bias, dt_softplus)


def _decline(*_: Any, **__: Any) -> None:
    """In training a mixer first offers its whole block to mamba-ssm; None sends it to the scan."""


def _carrying_state(forward: Callable[..., Tensor]) -> Callable[..., Tensor]:
    """transformers never hands its scan the cached state, so pass it there by a side door."""

    @functools.wraps(forward)
    def carrying(self: Any, *args: Any, **kwargs: Any) -> Tensor:
        hidden_states = args[0] if args else kwargs["hidden_states"]
        cache = args[1] if len(args) > 1 else kwargs.get("cache", kwargs.get("cache_params"))
        several = hidden_states.shape[1] > 1
        if cache is None or not several or not cache.has_previous_state(self.layer_idx):
            return forward(self, *args, **kwargs)
        # A copy, because the cache overwrites its own before backward can read it.
        _carried.state = cache.layers[self.layer_idx].recurrent_states[0].clone()
        try:
            return forward(self, *args, **kwargs)
        finally:
            _carried.state = None

    return carrying


def _plan(module_name: str, mixer_name: str) -> list[tuple[object, str, object]]:
    """What to rebind in one module. Raises LookupError for anything unexpected."""
    module = importlib.import_module(module_name)
    tree = ast.parse(inspect.getsource(module))
    forward = _definition(_definition(tree, mixer_name), "forward")
    if _parameters(forward)[1:3] not in (["hidden_states", c] for c in ("cache", "cache_params")):
        raise LookupError(f"{mixer_name}.forward takes {_parameters(forward)}")
    caller = forward
    if _calls(forward, "mamba_scan_forward"):
        caller = _definition(tree, "mamba_scan_forward")
    if len(_calls(caller, "mamba_selective_scan")) != 1:  # Only one call may take the state.
        raise LookupError(f"{caller.name} does not call mamba_selective_scan once")
    _check_cache()

    mixer = _attribute(module, mixer_name)
    changes: list[tuple[object, str, object]] = [(mixer, "forward", _carrying_state(mixer.forward))]
    ours: dict[str, Any] = {"mamba_selective_scan": _scan, "mamba_selective_state_update": _update}
    for name, replacement in ours.items():
        _attribute(module, name)
        known, calls = list(inspect.signature(replacement).parameters), _calls(caller, name)
        if (found := _parameters(_definition(tree, name))) != known:
            raise LookupError(f"{name} takes {found}")
        if not calls or any(word.arg not in known for call in calls for word in call.keywords):
            raise LookupError(f"{caller.name} calls {name} in another way")
        changes.append((module, name, replacement))
    if hasattr(module, "mamba_inner_fn"):
        changes.append((module, "mamba_inner_fn", _decline))
    return changes


def _check_cache() -> None:
    caches = importlib.import_module("transformers.cache_utils")
    _attribute(_attribute(caches, "Cache"), "has_previous_state")
    _attribute(_attribute(caches, "LinearAttentionLayer")(), "recurrent_states")


def _attribute(owner: object, name: str) -> Any:
    if not hasattr(owner, name):
        raise LookupError(f"{name} is missing")
    return getattr(owner, name)


def _definition(parent: Any, name: str) -> Any:
    for node in parent.body:
        if isinstance(node, (ast.FunctionDef, ast.ClassDef)) and node.name == name:
            return node
    raise LookupError(f"{name} is not defined")


def _parameters(function: ast.FunctionDef) -> list[str]:
    return [parameter.arg for parameter in function.args.args + function.args.kwonlyargs]


def _calls(function: ast.FunctionDef, name: str) -> list[ast.Call]:
    calls = [node for node in ast.walk(function) if isinstance(node, ast.Call)]
    return [call for call in calls if getattr(call.func, "id", None) == name]
