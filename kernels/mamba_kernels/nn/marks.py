"""The marks on a block's parameters, which training code written for mamba-ssm looks for.

PyTorch makes parameters anew, without their marks, when it copies, moves, loads or shards them.
"""

from collections.abc import Callable
from typing import Any

from torch import nn

from mamba_kernels._runtime import private


class Marked(private.Module):
    """For a block with a `conv1d`. It calls `_keep_marks` once its parameters exist."""

    MARKS: dict[str, str] = {}  # The attribute to set on the parameter of each name.
    conv1d: nn.Conv1d

    def _keep_marks(self) -> None:
        self._keeps_marks = True
        self.register_load_state_dict_post_hook(_mark)
        _mark(self)

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__(state)
        _mark(self)

    def around_conversion(self, convert: Callable[[], object]) -> None:
        convert()
        _mark(self)

    def __setattr__(self, name: str, value: Any) -> None:
        if name in self.MARKS and isinstance(value, nn.Parameter):
            value = self._fit_to_shard(value)
            setattr(value, self.MARKS[name], True)
        super().__setattr__(name, value)

    def _fit_to_shard(self, parameter: nn.Parameter) -> nn.Parameter:
        """FSDP2 trains a group in one dtype, so as it shards A_log and D they take the block's."""
        if not _is_trained_shard(parameter):
            return parameter
        other = next(filter(_is_trained_shard, self.conv1d.parameters()), parameter)
        if other.dtype == parameter.dtype:
            return parameter
        return nn.Parameter(parameter.detach().to(other.dtype))


def _is_trained_shard(parameter: nn.Parameter) -> bool:
    return hasattr(parameter, "full_tensor") and parameter.requires_grad


def _mark(block: Marked, *_: object) -> None:
    for name, parameter in block.named_parameters():
        if name in block.MARKS:
            setattr(parameter, block.MARKS[name], True)
