"""A tiny language model, and text of different lengths."""

import pytest
import torch


def tiny_gpt2():
    transformers = pytest.importorskip("transformers")
    torch.manual_seed(0)
    sizes = {"vocab_size": 16, "n_positions": 64, "n_embd": 8, "n_layer": 3, "n_head": 2}
    quiet = dict.fromkeys(
        ["resid_pdrop", "embd_pdrop", "attn_pdrop", "bos_token_id", "eos_token_id"], 0
    )
    model = transformers.GPT2LMHeadModel(transformers.GPT2Config(**sizes, **quiet))
    model.loss_type = "ForCausalLM"  # else the stock Trainer counts the first label too
    return model


def rows():
    ids = torch.randint(16, (8, 9), generator=torch.Generator().manual_seed(0))
    masks = torch.arange(9) < torch.tensor([2, 9, 3, 8, 9, 9, 4, 2])[:, None]
    return [
        {"input_ids": row, "attention_mask": mask.long(), "labels": row.where(mask, -100)}
        | {"local_target": row[0] % 2, "unused": "text"}
        for row, mask in zip(ids, masks, strict=True)
    ]
