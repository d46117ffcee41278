"""Train a tiny Mixtral on prose and on code, with and without a balancing loss. Makes the figures of docs/experts.md.

python benchmarks/experts_mixtral.py [--runs runs/mixtral] [--seeds 3] [--steps 500] [--out figures/mixtral]

Both texts come with Python: the language reference behind `help()`, and modules of the standard library.
"""

import argparse
import sysconfig
from itertools import product
from pathlib import Path
from pydoc_data.topics import topics

import numpy as np
import pandas as pd
import tokenizers
import torch
import transformers
from harness import hardware, markdown
from transformers.models.mixtral.modeling_mixtral import load_balancing_loss_func

import routelens
from routelens.analyses.experts import excess_load
from routelens.data.dataset import at_most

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


def specialisation(model: torch.nn.Module, batches: list[dict], by: str) -> pd.Series:
    """By layer, the share of the load that would have to move to make the groups alike."""
    table = routelens.experts(model, batches, by=by)
    return excess_load(table).groupby(table.layer).sum()


def measured(model: torch.nn.Module, texts: torch.utils.data.Dataset) -> dict[str, float]:
    batches, random = list(routelens.Batches(texts, BATCH)), torch.Generator().manual_seed(0)
    halves = [each | {"half": torch.randint(2, [len(each["file"])], generator=random)} for each in batches]
    load = routelens.experts(model, batches)
    some, few = (routelens.Batches(texts, BATCH, at_most(np.arange(len(texts)), count)) for count in (64, 32))
    changes = routelens.intervene(model, some, kinds=["random", "shuffled", "uniform"]).query("layer == '(all)'")
    removed = routelens.intervene(model, few, kinds="removed").merge(load, on=["layer", "expert"])
    return {
        "loss": changes.loss_before.iloc[0],
        "imbalance": load.imbalance.max(),
        "idle": load.query("expert == 0").idle.sum(),
        "by_file": specialisation(model, batches, "file").mean(),
        "by_random_half": specialisation(model, halves, "half").mean(),
        **changes.set_index("intervention").loss_change.drop("identity"),
        "load_and_removal": np.mean([x.load.corr(x.loss_change, "spearman") for _, x in removed.groupby("layer")]),
    }


def draw(runs: Path, texts: torch.utils.data.Dataset, out: Path) -> None:
    """The first seed's load on each text, and what its experts are worth."""
    for balancing in BALANCING:
        model = transformers.MixtralForCausalLM.from_pretrained(runs / f"{balancing}-0")
        load = routelens.analyze(model, routelens.Batches(texts, BATCH), "experts", by="file")["experts"]
        routelens.save_figure(load.plot(f"Balancing loss: {balancing}"), out / f"load-{balancing}.png")
    few = routelens.Batches(texts, BATCH, at_most(np.arange(len(texts)), 32))
    removed = routelens.intervene(model, few, kinds="removed")
    routelens.save_figure(routelens.plot_interventions(removed, f"Balancing loss: {balancing}"), out / "removed.png")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--runs", type=Path, default="runs/mixtral", help="Models that are here are not trained again.")
    parser.add_argument("--seeds", type=int, default=3)
    parser.add_argument("--steps", type=int, default=500)
    parser.add_argument("--out", type=Path, default="figures/mixtral")
    options = parser.parse_args()
    torch.set_num_threads(1)
    transformers.logging.disable_progress_bar()
    train, held_out = split_texts()
    tokenizer = learn_tokenizer(train)
    streams = [torch.tensor(tokenizer.encode(text)) for text in train.values()]
    (options.runs / "texts").mkdir(parents=True, exist_ok=True)
    for name, text in held_out.items():
        (options.runs / "texts" / f"{name}.txt").write_text(text, encoding="utf-8")
    texts, rows = routelens.load_text(options.runs / "texts", tokenizer, CONTEXT), []
    for balancing, seed in product(BALANCING, range(options.seeds)):
        if not (folder := options.runs / f"{balancing}-{seed}").exists():
            trained(streams, balancing, seed, options.steps).save_pretrained(folder)
            tokenizer.save_pretrained(folder)
        model = transformers.MixtralForCausalLM.from_pretrained(folder)
        rows.append({"balancing": balancing, "seed": seed, **measured(model, texts)})
    options.out.mkdir(parents=True, exist_ok=True)
    (table := pd.DataFrame(rows)).to_csv(options.out / "runs.csv", index=False, float_format="%.4f")
    draw(options.runs, texts, options.out)

    counts = torch.cat(streams).bincount(minlength=VOCABULARY) + 1
    guessed = -(counts / counts.sum()).log()[tokenizer.encode("".join(held_out.values()))].mean()
    print(hardware(torch.device("cpu")), f"Tokens to train on: {[len(each) for each in streams]}", sep="\n")
    print(f"Loss from the frequencies of tokens alone: {guessed:.2f}")
    spans = table.drop(columns="seed").groupby("balancing", sort=False).agg(lambda x: f"{x.min():.3g} to {x.max():.3g}")
    print(markdown(spans.T.reset_index(names="").to_dict("records")))


if __name__ == "__main__":
    main()
