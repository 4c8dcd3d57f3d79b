"""Fine-tune distilgpt2 for a few steps. Forward, backward, clipping, update and schedule are one graph.

python examples/fine_tune.py [backend]
"""

import sys

import torch
import transformers
import treetrace

NAME, STEPS = "distilbert/distilgpt2", 8
TEXT = "A graph holds the tensor work of a call, and guards say which later calls it serves."


def main(backend="eager"):
    torch.manual_seed(0)
    tokens = transformers.AutoTokenizer.from_pretrained(NAME)(TEXT, return_tensors="pt").input_ids
    model = transformers.AutoModelForCausalLM.from_pretrained(NAME).train()
    optimizer = torch.optim.AdamW(model.parameters(), lr=1e-4)
    scheduler = torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, STEPS)

    @treetrace.compile(backend=backend, fullgraph=True)
    def step(tokens):
        loss = model(tokens, labels=tokens, use_cache=False).loss
        loss.backward()
        torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()
        scheduler.step()
        optimizer.zero_grad()
        return loss.detach()

    for number in range(1, STEPS + 1):
        print(
            f"step {number}: loss {step(tokens):.3f}, next rate {scheduler.get_last_lr()[0]:.1e}", flush=True
        )
    print(f"{len(step.captures)} captures, {len(step.breaks)} breaks")


if __name__ == "__main__":
    main(*sys.argv[1:])
