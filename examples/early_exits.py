"""Teach each layer of GPT-2 to predict through the model's own output layer, with the Trainer."""

import argparse
import math
from pydoc_data.topics import topics

import torch
import torch.nn.functional as F
import transformers
from torch import nn

import sidegrad as sg
from sidegrad.integrations.transformers import Trainer


def with_exits(model):
    head = nn.Sequential(model.transformer.ln_f, model.lm_head)
    exits = {tuple(model.transformer.h[:-1]): sg.objectives.DenseCrossEntropy(head=head, shift=1)}
    return sg.attach(model, exits, weight=0.2, reach="upstream")


def texts(tokenizer, length):
    """Pieces of Python's documentation. Every tenth topic is held out."""
    splits = [], []
    lines = set()  # the topics repeat each other, and no line may be on both sides
    for i, name in enumerate(sorted(topics)):
        new = [line for line in map(str.strip, topics[name].splitlines()) if line not in lines]
        lines.update(new)
        splits[i % 10 == 0].extend(tokenizer(" ".join(new), verbose=False)["input_ids"])
    rows = (torch.tensor(ids[: len(ids) // length * length]).view(-1, length) for ids in splits)
    return [[{"input_ids": row, "labels": row} for row in split] for split in rows]


def perplexities(net, rows):
    losses = {}
    for row in rows:
        ids = row["input_ids"][None].to(net.device)
        for name, found in net.eval().predict(ids).items():
            logits = found.logits if name is None else found
            losses.setdefault(name, []).append(F.cross_entropy(logits[0, :-1], ids[0, 1:]))
    return {name: math.exp(torch.stack(each).mean()) for name, each in losses.items()}


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default="distilbert/distilgpt2", help="a name or a folder")
    parser.add_argument("--device", choices=["cpu", "cuda"], default="cpu")
    parser.add_argument("--steps", type=int, default=40)
    args = parser.parse_args()
    net = with_exits(transformers.AutoModelForCausalLM.from_pretrained(args.model))
    train, held_out = texts(transformers.AutoTokenizer.from_pretrained(args.model), 64)
    options = transformers.TrainingArguments(
        "out/early_exits",
        max_steps=args.steps,
        per_device_train_batch_size=2,
        learning_rate=2e-4,
        logging_steps=10,
        save_strategy="no",
        use_cpu=args.device == "cpu",
    )
    trainer = Trainer(net, options, train_dataset=train)
    before = perplexities(net, held_out[:16])
    trainer.train()
    print("| Exit | Perplexity before | After |\n| --- | --- | --- |")
    for name, after in perplexities(net, held_out[:16]).items():
        print(f"| {name or 'the output'} | {before[name]:,.0f} | {after:,.0f} |")


if __name__ == "__main__":
    main()
