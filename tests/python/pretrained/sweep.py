"""Compares every causal language model that has a pipeline plan with its unsplit self.

    PYTHONPATH=tests/python python -m pretrained.sweep [model types]

Each is shrunk, and run with one layer a stage and with two stages, all on one rank. It must give
the same loss, gradients, greedy tokens and checkpoint, or be refused.
"""

import sys
import tempfile
import traceback
import warnings
from collections import Counter
from pathlib import Path

import torch
from transformers import CONFIG_MAPPING
from transformers.models.auto.modeling_auto import MODEL_FOR_CAUSAL_LM_MAPPING_NAMES

import plait
from plait.torch import Pipeline
from pretrained import models

LAYERS = 4
SMALL = models.SIZES | {
    name: value
    for value, names in {
        0: "num_kv_shared_layers num_nextn_predict_layers num_mtp_layers",
        1: "n_shared_experts num_expert_group index_num_heads "
        "n_group topk_group first_k_dense_replace o_groups",
        2: "num_experts_per_token num_experts_per_tok moe_k moe_topk n_head linear_num_key_heads "
        "linear_num_value_heads linear_num_heads index_n_heads zero_expert_num "
        "swa_num_attention_heads swa_num_key_value_heads",
        4: "num_experts num_local_experts n_routed_experts moe_num_experts n_layer num_layers "
        "sliding_window sliding_window_size index_topk",
        8: "qk_rope_head_dim qk_nope_head_dim rotary_dim hidden_size_per_layer_input",
        16: "v_head_dim kv_lora_rank q_lora_rank o_lora_rank linear_key_head_dim linear_head_dim "
        "linear_value_head_dim index_head_dim global_head_dim swa_head_dim",
        32: "moe_intermediate_size shared_expert_intermediate_size n_embd ffn_hidden_size "
        "expert_ffn_hidden_size dense_intermediate_size shared_intermediate_size embedding_size",
        models.VOCABULARY: "vocab_size_per_layer_input",
    }.items()
    for name in names.split()
}

_ROPE = {"rope_type": "default", "rope_theta": 1e4, "mrope_section": [2, 3, 3]}
SPECIAL = {
    "cohere_compass_text": {"rope_parameters": {"full_attention": _ROPE}},
    "dots3_note_text": {"per_layer_config": {}, "shared_experts_intermediate_size": 32},
    "kolibri1_1": {"index_pool_size": 16, "index_compression": 2, "index_topk": 8},
    "longcat_flash": {"head_dim": 8, "num_hidden_layers": 2 * LAYERS},
    "mimo_v2_flash": {"num_attention_heads": 4, "head_dim": 24},
}


def shrink(config_class):
    default = config_class()
    known = default.to_dict()
    settings = {name: value for name, value in SMALL.items() if name in known}
    if "qk_rope_head_dim" in known and "index_head_dim" not in known:
        settings.pop("head_dim", None)
    for name, value in known.items():
        if "drop" in name and isinstance(value, float):  # Stages draw other random numbers.
            settings[name] = 0.0
        elif isinstance(value, list) and len(value) == default.num_hidden_layers:
            kinds = [each for index, each in enumerate(value) if each not in value[:index]]
            settings[name] = (kinds * LAYERS)[:LAYERS]
        elif name in config_class.sub_configs and value:
            settings[name] = value | {key: SMALL[key] for key in SMALL.keys() & value.keys()}
    if (rope := known.get("rope_parameters")) and "mrope_section" in rope:
        settings["rope_parameters"] = rope | {"mrope_section": [2, 1, 1]}
    return config_class(**settings | SPECIAL.get(config_class.model_type, {}))


def prepare(kind, folder):
    """Raises if the shrunk model does not work even when it is whole."""
    config = shrink(CONFIG_MAPPING[kind])
    with torch.device("meta"):
        size = models.AutoModelForCausalLM.from_config(config).num_parameters()
    assert size < 3e7, f"it keeps {size} weights"
    model = models.whole(models.save_random(config, folder))
    model.save_pretrained(folder)  # Loading zeroes the padding token's embedding in one model.
    batch, labels = models.make_batch()
    model(**batch, labels=labels, use_cache=False).loss.backward()
    model.generate(**models.make_prompts(), max_new_tokens=2)
    return model


def compare(kind, folder):
    try:
        model = prepare(kind, folder / "in")
    except Exception as error:
        return "not shrunk", f"{type(error).__name__}: {error}"
    try:
        for stages in (LAYERS, 2):
            options = {"schedule": "interleaved", "stages_per_rank": stages}
            cuts = list(range(1, LAYERS)) if stages == LAYERS else [2]
            with Pipeline.from_pretrained(folder / "in", 2, cuts=cuts, **options) as pipe:
                models.assert_same_step(pipe, model)
                models.assert_same_tokens(pipe, model)
                pipe.save_pretrained(folder / "out")
        torch.testing.assert_close(models.whole(folder / "out").state_dict(), model.state_dict())
    except plait.ArgumentError as error:
        return "refused", str(error)
    except Exception:
        return "FAILED", traceback.format_exc(-2)[-400:]
    return "equal", ""


def main():
    warnings.simplefilter("ignore")
    torch.set_num_threads(1)
    kinds = sys.argv[1:] or [
        kind
        for kind in MODEL_FOR_CAUSAL_LM_MAPPING_NAMES
        if kind in CONFIG_MAPPING and CONFIG_MAPPING[kind].base_model_pp_plan
    ]
    counts = Counter()
    for kind in kinds:
        with tempfile.TemporaryDirectory() as folder:
            outcome, detail = compare(kind, Path(folder))
        counts[outcome] += 1
        print(f"{kind}: {outcome} {' '.join(detail.split())[:400]}", flush=True)
    print(dict(counts))
    return counts["FAILED"] > 0


if __name__ == "__main__":
    sys.exit(main())
