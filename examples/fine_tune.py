"""Fine-tune distilgpt2 for a few steps. Forward, backward, clipping, update and schedule are one graph.

It prints each loss beside plain Python's. Halfway, it waits for the compiled code.

python examples/fine_tune.py [AdamW|SGD] [backend]
"""

import functools
import sys

import torch
import transformers
import treetrace

NAME, STEPS = "distilbert/distilgpt2", 8
RATES = {"AdamW": 1e-4, "SGD": 1e-2}
TEXT = "A graph holds the tensor work of a call, and guards say which later calls it serves."


def losses(wrap, optimizer_name):
    torch.manual_seed(0)
    tokens = transformers.AutoTokenizer.from_pretrained(NAME)(TEXT, return_tensors="pt").input_ids
    model = transformers.AutoModelForCausalLM.from_pretrained(NAME).train()
    optimizer = getattr(torch.optim, optimizer_name)(model.parameters(), lr=RATES[optimizer_name])
    scheduler = torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, STEPS)

    @wrap
    def step(tokens):
        loss = model(tokens, labels=tokens, use_cache=False).loss
        loss.backward()
        torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()
        scheduler.step()
        optimizer.zero_grad()
        return loss.detach()

    for number in range(STEPS):
        if number == STEPS // 2:
            treetrace.wait()
        yield step(tokens).item()
    if hasattr(step, "captures"):
        print(treetrace.status(step))


def main(optimizer_name="AdamW", backend="inductor"):
    plain = list(losses(lambda step: step, optimizer_name))
    wrap = functools.partial(treetrace.compile, backend=backend, fullgraph=True)
    for number, loss in enumerate(losses(wrap, optimizer_name)):
        print(f"step {number + 1}: loss {loss:.4f}, and {plain[number]:.4f} in plain Python", flush=True)


if __name__ == "__main__":
    main(*sys.argv[1:])
