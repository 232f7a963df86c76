"""Checkpoints: both formats, both directions, interruptions and bad files."""

import json
import os

import pytest
import torch

from mamba_kernels.nn import MambaLM
from models import small_model, transformers_model

safetensors = pytest.importorskip("safetensors.torch")
TOKENS = torch.arange(18).view(2, 9)


def logits(model):
    output = model(TOKENS)
    return getattr(output, "logits", output)


def loaded_by_both(folder):
    theirs = pytest.importorskip("transformers").AutoModelForCausalLM.from_pretrained(folder)
    ours = MambaLM.from_pretrained(folder)
    torch.testing.assert_close(logits(ours), logits(theirs), atol=1e-4, rtol=0)
    return ours


def write_original(folder, model, shards=1, **config):
    weights = {k.replace("embeddings", "embedding"): v for k, v in model.state_dict().items()}
    config = {"d_model": 16, "n_layer": 2, "vocab_size": 61, "ssm_cfg": {}, **config}
    (folder / "config.json").write_text(json.dumps(config))
    if shards == 1:
        return torch.save(weights, folder / "pytorch_model.bin")
    files = {name: f"part{index % shards}.bin" for index, name in enumerate(weights)}
    for file in set(files.values()):
        torch.save({k: v for k, v in weights.items() if files[k] == file}, folder / file)
    (folder / "pytorch_model.bin.index.json").write_text(json.dumps({"weight_map": files}))


@pytest.mark.parametrize("shard", ["1GB", "4KB"])
def test_from_transformers(tmp_path, shard):
    theirs = transformers_model(state_size=5, use_bias=True, bos_token_id=7)
    theirs.save_pretrained(tmp_path, max_shard_size=shard)
    assert (tmp_path / "model.safetensors.index.json").exists() == (shard == "4KB")
    ours = loaded_by_both(tmp_path)
    assert ours.lm_head.weight is ours.backbone.embeddings.weight
    assert ours.backbone.layers[0].mixer.A_log._no_weight_decay
    ours.save_pretrained(tmp_path)
    assert [path.name for path in tmp_path.glob("model*")] == ["model.safetensors"]
    assert json.loads((tmp_path / "config.json").read_text())["bos_token_id"] == 7


@pytest.mark.parametrize(
    "options",
    [
        {},
        {"tie_embeddings": False, "bias": True, "conv_bias": False, "norm_epsilon": 0.1},
        {"d_state": 3, "d_conv": 2, "expand": 1.5, "dt_rank": 5, "residual_in_fp32": False},
    ],
)
def test_to_transformers(tmp_path, options):
    model = small_model(**options)
    model.save_pretrained(tmp_path / "new" / "folder")
    assert torch.equal(logits(loaded_by_both(tmp_path / "new" / "folder")), logits(model))


def test_dtypes(tmp_path):
    model = small_model(dtype=torch.bfloat16)
    model.save_pretrained(tmp_path)
    torch.testing.assert_close(
        MambaLM.from_pretrained(tmp_path).state_dict(), model.state_dict(), rtol=0, atol=0
    )
    assert logits(MambaLM.from_pretrained(tmp_path, dtype=torch.float32)).dtype == torch.float32


@pytest.mark.parametrize("shards", [1, 3])
def test_the_original_format(tmp_path, shards):
    model = small_model(d_state=3)
    write_original(tmp_path, model, shards, ssm_cfg={"d_state": 3, "layer": "Mamba1"})
    assert torch.equal(logits(MambaLM.from_pretrained(tmp_path)), logits(model))


def test_a_hub_name(tmp_path, monkeypatch):
    """The Hub's own client, offline, on a cache made here."""
    constants = pytest.importorskip("huggingface_hub.constants")
    monkeypatch.setattr(constants, "HF_HUB_CACHE", str(tmp_path))
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)
    model, repository, commit = small_model(), tmp_path / "models--tests--small", "a" * 40
    for folder in (repository / "refs", repository / "snapshots" / commit):
        folder.mkdir(parents=True)
    (repository / "refs" / "main").write_text(commit)
    write_original(repository / "snapshots" / commit, model, shards=2)
    assert torch.equal(logits(MambaLM.from_pretrained("tests/small")), logits(model))
    with pytest.raises(FileNotFoundError, match="'tests/absent' is not a folder"):
        MambaLM.from_pretrained("tests/absent")


@pytest.mark.parametrize("renames", range(4))
def test_an_interrupted_save_leaves_a_whole_checkpoint(tmp_path, monkeypatch, renames):
    old, new = small_model(), small_model(n_layer=1, d_state=3)
    old.save_pretrained(tmp_path)
    allowed = [os.replace] * renames

    def replace(*paths):
        if not allowed:
            raise KeyboardInterrupt
        allowed.pop()(*paths)

    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(os, "replace", replace)
        new.save_pretrained(tmp_path)
    assert torch.equal(logits(loaded_by_both(tmp_path)), logits(old if renames < 2 else new))
    new.save_pretrained(tmp_path)
    assert sorted(os.listdir(tmp_path)) == ["config.json", "model.safetensors"]


def test_a_full_disk_changes_nothing(tmp_path, monkeypatch):
    small_model().save_pretrained(tmp_path)
    before = {path: path.read_bytes() for path in tmp_path.iterdir()}

    def half_write(_, path, metadata):
        path.write_bytes(b"half")
        raise OSError("no space")

    monkeypatch.setattr(safetensors, "save_file", half_write)
    with pytest.raises(OSError, match="no space"):
        small_model().save_pretrained(tmp_path)
    assert {path: path.read_bytes() for path in tmp_path.iterdir()} == before


@pytest.mark.parametrize(
    ("config", "message"),
    [
        ({"ssm_cfg": {"layer": "Mamba2"}}, "got a Mamba-2"),
        ({"model_type": "mamba2"}, "got a Mamba-2"),
        ({"model_type": "falcon_mamba"}, "model_type.*'falcon_mamba'"),
        ({"rms_norm": False}, "rms_norm"),
        ({"attn_layer_idx": [1]}, "attn_layer_idx"),
        ({"hidden_size": 16, "num_hidden_layers": 2, "hidden_act": "gelu"}, "hidden_act"),
        ({"hidden_size": 16}, "must give num_hidden_layers"),
        ({"n_layer": 3}, r"backbone.layers.2.norm.weight is missing"),
        ({"n_layer": 1}, r"backbone.layers.1.norm.weight is not a parameter"),
        ({"vocab_size": 70}, r"embeddings.weight must have shape \(72, 16\), got \(64, 16\)"),
    ],
)
def test_a_checkpoint_that_does_not_fit(tmp_path, config, message):
    write_original(tmp_path, small_model(), **config)
    with pytest.raises(ValueError, match=message):
        MambaLM.from_pretrained(tmp_path)


def test_missing_and_broken_files(tmp_path):
    with pytest.raises(FileNotFoundError, match="must be a folder"):
        MambaLM.from_pretrained(tmp_path / "absent")
    with pytest.raises(FileNotFoundError, match="config.json"):
        MambaLM.from_pretrained(tmp_path)
    write_original(tmp_path, small_model(), shards=2)
    (tmp_path / "part1.bin").unlink()
    with pytest.raises(FileNotFoundError, match="part1.bin"):
        MambaLM.from_pretrained(tmp_path)
    (tmp_path / "model.safetensors.index.json").write_text('{"weight_map": {"a": "../b"}}')
    with pytest.raises(ValueError, match="its own folder"):
        MambaLM.from_pretrained(tmp_path)
    (tmp_path / "model.safetensors").write_bytes(b"cut short")
    with pytest.raises(ValueError, match="whole safetensors file"):
        MambaLM.from_pretrained(tmp_path)


def test_code_in_a_pickle_is_not_run(tmp_path):
    class MakesAFolder:
        def __reduce__(self):
            return os.mkdir, (str(tmp_path / "ran"),)

    write_original(tmp_path, small_model())
    torch.save({"weight": MakesAFolder()}, tmp_path / "pytorch_model.bin")
    with pytest.raises(ValueError, match="never run"):
        MambaLM.from_pretrained(tmp_path)
    assert not (tmp_path / "ran").exists()
