"""Every module that `install` serves, and where each of its names comes from.

Both generations of mamba-ssm are served at once, since their paths do not clash.
"""

Names = dict[str, tuple[str, str]]  # Their name -> (our module, after "mamba_kernels"; our name)

# The last mamba-ssm without Mamba-2, since libraries take a 2 here as a promise of it.
VERSIONS = {"mamba_ssm": "1.2.2", "causal_conv1d": "1.7.0"}


def _from(module: str, *same: str, **renamed: str) -> Names:
    return {name: (module, name) for name in same} | {
        theirs: (module, ours) for theirs, ours in renamed.items()
    }


_SCANS = _from("", "selective_scan_fn", "mamba_inner_fn")
_CONVOLUTIONS = _from(".compat.functions", "causal_conv1d_fn") | _from("", "causal_conv1d_update")
_NORMS = _from("", "layer_norm_fn", "rms_norm_fn") | _from(".nn", "RMSNorm")
_NORM_REFS = _from(".compat.functions", "layer_norm_ref", "rms_norm_ref")
_MAMBA = _from(".compat.modules", "Mamba")
_CONFIG = _from(".compat.models", "MambaConfig")
_LOADERS = _from(".compat.checkpoints", "load_config_hf", "load_state_dict_hf")
_FORKS = _from(".nn.inner", "mamba_inner_fn_no_out_proj", "bimamba_inner_fn")  # From Vim's fork.

MODULES: dict[str, Names] = {
    "mamba_ssm": _SCANS | _MAMBA | _from(".compat.models", "MambaLMHeadModel"),
    "mamba_ssm.models": {},
    "mamba_ssm.models.config_mamba": _CONFIG,
    "mamba_ssm.models.mixer_seq_simple": {
        **_from(".compat.models", "MambaLMHeadModel", "MixerModel", "create_block"),
        **_from(".nn.residual", "Block", "GatedMLP", _init_weights="initialise"),
        **_from(".compat.generation", "GenerationMixin"),
        **_CONFIG | _LOADERS | _MAMBA | _NORMS,
    },
    "mamba_ssm.modules": {},
    "mamba_ssm.modules.block": _from(".nn.residual", "Block") | _NORMS,
    "mamba_ssm.modules.mamba_simple": {
        **_from(".compat.modules", "Block"),
        **_from("", "selective_state_update"),
        **_MAMBA | _SCANS | _CONVOLUTIONS | _NORMS,
    },
    "mamba_ssm.modules.mlp": _from(".nn.residual", "GatedMLP"),
    "mamba_ssm.ops": {},
    "mamba_ssm.ops.selective_scan_interface": {
        **_from("", "selective_scan_ref", mamba_inner_ref="mamba_inner_fn"),
        **_from(".compat.functions", "causal_conv1d_fn"),
        **_SCANS | _FORKS,
    },
    "mamba_ssm.ops.triton": {},
    "mamba_ssm.ops.triton.layer_norm": {
        **_NORMS | _NORM_REFS,
        **_from(".compat.functions", _layer_norm_fwd="layer_norm_forward"),
    },
    "mamba_ssm.ops.triton.layernorm": {
        **_from(".compat.functions", "layer_norm_fn", "rms_norm_fn"),
        **_from(".nn", "RMSNorm") | _NORM_REFS,
    },
    "mamba_ssm.ops.triton.selective_state_update": _from(
        "", "selective_state_update", selective_state_update_ref="selective_state_update"
    ),
    "mamba_ssm.utils": {},
    "mamba_ssm.utils.generation": {
        **_from(".compat.generation", "GenerationMixin", "InferenceParams", "decode", "sample"),
        **_from(
            ".nn.filters",
            modify_logit_for_repetition_penalty="penalise_repeats",
            modify_logits_for_top_k_filtering="keep_top_k",
            modify_logits_for_top_p_filtering="keep_top_p",
        ),
    },
    "mamba_ssm.utils.hf": _LOADERS,
    "mamba_ssm.utils.torch": _from(".compat.functions", "custom_fwd", "custom_bwd"),
    "causal_conv1d": _CONVOLUTIONS,
    "causal_conv1d.causal_conv1d_interface": {
        **_CONVOLUTIONS,
        **_from(".compat.functions", "causal_conv1d_ref"),
        **_from("", causal_conv1d_update_ref="causal_conv1d_update"),
    },
    "causal_conv1d.cpp_functions": _from(
        ".compat.convolution_extension",
        causal_conv1d_fwd_function="forward",
        causal_conv1d_bwd_function="backward",
        causal_conv1d_update_function="update",
    ),
    "causal_conv1d_cuda": _from(
        ".compat.convolution_extension",
        causal_conv1d_fwd="forward_of_any_version",
        causal_conv1d_bwd="backward_of_any_version",
        causal_conv1d_update="update",
    ),
    "selective_scan_cuda": _from(".compat.scan_extension", fwd="forward", bwd="backward"),
    # VMamba's builds of the same extension.
    **dict.fromkeys(
        ("selective_scan_cuda_core", "selective_scan_cuda_oflex"),
        _from(".compat.scan_extension", fwd="ungated_forward", bwd="ungated_backward"),
    ),
}
