"""config.json, in transformers' format or mamba-ssm's, to and from `MambaLM`'s arguments."""

from typing import Any

from mamba_kernels.nn.checks import check_count

Config = dict[str, Any]

# Our name for each of transformers' settings. Where one is absent, the two defaults agree.
_NAMES = {
    "vocab_size": "vocab_size",
    "hidden_size": "d_model",
    "num_hidden_layers": "n_layer",
    "layer_norm_epsilon": "norm_epsilon",
    "residual_in_fp32": "residual_in_fp32",
    "tie_word_embeddings": "tie_embeddings",
    "state_size": "d_state",
    "conv_kernel": "d_conv",
    "expand": "expand",
    "time_step_rank": "dt_rank",
    "use_bias": "bias",
    "use_conv_bias": "conv_bias",
}
_BLOCK_ARGUMENTS = ("d_state", "d_conv", "expand", "dt_rank", "bias", "conv_bias")
TOKEN_IDS = ("bos_token_id", "eos_token_id", "pad_token_id")


def to_arguments(config: Config) -> Config:
    """Raises for any model that `MambaLM` would compute differently."""
    layer = (config.get("ssm_cfg") or {}).get("layer", "Mamba1")
    if config.get("model_type") == "mamba2" or layer == "Mamba2":
        raise ValueError("MambaLM loads Mamba-1 checkpoints, got a Mamba-2 checkpoint")
    _expect("ssm_cfg.layer", layer, "Mamba1")
    _expect("model_type", config.get("model_type", "mamba"), "mamba")
    _expect("quantization_config", config.get("quantization_config"), None)
    return _from_transformers(config) if "hidden_size" in config else _from_original(config)


def from_model(model: Any) -> Config:
    block, embeddings = model.backbone.layers[0].mixer, model.backbone.embeddings.weight
    ours = {
        **vars(model),
        **vars(block),
        "expand": max(1, block.d_inner // block.d_model),  # transformers wants an integer.
        "norm_epsilon": model.backbone.norm_f.eps,
        "tie_embeddings": model.lm_head.weight is embeddings,
        "bias": block.in_proj.bias is not None,
        "conv_bias": block.conv1d.bias is not None,
    }
    return {
        "architectures": ["MambaForCausalLM"],
        "model_type": "mamba",
        "dtype": str(embeddings.dtype).removeprefix("torch."),
        "hidden_act": "silu",
        "intermediate_size": block.d_inner,
        **{theirs: ours[name] for theirs, name in _NAMES.items()},
        **model._token_ids,
    }


def _from_transformers(config: Config) -> Config:
    _require(config, "vocab_size", "hidden_size", "num_hidden_layers")
    if config.get("hidden_act") != "swish":  # Another name for the same function.
        _expect("hidden_act", config.get("hidden_act", "silu"), "silu")
    arguments = {name: config[theirs] for theirs, name in _NAMES.items() if theirs in config}
    if "intermediate_size" in config:  # It overrides expand.
        _require(config, "intermediate_size")
        inner, outer = config["intermediate_size"], config["hidden_size"]
        # The half keeps int(expand * d_model) from rounding down.
        arguments["expand"] = inner // outer if inner % outer == 0 else (inner + 0.5) / outer
    return arguments


def _from_original(config: Config) -> Config:
    config = {"pad_vocab_size_multiple": 8, **config}
    _require(config, "vocab_size", "d_model", "n_layer", "pad_vocab_size_multiple")
    _expect("rms_norm", config.get("rms_norm", True), True)
    _expect("d_intermediate", config.get("d_intermediate", 0), 0)
    _expect("attn_layer_idx", config.get("attn_layer_idx") or [], [])
    vocab_size, block = config["vocab_size"], config.get("ssm_cfg") or {}
    shared = ("d_model", "n_layer", "residual_in_fp32", "tie_embeddings")
    return {
        "vocab_size": vocab_size + -vocab_size % config["pad_vocab_size_multiple"],
        **{name: config[name] for name in shared if name in config},
        **{name: block[name] for name in _BLOCK_ARGUMENTS if name in block},
    }


def _require(config: Config, *names: str) -> None:
    for name in names:
        if name not in config:
            raise ValueError(f"config.json must give {name}, got only {sorted(config)}")
        check_count(f"{name} in config.json", config[name])


def _expect(name: str, value: object, expected: object) -> None:
    if value != expected:
        raise ValueError(f"{name} in config.json must be {expected!r} for MambaLM, got {value!r}")
