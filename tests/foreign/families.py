"""Every mixture of experts in the installed transformers, built small, and what its experts were really given."""

import inspect
import os
import re
from contextlib import contextmanager
from pathlib import Path

import torch
import transformers
from torch import nn

EXPERTS, CHOSEN, VOCABULARY = 8, 2, 96
SMALL = {
    r"vocab_size(_per_layer_input)?": VOCABULARY,
    r"hidden_size|d_model|embed_dim|hidden_size_per_layer_input": 32,
    r".*intermediate_size.*|d_ff|.*ffn_(hidden_size|dim)|moe_latent_size|router_hidden_size": 32,
    r"num_(hidden_|decoder_)?layers|n_layers|(en|de)coder_layers": 2,
    r"(.*_)?(num|n)_(attention_|key_value_|key_|value_|kv_)?heads|(en|de)coder_attention_heads|kv_n_heads": 2,
    r"(.*_)?head_dim|d_kv|kv_channels|.*_lora_rank|mamba_d_state|ssm_state_size": 16,
    r"(moe_)?num_(local_|routed_)?experts|n_routed_experts": EXPERTS,
    r"num_experts_per_tok(en)?|moe_top_?k|moe_k|top_k_experts|num_selected_experts": CHOSEN,
    r"n_group|num_expert_group|zero_expert_num": 2,
    r"topk_group|n_groups|mamba_n_groups|o_groups|(en|de)coder_sparse_step|moe_layer_start_index": 1,
    r"first_k_dense_replace|num_dense_layers|num_nextn_predict_layers|(pad|decoder_start)_token_id": 0,
    r"(bos|eos)_token_id": None,
    r"max_position_embeddings|max_seq_len": 64,
    r"(mamba_)?chunk_size": 8,
}
HYBRID = {"layer_types": ["linear_attention", "full_attention"]}
SPARSE = {"mlp_layer_types": ["sparse", "sparse"]}
INDEXER = {"indexer_n_heads": 2, "indexer_kv_heads": 1, "indexer_budget": 8, "indexer_compress_ratio": 4}


def rotary(*sections, **more):
    return {"rope_parameters": {"rope_type": "default", "rope_theta": 1e4, "mrope_section": list(sections), **more}}


# What the patterns above cannot guess: sizes that must fit each other, and switches that turn the experts on.
SPECIAL = {
    "bailing_hybrid": {"layer_group_size": 2},
    "beam": SPARSE,
    "dbrx": {
        "attn_config": {"kv_n_heads": 2, "rope_theta": 1e4, "clip_qkv": 8.0},
        "ffn_config": {"hidden_size": 32, "ffn_hidden_size": 32, "moe_num_experts": EXPERTS, "moe_top_k": CHOSEN},
    },
    "deepseek_ocr2": SPARSE,
    "deepseek_v4": {"mlp_layer_types": ["moe", "moe"]},
    "doge": {"is_moe": True, "num_experts": 16},
    "dots1": {"n_shared_experts": 1},
    "ernie4_5_vl_moe": {"moe_intermediate_size": [32, 32], **rotary(3, 3, 2)},
    "flint": {"mlp_only_layers": []},
    "gemma4": {"enable_moe_block": True},
    "glm4v_moe": rotary(2, 1, 1, partial_rotary_factor=0.5),
    "glm5_next": {"qk_rope_head_dim": 0, "head_dim": 0, "num_hidden_layers": 4},
    "granitemoehybrid": HYBRID | {"mamba_d_head": 32},
    "hy_v4_vl": rotary(4, 2, 2),
    "jamba": {"attn_layer_period": 2, "attn_layer_offset": 1},
    "kimi_linear": HYBRID,
    "kolibri1_1": {"index_num_heads": 1, "mlp_only_layers": []},
    "lfm2_moe": {"layer_types": ["conv", "full_attention"]},
    "longcat_flash": {"qk_head_dim": 32, "num_layers": 1},
    "mimo_v2_flash": {"num_attention_heads": 4},
    "qwen3_5_moe": HYBRID,
    "qwen3_next": HYBRID,
    "qwen4_exp": INDEXER | {"num_hidden_layers": 4},
    "qwen4_moe": INDEXER | {"num_hidden_layers": 4},
    "step3p7": SPARSE | {"sliding_window": 8},
    "switch_transformers": {"num_sparse_encoder_layers": 2, "num_sparse_decoder_layers": 2},
    "zaya": {"num_experts_per_tok": 1},
}


def names():
    """The folders of transformers whose models have experts."""
    files = sorted(Path(transformers.__file__).parent.glob("models/*/modeling_*.py"))
    pattern = r"num_experts|n_routed_experts|num_local_experts"
    return [
        x.parent.name
        for x in files
        if re.search(r"^class \w+(Experts|Mo[eE])\(", text := x.read_text(), re.M) and re.search(pattern, text)
    ]


def wanted(usual):
    return set(names() if os.environ.get("ROUTELENS_ALL_FAMILIES") else usual)


def build(family, **options):
    """Its text model, with the head for language if there is one."""
    code = __import__(f"transformers.models.{family}.modeling_{family}", fromlist=["_"])
    models = {name: x for name, x in vars(code).items() if inspect.isclass(x) and x.__module__ == code.__name__}
    endings = ("ForCausalLM", "TextModel", "ForConditionalGeneration", "ForTokenClassification", "Model")
    model = next(x for end in endings for name, x in models.items() if name.endswith(end) and "PreTrained" not in name)
    settings = model.config_class
    if "text_config" in settings.sub_configs:
        settings = type(settings().text_config)
        fitting = (
            x for end in endings for name, x in models.items() if name.endswith(end) and "PreTrained" not in name
        )
        model = next((x for x in fitting if x.config_class is settings), model)
    known = inspect.signature(settings.__init__).parameters
    small = {key: value for key in known for pattern, value in SMALL.items() if re.fullmatch(pattern, key)}
    config = settings(**small | SPECIAL.get(family, {}) | options)
    with torch.device("meta"):
        assert sum(each.numel() for each in model(config).parameters()) < 2e7, "it is not small"
    torch.manual_seed(0)
    built = model(config).eval()
    for weight in built.parameters():  # some gates start at zero
        if weight.ndim > 1:
            nn.init.normal_(weight, std=0.2)
    return built


def inputs_for(model, batch=2, tokens=7):
    ids = torch.randint(3, VOCABULARY, (batch, tokens), generator=torch.Generator().manual_seed(0))
    both = {"decoder_input_ids": ids.flip(1)} if model.config.is_encoder_decoder else {}
    return {"input_ids": ids, "attention_mask": torch.ones_like(ids), **both}


@contextmanager
def given_to_experts(model):
    """For each call of a bank of experts, [tokens, experts]: the weights that it was told to apply."""
    calls = []

    def note(module, args, kwargs):
        _, chosen, weights = (*args, *kwargs.values())[:3]
        if chosen.ndim == 3:  # a mask of the experts, and one weight
            calls.append(chosen[:, 0] * weights.float())
        else:
            calls.append(torch.zeros(len(chosen), 2 * EXPERTS).scatter_add(1, chosen, weights.float()))

    def note_sorted(module, args, output):
        _, tokens, weights, counts, scores = output
        experts = torch.arange(len(counts)).repeat_interleave(torch.tensor(counts))
        calls.append(torch.zeros(scores.shape).index_put((tokens, experts), weights.float()))

    hooks = []
    for module in model.modules():
        name = type(module).__name__
        if name == "JetMoeTopKGating":
            hooks.append(module.register_forward_hook(note_sorted))
        elif name == "Llama4Router":
            hooks.append(module.register_forward_hook(lambda module, args, output: calls.append(output[0].float())))
        elif name.endswith("Experts") and len(inspect.signature(module.forward).parameters) >= 3:
            hooks.append(module.register_forward_pre_hook(note, with_kwargs=True))
    try:
        yield calls
    finally:
        for hook in hooks:
            hook.remove()
