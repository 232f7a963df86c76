"""config.json, in transformers' format or mamba-ssm's, to and from `MambaLM`'s arguments."""

from typing import Any

from mamba_kernels.nn.checks import check_count, check_number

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
_FLAGS = ("residual_in_fp32", "tie_embeddings", "bias", "conv_bias")
_BLOCK_ARGUMENTS = ("d_state", "d_conv", "expand", "dt_rank", "bias", "conv_bias")
TOKEN_IDS = ("bos_token_id", "eos_token_id", "pad_token_id")
LARGEST = 2**28  # of any size, so that the product of two is still one that PyTorch can count


def to_arguments(config: Config) -> Config:
    """Raises ValueError, with the key, for any model that `MambaLM` would compute differently."""
    block = {} if config.get("ssm_cfg") is None else config["ssm_cfg"]
    if not isinstance(block, dict):
        raise ValueError(f"ssm_cfg in config.json must be an object, got {block!r}")
    layer = block.get("layer", "Mamba1")
    if config.get("model_type") == "mamba2" or layer == "Mamba2":
        raise ValueError("MambaLM loads Mamba-1 checkpoints, got a Mamba-2 checkpoint")
    _expect("ssm_cfg.layer", layer, "Mamba1")
    _expect("model_type", config.get("model_type", "mamba"), "mamba")
    _expect("quantization_config", config.get("quantization_config"), None)
    is_transformers = "hidden_size" in config
    arguments = _from_transformers(config) if is_transformers else _from_original(config, block)
    _size("expand x the model's width", int(arguments.get("expand", 1) * arguments["d_model"]))
    return arguments


def from_model(model: Any, weights: dict[str, Any], tied: bool) -> Config:
    layers, epsilon = model.backbone.layers, model.backbone.norm_f.eps
    for index, layer in enumerate(layers):
        if (found := getattr(layer.norm, "eps", None)) != epsilon:
            raise ValueError(
                f"a checkpoint has one epsilon, so backbone.layers.{index}.norm must have "
                f"norm_f's {epsilon}, got {found}"
            )
    block = layers[0].mixer
    ours = {
        "vocab_size": len(weights["backbone.embeddings.weight"]),  # It may have grown.
        "n_layer": len(layers),
        **{name: getattr(block, name) for name in ("d_model", "d_state", "d_conv", "dt_rank")},
        "expand": max(1, block.d_inner // block.d_model),  # transformers wants an integer.
        "norm_epsilon": epsilon,
        "residual_in_fp32": bool(model.residual_in_fp32),
        "tie_embeddings": tied,
        "bias": "backbone.layers.0.mixer.in_proj.bias" in weights,
        "conv_bias": "backbone.layers.0.mixer.conv1d.bias" in weights,
    }
    return {
        "architectures": ["MambaForCausalLM"],
        "model_type": "mamba",
        "dtype": str(weights["backbone.embeddings.weight"].dtype).removeprefix("torch."),
        "hidden_act": "silu",
        "intermediate_size": block.d_inner,
        **{theirs: ours[name] for theirs, name in _NAMES.items()},
        **_token_ids(model),
    }


def _token_ids(model: Any) -> Config:
    """Those of the checkpoint that was loaded, and any that were set on `model.config` since."""
    current = {name: getattr(model.config, name, None) for name in TOKEN_IDS}
    return model._token_ids | {name: x for name, x in current.items() if x is not None}


def _from_transformers(config: Config) -> Config:
    _require(config, "vocab_size", "hidden_size", "num_hidden_layers")
    if config.get("hidden_act") != "swish":  # Another name for the same function.
        _expect("hidden_act", config.get("hidden_act", "silu"), "silu")
    arguments = {
        name: _checked(key, name, config[key]) for key, name in _NAMES.items() if key in config
    }
    if "intermediate_size" in config:  # It overrides expand.
        inner, outer = _size("intermediate_size", config["intermediate_size"]), arguments["d_model"]
        # The half keeps int(expand * d_model) from rounding down.
        arguments["expand"] = inner // outer if inner % outer == 0 else (inner + 0.5) / outer
    return arguments


def _from_original(config: Config, block: Config) -> Config:
    _require(config, "vocab_size", "d_model", "n_layer")
    _expect("rms_norm", config.get("rms_norm", True), True)
    _expect("d_intermediate", config.get("d_intermediate", 0), 0)
    _expect("attn_layer_idx", config.get("attn_layer_idx") or [], [])
    vocab_size = _size("vocab_size", config["vocab_size"])
    multiple = _size("pad_vocab_size_multiple", config.get("pad_vocab_size_multiple", 8))
    shared = ("d_model", "n_layer", "residual_in_fp32", "tie_embeddings")
    return {
        "vocab_size": vocab_size + -vocab_size % multiple,
        **{key: _checked(key, key, config[key]) for key in shared if key in config},
        **{
            key: _checked(f"ssm_cfg.{key}", key, block[key])
            for key in _BLOCK_ARGUMENTS
            if key in block
        },
    }


def _checked(key: str, argument: str, value: Any) -> Any:
    """The value of the file's `key`, fit to be that argument of ours."""
    if argument in _FLAGS:
        if value not in (True, False):
            raise ValueError(f"{key} in config.json must be true or false, got {value!r}")
        return bool(value)
    if argument in ("norm_epsilon", "expand"):
        _as_value_error(check_number, key, value, LARGEST)
        return value
    return value if (argument, value) == ("dt_rank", "auto") else _size(key, value)


def _size(key: str, value: Any) -> int:
    is_whole = isinstance(value, float) and value.is_integer()  # JSON has one type of number.
    size = _as_value_error(check_count, key, int(value) if is_whole else value)
    if size > LARGEST:
        raise ValueError(f"{key} in config.json must be at most {LARGEST}, got {value}")
    return size


def _as_value_error(check: Any, key: str, *arguments: Any) -> Any:
    """Whatever is wrong with a file, it is a wrong value of the argument that named the file."""
    try:
        return check(f"{key} in config.json", *arguments)
    except TypeError as error:
        raise ValueError(str(error)) from None


def _require(config: Config, *keys: str) -> None:
    for key in keys:
        if key not in config:
            raise ValueError(f"config.json must give {key}, got only {sorted(config)}")


def _expect(key: str, value: object, expected: object) -> None:
    if value != expected:
        raise ValueError(f"{key} in config.json must be {expected!r} for MambaLM, got {value!r}")
