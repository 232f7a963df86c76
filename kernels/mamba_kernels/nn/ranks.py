"""Calling a sharded model a different number of times on each rank."""

import contextlib
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import Tensor


@contextlib.contextmanager
def in_step(model: Any, token: Tensor) -> Iterator[Callable[..., Any]]:
    """A way to call the model. On leaving, it is called on `token` until every rank has left.

    Each call of a sharded model gathers weights from all ranks, so one that had stopped at its end
    token would leave the others waiting for ever.
    """
    mesh = next((p.device_mesh for p in model.parameters() if hasattr(p, "device_mesh")), None)
    if mesh is None:
        yield model
        return

    def anyone_calls(this_rank: bool) -> Tensor:
        flag = torch.full((1,), int(this_rank), device=mesh.device_type)
        for group in mesh.get_all_groups():
            torch.distributed.all_reduce(flag, torch.distributed.ReduceOp.MAX, group)
        return flag

    def call(*args: Any, **kwargs: Any) -> Any:
        anyone_calls(True)
        return model(*args, **kwargs)

    yield call
    while anyone_calls(False):
        model(token, return_state=True)
