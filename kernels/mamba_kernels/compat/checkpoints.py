"""`mamba_ssm.utils.hf`, and mamba-ssm's format: config.json beside pytorch_model.bin."""

import json
import os
import tempfile
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from mamba_kernels.nn import storage

WEIGHTS = "pytorch_model.bin"
_OTHERS = [name for name in storage.WEIGHT_FILES if name != WEIGHTS]


def load_config_hf(model_name: str | os.PathLike) -> dict[str, Any]:
    """The config.json of a folder, or of a name on the Hugging Face Hub."""
    return storage.read_config(model_name, None)


def load_state_dict_hf(
    model_name: str | os.PathLike,
    device: torch.device | str | None = None,
    dtype: torch.dtype | None = None,
) -> dict[str, Tensor]:
    """The weights as stored. As in mamba-ssm, a `dtype` other than fp32 keeps them on the CPU."""
    _, weights = storage.read(model_name, None, (WEIGHTS, *_OTHERS))
    if device is None or dtype not in (None, torch.float32):
        return weights
    return {name: weight.to(device) for name, weight in weights.items()}


def save(config: dict[str, Any], weights: dict[str, Tensor], folder: str | os.PathLike) -> None:
    """Both files are written in full before either replaces an old one."""
    folder = Path(folder).expanduser()
    folder.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(prefix=".saving-", dir=folder) as draft:
        Path(draft, storage.CONFIG).write_text(json.dumps(config, indent=4), encoding="utf-8")
        torch.save(weights, Path(draft, WEIGHTS))
        for name in (WEIGHTS, storage.CONFIG):
            os.replace(Path(draft, name), folder / name)
    for name in _OTHERS:  # Other readers would prefer an earlier save's weights in these.
        (folder / name).unlink(missing_ok=True)
