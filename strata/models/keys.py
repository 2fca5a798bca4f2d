"""The keys that no family reads: those that cannot change a logit, and those that ask for something Strata lacks.

The checks need only a file's metadata, so they can run before its weights are downloaded.
"""

from fnmatch import fnmatchcase

from strata.formats.metadata import Metadata, unsupported, warn_of_unknown
from strata.models.base import Model, Unsupported

# Patterns are as in a shell, and leave out the architecture's prefix.

# These repeat what the tensors' names and shapes show, and those are checked.
_IMPLIED_BY_TENSORS = """
    vocab_size attention.value_length ssm.inner_size expert_shared_count
    full_attention_interval attention.recurrent_layers leading_dense_block_count moe_every_n_layers
    interleave_moe_layer_step
"""
# For images, embeddings and classifiers, or details of a feature that is refused where it is switched on.
_NOT_FOR_TEXT_LOGITS = """
    tensor_data_layout pooling_type embedding_length_out classifier.* decision.* vision.* n_deepstack_layers
    deepstack_mapping rope.dimension_sections rope.section_order rope.freq_base_spatial
    image_token_id vision_*_token_id mrope_sections rope.mrope_*
    attention.layer_norm_epsilon attention.sliding_window_pattern *_swa expert_group_used_count
    rope.scaling.finetuned
"""
_OTHER_BLOCKS = "kda.* mudd.* engram.* *_latent_* ssm.dt_b_c_rms attention.group_* attention.value_expert_*"
_IGNORED = (_IMPLIED_BY_TENSORS + _NOT_FOR_TEXT_LOGITS).split()

# These are refused in any family that does not read them. Writers use 0 for "not set".
_UNSUPPORTED: Unsupported = {
    "attention that is not causal": {"attention.causal": (True,)},
    "sliding-window attention": {"attention.sliding_window": (0,)},
    "ALiBi": {"attention.max_alibi_bias": (0,)},
    "relative position biases": {"attention.relative_*": (0,)},
    "layers without RoPE": {"attention.rope_pattern": (True,)},
    "RoPE scaling other than linear, YaRN and Llama 3's": {
        "rope.scaling.type": ("none", "linear", "yarn"),
        "rope.scaling.attn_factor": (0, 1),
        "rope.scaling.alpha": (0, 1),
    },
    # The converter writes both a magnitude and a multiplier of the magnitude as yarn_attn_factor.
    "this variant of YaRN": {
        "rope.scaling.yarn_attn_factor": (),
        "rope.scaling.yarn_ext_factor": (-1, 1),
        "rope.scaling.yarn_log_multiplier": (0,),
    },
    "such a scale in this family": dict.fromkeys(("embedding_scale", "residual_scale", "logit_scale"), (0, 1)),
    "soft caps on logits": {"*_softcapping": (0,), "final_logit_sigmoid_capping": (0,)},
    "clamped activations": {"attention.clamp_kqv": (0,), "attention.qk_clip": (0,), "swiglu_clamp*": (0,)},
    "this scaling of attention": {
        "attention.output_scale": (0, 1),
        "attention.value_scale": (0, 1),
        "attention.temperature_*": (0,),
        "attention.log_scale_*": (0,),
        "attention.xsa_epsilon": (0,),
    },
    "latent attention": {"attention.*_lora_rank": (0,), "attention.*_mla": (0,)},
    "layers that share their KV cache": {"attention.shared_kv_layers": (0,), "attention.kv_source_*": ()},
    "an activation other than SiLU": {"hidden_activation": ("silu", "swish", "swiglu"), "activation.*": (0,)},
    # 1 is a softmax over all experts and 3 one over the chosen. They agree once the weights are normalized.
    "routing other than by softmax": {"expert_gating_func": (0, 1, 3)},
    "scaled expert weights": {"expert_weights_scale": (0, 1), "expert_group_scale": (0, 1)},
    "expert weights that do not sum to 1": {"expert_weights_norm": (True,), "norm_top_k_prob": (True,)},
    "routing by groups of experts": {"expert_group_count": (0, 1), "experts_per_group": (0,)},
    "routing by hash": {"hash_layer_count": (0,)},
    "this arrangement of residuals and norms": {
        "use_parallel_residual": (False,),
        "swin_norm": (False,),
        "attn_res.*": (0,),
        "rescale_every_n_layers": (0,),
    },
    "layers that run more than once": {"num_loops": (0, 1), "loop.count": (0, 1), "hrm.*": (0,), "metis.*": (0,)},
    "this kind of indexer": {"attention.indexer.*": (0,)},
    "this kind of hyper-connection": {"hyper_connection.*": (0,)},
    "a second epsilon for DeltaNet's norm": {"ssm.norm_epsilon": (0,)},
    "these blocks of other architectures": dict.fromkeys(_OTHER_BLOCKS.split(), (0,)),
    "adapters": {"adapters.*": (0,)},
    "classifier-free guidance": {"classifier_free_guidance": (False,)},
    "a mask over the vocabulary's padding": {"vocab_size_unpadded": (0,)},
}


def check_family_keys(metadata: Metadata, architecture: str, family: type[Model]) -> None:
    """Refuse a key that would change the logits and is not honoured. Warn of one that is not known."""
    prefix = f"{architecture}."
    settings = {key.removeprefix(prefix): value for key, value in metadata.items() if key.startswith(prefix)}
    features = {**_UNSUPPORTED, **family.unsupported}
    rules = [(pattern, off, feature) for feature, keys in features.items() for pattern, off in keys.items()]
    unknown = []
    for key, value in settings.items():
        if any(fnmatchcase(key, pattern) for pattern in family.keys.split()):
            continue
        ignored = any(fnmatchcase(key, pattern) for pattern in _IGNORED)
        # A rule that spells out a key applies even if the key is ignored. A rule with a wildcard does not.
        matches = [rule for rule in rules if key == rule[0] or (not ignored and fnmatchcase(key, rule[0]))]
        for _, off, feature in matches:
            per_layer = value if isinstance(value, list) else [value]
            if not (all(item in off for item in per_layer) or _has_no_effect(key, metadata, prefix)):
                raise unsupported(metadata, prefix + key, feature)
        if not (ignored or matches):
            unknown.append(prefix + key)
    if any(metadata.integers(key := f"{prefix}rope.dimension_sections", [])[3:]):
        raise unsupported(metadata, key, "a fourth axis of positions")
    warn_of_unknown(unknown)


def _has_no_effect(key: str, metadata: Metadata, prefix: str) -> bool:
    """Whether other keys make a feature that is switched on change nothing."""
    value = metadata[prefix + key]
    is_yarn = metadata.get(f"{prefix}rope.scaling.type") == "yarn"
    stretched = is_yarn and metadata.get(f"{prefix}rope.scaling.factor", 1) not in (0, 1)
    match key:
        case "attention.sliding_window":
            return not stretched and metadata.integer(prefix + key) >= metadata.integer(f"{prefix}context_length")
        case "expert_group_count":
            return bool(value == metadata.get(f"{prefix}expert_group_used_count"))
        case "vocab_size_unpadded":
            return bool(value == metadata.get(f"{prefix}vocab_size"))
        case "ssm.norm_epsilon":
            return bool(value == metadata.get(f"{prefix}attention.layer_norm_rms_epsilon"))
        case "rope.scaling.yarn_attn_factor":
            return not is_yarn or (value == 1 and not stretched)
        case "rope.scaling.yarn_ext_factor" | "rope.scaling.yarn_log_multiplier":
            return not stretched
    return False
