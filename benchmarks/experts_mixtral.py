"""Train a tiny Mixtral on prose and on code, with and without a balancing loss. Makes the figures of docs/experts.md.

python benchmarks/experts_mixtral.py [--runs runs/mixtral] [--seeds 3] [--steps 500]

Both texts come with Python: the language reference behind `help()`, and modules of the standard library.
"""

import sysconfig
from pathlib import Path
from pydoc_data.topics import topics

import tokenizers
import torch
import transformers
from transformers.models.mixtral.modeling_mixtral import load_balancing_loss_func

VOCABULARY, CONTEXT, BATCH, EXPERTS, CHOSEN = 1024, 128, 16, 8, 2
MODULES = ["argparse", "calendar", "configparser", "ftplib", "mailbox", "pickle", "shutil", "tarfile"]
BALANCING = ("none", "pooled", "by-layer")
STRENGTH = 0.02  # of the balancing loss


def split_texts() -> tuple[dict[str, str], dict[str, str]]:
    """The texts to train on, and those held out: every tenth block of 40 lines."""
    library = Path(sysconfig.get_path("stdlib"))
    # The reference repeats some of its sections, which must not be on both sides.
    paragraphs = dict.fromkeys("\n\n".join(topics.values()).split("\n\n"))
    texts = {
        "prose": "\n\n".join(paragraphs),
        "code": "".join((library / f"{name}.py").read_text(encoding="utf-8") for name in MODULES),
    }
    train, held_out = (
        {
            name: "".join(line for n, line in enumerate(text.splitlines(True)) if (n // 40 % 10 == 9) == is_held_out)
            for name, text in texts.items()
        }
        for is_held_out in (False, True)
    )
    return train, held_out


def learn_tokenizer(texts: dict[str, str]) -> transformers.PreTrainedTokenizerFast:
    pieces = tokenizers.ByteLevelBPETokenizer()
    pieces.train_from_iterator(texts.values(), VOCABULARY, show_progress=False)
    return transformers.PreTrainedTokenizerFast(tokenizer_object=tokenizers.Tokenizer.from_str(pieces.to_str()))


def trained(streams: list[torch.Tensor], balancing: str, seed: int, steps: int) -> transformers.MixtralForCausalLM:
    """Half of each batch is from each text. A seed gives every kind of balancing the same start and batches."""
    torch.manual_seed(seed)
    config = transformers.MixtralConfig(
        vocab_size=VOCABULARY,
        hidden_size=64,
        intermediate_size=64,
        num_hidden_layers=4,
        num_attention_heads=2,
        num_key_value_heads=2,
        num_local_experts=EXPERTS,
        num_experts_per_tok=CHOSEN,
        max_position_embeddings=CONTEXT,
        router_aux_loss_coef=STRENGTH if balancing == "pooled" else 0.0,
        bos_token_id=None,
        eos_token_id=None,
    )
    model = transformers.MixtralForCausalLM(config)
    optimizer = torch.optim.AdamW(model.parameters(), fused=True)
    schedule = torch.optim.lr_scheduler.OneCycleLR(optimizer, 5e-3, total_steps=steps, pct_start=0.1)
    passages = [stream.unfold(0, CONTEXT, 1) for stream in streams]
    for _ in range(steps):
        ids = torch.cat([each[torch.randint(len(each), (BATCH // 2,))] for each in passages])
        output = model(ids, labels=ids, output_router_logits=True, use_cache=False)
        loss = output.loss  # it includes transformers' balancing loss, which pools the tokens of all layers
        if balancing == "by-layer":
            losses = [load_balancing_loss_func((logits,), EXPERTS, CHOSEN) for logits in output.router_logits]
            loss = loss + STRENGTH * torch.stack(losses).mean()
        optimizer.zero_grad()
        loss.backward()
        torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()
        schedule.step()
    return model.eval()
