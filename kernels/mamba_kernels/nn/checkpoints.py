"""Reading and writing a `MambaLM`'s files."""

import importlib
import json
import os
import pickle
import re
import shutil
import tempfile
import uuid
from collections.abc import Callable
from pathlib import Path
from types import ModuleType
from typing import Any

import torch
from torch import Tensor, nn

from mamba_kernels._runtime.checks import REAL_DTYPES
from mamba_kernels.nn import configs

Finder = Callable[[str], Path | None]  # The checkpoint's file of this name, if it has one.

CONFIG, WEIGHTS, INDEX = "config.json", "model.safetensors", ".index.json"
# In transformers' order of preference.
WEIGHT_FILES = (WEIGHTS, WEIGHTS + INDEX, "pytorch_model.bin", "pytorch_model.bin" + INDEX)
POINTER = "transformers_weights"  # A setting that names the file of weights outright.
EMBEDDINGS, HEAD = "backbone.embeddings.weight", "lm_head.weight"
_SUPERSEDED = re.compile(r"model(-\d+-of-\d+\.safetensors|\.safetensors\.index\.json)")
_STAND_IN = re.compile(r"model-[0-9a-f]{32}\.safetensors")


def load(
    cls: Callable[..., Any],
    source: str | os.PathLike,
    device: torch.device | str | None,
    dtype: torch.dtype | None,
    revision: str | None,
) -> Any:
    if dtype is not None and dtype not in REAL_DTYPES:
        raise TypeError(f"dtype must be one of {REAL_DTYPES}, got {dtype!r}")
    find = _finder(source, revision)
    config = _read_json(_first(find, [CONFIG]))
    arguments = configs.to_arguments(config)
    weights = _read_weights(find, [config[POINTER]] if config.get(POINTER) else list(WEIGHT_FILES))
    if "backbone.embedding.weight" in weights:  # The one key that mamba-ssm spells differently.
        weights[EMBEDDINGS] = weights.pop("backbone.embedding.weight")
    tied = arguments.get("tie_embeddings", True) and _drop_shared_head(weights)
    if dtype is None and EMBEDDINGS in weights and weights[EMBEDDINGS].dtype in REAL_DTYPES:
        dtype = weights[EMBEDDINGS].dtype

    model = cls(**{**arguments, "tie_embeddings": tied}, device="meta", dtype=dtype)
    expected = dict(model.named_parameters())
    _check_weights(weights, expected)
    for name, blank in expected.items():
        value = weights.pop(name).to(device or torch.get_default_device(), blank.dtype, copy=True)
        parameter = nn.Parameter(value)
        vars(parameter).update(vars(blank))
        owner, _, attribute = name.rpartition(".")
        setattr(model.get_submodule(owner), attribute, parameter)
    if tied:
        model.lm_head.weight = model.backbone.embeddings.weight
    model._token_ids = {name: config[name] for name in configs.TOKEN_IDS if name in config}
    return model.eval()


def save(model: Any, folder: str | os.PathLike) -> None:
    """At every moment the folder holds the old checkpoint or the new, for us and for transformers.

    Two files cannot be replaced at once. So the new weights first arrive under a name of their
    own, and one rename switches to a config that points at them. Then they take the usual name.
    """
    save_file = _extra("safetensors.torch").save_file
    config, folder = configs.from_model(model), Path(folder)
    weights = {name: p.detach().cpu().contiguous() for name, p in model.named_parameters()}
    blank = type(model)(**configs.to_arguments(config), device="meta")
    _check_weights(weights, dict(blank.named_parameters()))  # An adapter would not load again.
    folder.mkdir(parents=True, exist_ok=True)
    stand_in = folder / f"model-{uuid.uuid4().hex}.safetensors"
    with tempfile.TemporaryDirectory(prefix=".saving-", dir=folder) as name:
        draft = Path(name)
        for file, content in ("pointing", {**config, POINTER: stand_in.name}), (CONFIG, config):
            (draft / file).write_text(json.dumps(content, indent=2) + "\n", encoding="utf-8")
        save_file(weights, draft / WEIGHTS, metadata={"format": "pt"})
        shutil.copymode(draft / CONFIG, draft / WEIGHTS)  # safetensors may make it private.
        try:
            os.link(draft / WEIGHTS, draft / stand_in.name)
        except OSError:  # Not every file system has hard links.
            shutil.copy(draft / WEIGHTS, draft / stand_in.name)
        for path in draft.iterdir():
            with path.open("rb+") as written:
                os.fsync(written.fileno())
        os.replace(draft / stand_in.name, stand_in)
        os.replace(draft / "pointing", folder / CONFIG)
        os.replace(draft / WEIGHTS, folder / WEIGHTS)
        os.replace(draft / CONFIG, folder / CONFIG)
    for path in list(folder.iterdir()):
        if _STAND_IN.fullmatch(path.name) or _SUPERSEDED.fullmatch(path.name):
            path.unlink(missing_ok=True)


def _extra(module: str) -> ModuleType:
    try:
        return importlib.import_module(module)
    except ImportError as error:
        raise ImportError(
            f"checkpoints need {module.partition('.')[0]}: install annotated-mamba[checkpoints]"
        ) from error


def _finder(source: str | os.PathLike, revision: str | None) -> Finder:
    folder = Path(source).expanduser()
    if folder.is_dir():
        return lambda name: folder / name if (folder / name).is_file() else None
    is_name = isinstance(source, str) and re.fullmatch(r"\w[\w.-]*(/\w[\w.-]*)?", source)
    if folder.exists() or not is_name:
        raise FileNotFoundError(
            f"name_or_folder must be a folder or a name on the Hub, got {str(source)!r}"
        )
    hub, errors = _extra("huggingface_hub"), _extra("huggingface_hub.errors")

    def download(name: str) -> Path | None:
        try:
            return Path(hub.hf_hub_download(source, name, revision=revision))
        except (errors.EntryNotFoundError, OSError) as error:
            if name != CONFIG and isinstance(error, errors.EntryNotFoundError):
                return None
            raise FileNotFoundError(
                f"{source!r} is not a folder, and its {name} did not come from the Hub: {error}"
            ) from error

    return download


def _first(find: Finder, names: list[str]) -> Path:
    for name in names:
        if not isinstance(name, str) or Path(name).name != name:
            raise ValueError(f"a checkpoint must name files in its own folder, got {name!r}")
        if path := find(name):
            return path
    raise FileNotFoundError(f"the checkpoint must have {' or '.join(names)}, and does not")


def _read_json(path: Path) -> dict[str, Any]:
    try:
        content = json.loads(path.read_text(encoding="utf-8"))
    except ValueError as error:
        raise ValueError(f"{path} must be JSON: {error}") from error
    if not isinstance(content, dict):
        raise ValueError(f"{path} must hold a JSON object, got {type(content).__name__}")
    return content


def _read_weights(find: Finder, names: list[str]) -> dict[str, Tensor]:
    path = _first(find, names)
    if not path.name.endswith(INDEX):
        return _read_tensors(path)
    shards = _read_json(path).get("weight_map")
    if not isinstance(shards, dict):
        raise ValueError(f"{path} must have a weight_map from keys to files, got {shards!r}")
    weights: dict[str, Tensor] = {}
    for shard in dict.fromkeys(shards.values()):
        weights |= _read_tensors(_first(find, [shard]))
    return weights


def _read_tensors(path: Path) -> dict[str, Tensor]:
    if path.suffix == ".safetensors":
        unreadable = _extra("safetensors").SafetensorError
        try:
            return _extra("safetensors.torch").load_file(path)
        except unreadable as error:
            raise ValueError(f"{path} must be a whole safetensors file: {error}") from error
    refusal = f"{path} must be a whole PyTorch file of named tensors and nothing else"
    try:
        content = torch.load(path, map_location="cpu", weights_only=True)
    except (pickle.UnpicklingError, RuntimeError, EOFError) as error:
        raise ValueError(f"{refusal}; code in a checkpoint is never run") from error
    if not isinstance(content, dict) or not all(isinstance(x, Tensor) for x in content.values()):
        raise ValueError(f"{refusal}, got another {type(content).__name__}")
    return dict(content)


def _drop_shared_head(weights: dict[str, Tensor]) -> bool:
    """Keep tied weights once, as the embeddings. False if the two are stored and differ."""
    if HEAD in weights:
        if not torch.equal(weights.setdefault(EMBEDDINGS, weights[HEAD]), weights[HEAD]):
            return False
        del weights[HEAD]
    return True


def _check_weights(weights: dict[str, Tensor], expected: dict[str, nn.Parameter]) -> None:
    if any(name.endswith("mixer.dt_bias") for name in weights):
        raise ValueError("MambaLM loads Mamba-1 checkpoints, got the weights of a Mamba-2")
    faults = [f"{name} is missing" for name in expected if name not in weights]
    for name, value in weights.items():
        if name not in expected:
            faults.append(f"{name} is not a parameter of MambaLM")
        elif value.shape != expected[name].shape:
            shape = tuple(expected[name].shape)
            faults.append(f"{name} must have shape {shape}, got {tuple(value.shape)}")
        elif value.dtype not in REAL_DTYPES:
            faults.append(f"{name} must be floating point of 16 bits or more, got {value.dtype}")
    if faults:
        more = f"; and {len(faults) - 5} more" if len(faults) > 5 else ""
        raise ValueError(f"the weights must fit the config, but {'; '.join(faults[:5])}{more}")
