"""Export a whole greedy decoding loop of distilgpt2, and run it in a process that has no treetrace.

    python examples/export_decoding.py [folder]

The program holds the prompt's pass, a `while_loop` with a growing KV cache, and the stop at the end token.
"""

import subprocess
import sys
import tempfile
from pathlib import Path

import torch
import transformers
import treetrace

NAME = "distilbert/distilgpt2"
RUN_ALONE = """
import sys, torch
sys.modules["treetrace"] = sys.modules["transformers"] = None
program = torch.export.load(sys.argv[1]).module()
print(*program(torch.tensor([[int(token) for token in sys.argv[3:]]]), int(sys.argv[2]))[0].tolist())
"""


class Greedy(torch.nn.Module):
    def __init__(self, model, end_token):
        super().__init__()
        self.model, self.end_token = model, end_token

    def forward(self, ids, most_tokens):
        cache, new = transformers.DynamicCache(config=self.model.config), ids
        for _ in range(most_tokens):
            logits = self.model(new, cache=cache, use_cache=True).logits
            new = logits[:, -1].argmax(-1, keepdim=True)
            ids = torch.cat([ids, new], 1)
            if new == self.end_token:
                break
        return ids


def export(greedy, ids):
    shapes = {
        "ids": {1: treetrace.Dim("prompt", min=2, max=512)},
        "most_tokens": treetrace.Dim.DYNAMIC(min=1, max=256),
    }
    with torch.no_grad():
        return treetrace.export(greedy, (ids, 8), dynamic_shapes=shapes, branch_on_sizes=True)


def main(folder):
    tokenizer = transformers.AutoTokenizer.from_pretrained(NAME)
    model = transformers.AutoModelForCausalLM.from_pretrained(NAME).eval()
    greedy = Greedy(model, end_token=tokenizer.encode(".")[0])
    path = Path(folder) / "greedy.pt2"
    torch.export.save(export(greedy, torch.tensor([tokenizer.encode("Once upon a time")])), path)

    for prompt in "The best way to learn a language is", "My dog":
        ids = tokenizer.encode(prompt)
        command = [sys.executable, "-c", RUN_ALONE, path, "30", *map(str, ids)]
        tokens = list(map(int, subprocess.run(command, check=True, stdout=subprocess.PIPE).stdout.split()))
        assert tokens == greedy(torch.tensor([ids]), 30)[0].tolist()
        print(tokenizer.decode(tokens))


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as scratch:
        main(sys.argv[1] if len(sys.argv) > 1 else scratch)
