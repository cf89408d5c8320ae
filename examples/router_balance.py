"""Balance the experts of a small Mixtral. The loss trains each router alone, and skips padding."""

import argparse

import torch
import torch.nn.functional as F
import transformers

import sidegrad as sg

EXPERTS = 4


def balance(routing, _, *, mask):
    """The loss of Switch Transformers (Fedus et al. 2022). It is 1 where the load is even."""
    logits, chosen = routing
    shares = mask.flatten().to(logits.dtype) / mask.sum().clamp(min=1)
    load = shares @ F.one_hot(chosen, EXPERTS).to(logits.dtype).mean(1)
    return EXPERTS * load @ (shares @ logits.softmax(1))


def balanced(model, weight=0.1):
    mask = sg.targets.Argument("attention_mask")
    return sg.attach(model, {"*.mlp.gate": balance}, pick=(0, 2), mask=mask, weight=weight)


def build_model():
    sizes = {"vocab_size": 32, "hidden_size": 16, "intermediate_size": 32, "num_hidden_layers": 2}
    heads = {"num_attention_heads": 2, "num_key_value_heads": 2}
    config = transformers.MixtralConfig(**sizes, **heads, num_local_experts=EXPERTS)
    return transformers.MixtralForCausalLM(config)


def batch(device):
    """Counting sequences of different lengths."""
    ids = (torch.randint(32, (8, 1)) + torch.arange(12)) % 32
    mask = torch.arange(12) < torch.randint(3, 13, (8, 1))
    inputs = {
        "input_ids": ids * mask,
        "attention_mask": mask.long(),
        "labels": ids.where(mask, -100),
    }
    return {name: tensor.to(device) for name, tensor in inputs.items()}


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--device", type=torch.device, default="cpu")
    parser.add_argument("--steps", type=int, default=200)
    args = parser.parse_args()
    torch.manual_seed(0)
    net = balanced(build_model().to(args.device))
    optimizer = torch.optim.Adam(net.parameters(), 0.01)
    for step in range(1, args.steps + 1):
        optimizer.zero_grad()
        (loss := net(**batch(args.device)).loss).backward()
        optimizer.step()
        if step in (1, args.steps):
            routers = ", ".join(f"{value:.3f}" for value in net.losses.values())
            print(f"step {step}: task loss {loss.detach():.3f}, balance losses {routers}")


if __name__ == "__main__":
    main()
