"""A checkpoint's files, in a folder or on the Hub: a config and named tensors, of any model."""

import contextlib
import importlib
import json
import os
import re
import shutil
import tempfile
import uuid
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from types import ModuleType
from typing import Any

import torch
from torch import Tensor

Config = dict[str, Any]
Finder = Callable[[str], Path | None]  # The checkpoint's file of this name, if it has one.

CONFIG, WEIGHTS, INDEX = "config.json", "model.safetensors", ".index.json"
# In transformers' order of preference.
WEIGHT_FILES = (WEIGHTS, WEIGHTS + INDEX, "pytorch_model.bin", "pytorch_model.bin" + INDEX)
POINTER = "transformers_weights"  # A setting that names the file of weights outright.
MOST_READS = 200  # of a folder that is saved to again during each
_DRAFT = ".saving-"
_SUPERSEDED = re.compile(r"model(-\d+-of-\d+\.safetensors|\.safetensors\.index\.json)")
_STAND_IN = re.compile(r"model-[0-9a-f]{32}\.safetensors")


def read_config(source: str | os.PathLike, revision: str | None = None) -> Config:
    return _read_json(_first(_finder(source, revision), [CONFIG]))


def read(
    source: str | os.PathLike,
    revision: str | None = None,
    weight_files: Sequence[str] = WEIGHT_FILES,
    check_config: Callable[[Config], object] = lambda _: None,
) -> tuple[Config, dict[str, Tensor]]:
    """The config and the weights of one and the same save. `check_config` can spare a download.

    A save replaces the config before it touches any weights. So if the config is still the same
    file once the weights have been read, they belong together.
    """
    find = _finder(source, revision)
    for _ in range(MOST_READS):
        path = _first(find, [CONFIG])
        with path.open("rb") as held:  # While it is open, no new file can be given its identity.
            config = _parse_json(path, held.read())
            check_config(config)
            names = [config[POINTER]] if config.get(POINTER) else weight_files
            try:
                weights = _read_weights(find, names)
            except (OSError, ValueError):
                if os.path.samestat(os.fstat(held.fileno()), path.stat()):
                    raise
            else:
                if os.path.samestat(os.fstat(held.fileno()), path.stat()):
                    return config, weights
    raise TimeoutError(f"{source} was saved to during each of {MOST_READS} attempts to read it")


def write(folder: str | os.PathLike, config: Config, weights: dict[str, Tensor]) -> None:
    """At every moment the folder holds the old checkpoint or the new, for us and for transformers.

    Two files cannot be replaced at once. So the new weights first arrive under a name of their
    own, and one rename switches to a config that points at them. Then they take the usual name.
    """
    save_file, folder = _extra("safetensors.torch").save_file, _as_path("folder", folder)
    _extra("numpy")
    if os.path.lexists(folder) and not folder.is_dir():
        raise NotADirectoryError(f"folder must be a folder, got the file {str(folder)!r}")
    folder.mkdir(parents=True, exist_ok=True)
    stand_in = folder / f"model-{uuid.uuid4().hex}.safetensors"
    with _one_save_at_a_time(folder):
        _remove_litter(folder)
        with tempfile.TemporaryDirectory(prefix=_DRAFT, dir=folder) as name:
            draft = Path(name)
            for file, content in ("pointing", {**config, POINTER: stand_in.name}), (CONFIG, config):
                (draft / file).write_text(json.dumps(content, indent=2) + "\n", encoding="utf-8")
            save_file(_standing_alone(weights), draft / WEIGHTS, metadata={"format": "pt"})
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


@contextlib.contextmanager
def _one_save_at_a_time(folder: Path) -> Iterator[None]:
    """The lock is on the folder itself: it leaves no file, and a killed process lets go of it."""
    with contextlib.ExitStack() as stack:
        with contextlib.suppress(ImportError, OSError):  # Windows and some mounts have none.
            fcntl = importlib.import_module("fcntl")
            descriptor = os.open(folder, os.O_RDONLY)
            stack.callback(os.close, descriptor)
            fcntl.flock(descriptor, fcntl.LOCK_EX)
            stack.callback(fcntl.flock, descriptor, fcntl.LOCK_UN)  # A forked child shares it.
        yield


def _remove_litter(folder: Path) -> None:
    """What killed saves left, except for the weights that the config points at."""
    try:
        in_use = _read_json(folder / CONFIG).get(POINTER)
    except (FileNotFoundError, ValueError):
        in_use = None
    for path in list(folder.iterdir()):
        if re.fullmatch(re.escape(_DRAFT) + r"\w{8}", path.name):
            shutil.rmtree(path, ignore_errors=True)
        elif _STAND_IN.fullmatch(path.name) and path.name != in_use:
            path.unlink(missing_ok=True)


def _standing_alone(weights: dict[str, Tensor]) -> dict[str, Tensor]:
    """On the CPU, contiguous, and sharing no memory, as safetensors wants them."""
    alone, seen = {}, set()
    for name, value in weights.items():
        value = value.detach().cpu().contiguous()
        memory = value.untyped_storage().data_ptr()
        alone[name] = value.clone() if memory in seen else value
        seen.add(memory)
    return alone


def _extra(module: str) -> ModuleType:
    try:
        return importlib.import_module(module)
    except ImportError as error:
        raise ImportError(
            f"checkpoints need {module.partition('.')[0]}: install annotated-mamba[checkpoints]"
        ) from error


def _as_path(name: str, value: Any) -> Path:
    if not isinstance(value, (str, bytes, os.PathLike)):
        raise TypeError(f"{name} must be a string or a path, got {type(value).__name__}")
    if not os.fspath(value):
        raise ValueError(f"{name} must not be empty: the working folder is '.'")
    return Path(os.path.expanduser(os.fsdecode(value)))


def _finder(source: Any, revision: str | None) -> Finder:
    folder = _as_path("name_or_folder", source)
    if folder.is_dir():  # A broken link is a file that cannot be read, and not an absent one.
        return lambda name: folder / name if os.path.lexists(folder / name) else None
    is_name = isinstance(source, str) and re.fullmatch(r"\w[\w.-]*(/\w[\w.-]*)?", source)
    if os.path.lexists(folder) or not is_name:
        advice = ", which is a file: pass its folder" if folder.is_file() else ""
        raise FileNotFoundError(
            f"name_or_folder must be a folder or a name on the Hub, got {str(source)!r}{advice}"
        )
    return _hub_finder(source, revision)


def _hub_finder(repository: str, revision: str | None) -> Finder:
    hub, errors = _extra("huggingface_hub"), _extra("huggingface_hub.errors")
    try:
        config = Path(hub.hf_hub_download(repository, CONFIG, revision=revision))
    except (errors.EntryNotFoundError, OSError) as error:
        raise FileNotFoundError(
            f"{repository!r} is not a folder, and its {CONFIG} did not come from the Hub: "
            f"{error.__cause__ or error}"
        ) from error
    commit = config.parent.name  # Every other file comes from it, even if the branch moves on.

    def download(name: str) -> Path | None:
        try:
            return Path(hub.hf_hub_download(repository, name, revision=commit))
        except errors.LocalEntryNotFoundError as error:  # The Hub did not say that there is none.
            cached = hub.try_to_load_from_cache(repository, name, revision=commit)
            if cached is not None or _extra("huggingface_hub.constants").HF_HUB_OFFLINE:
                return None  # It said so before, or the cache is all that there is.
            raise ConnectionError(
                f"{name} of {repository!r} did not come from the Hub (HF_HUB_OFFLINE=1 would use "
                f"only what is cached): {error.__cause__ or error}"
            ) from error
        except errors.EntryNotFoundError:
            return None

    return download


def _first(find: Finder, names: Sequence[str]) -> Path:
    for name in names:
        if not isinstance(name, str) or name in ("", "..") or Path(name).name != name:
            raise ValueError(f"a checkpoint must name files in its own folder, got {name!r}")
        if path := find(name):
            return path
    raise FileNotFoundError(f"the checkpoint must have {' or '.join(names)}, and does not")


def _read_json(path: Path) -> Config:
    return _parse_json(path, path.read_bytes())


def _parse_json(path: Path, content: bytes) -> Config:
    try:
        parsed = json.loads(content, object_pairs_hook=_without_contradictions)
    except (ValueError, RecursionError) as error:
        raise ValueError(f"{path} must be JSON: {error}") from error
    if not isinstance(parsed, dict):
        raise ValueError(f"{path} must hold a JSON object, got {type(parsed).__name__}")
    return parsed


def _without_contradictions(pairs: list[tuple[str, Any]]) -> Config:
    found: Config = {}
    for key, value in pairs:
        if key in found and found[key] != value:
            raise ValueError(f"{key} is given twice, as {found[key]!r} and as {value!r}")
        found[key] = value
    return found


def _read_weights(find: Finder, names: Sequence[str]) -> dict[str, Tensor]:
    path = _first(find, names)
    if not path.name.endswith(INDEX):
        return _read_tensors(path)
    shards = _read_json(path).get("weight_map")
    if not isinstance(shards, dict) or not all(isinstance(x, str) for x in shards.values()):
        raise ValueError(f"{path} must have a weight_map from keys to files, got {shards!r:.80}")
    weights: dict[str, Tensor] = {}
    for shard in dict.fromkeys(shards.values()):
        for name, value in _read_tensors(_first(find, [shard])).items():
            if name not in weights or shards.get(name) == shard:  # The index decides between two.
                weights[name] = value
    return weights


def _read_tensors(path: Path) -> dict[str, Tensor]:
    with path.open("rb") as file:  # Its errors name the path and the cause.
        if file.read(23) == b"version https://git-lfs":
            raise ValueError(f"{path} must hold weights, got a Git LFS pointer: run `git lfs pull`")
    if path.suffix == ".safetensors":
        unreadable = _extra("safetensors").SafetensorError
        try:
            return _extra("safetensors.torch").load_file(path)
        except (unreadable, RuntimeError) as error:
            raise ValueError(f"{path} must be a whole safetensors file: {error}") from error
    refusal = f"{path} must be a whole PyTorch file of named tensors and nothing else"
    try:
        content = torch.load(path, map_location="cpu", weights_only=True)
    except MemoryError:
        raise
    except Exception as error:  # A damaged pickle or archive can raise any.
        raise ValueError(f"{refusal}; code in a checkpoint is never run") from error
    if not isinstance(content, dict):
        raise ValueError(f"{refusal}, got a {type(content).__name__}")
    for name, value in content.items():
        if not isinstance(name, str) or not isinstance(value, Tensor):
            raise ValueError(f"{refusal}, got a {type(value).__name__} under {name!r}")
    return dict(content)
