"""Generate text with a traced distilgpt2, and check that eager generates the same.

It needs `transformers` from the `dev` extra, and downloads the model from the Hugging Face Hub.
"""

import argparse
import contextlib
import sys
import time

import torch
import treetrace

MODEL = "distilbert/distilgpt2"


@contextlib.contextmanager
def step(label):
    print(f"{label} ...", file=sys.stderr, flush=True)
    started = time.perf_counter()
    yield
    print(f"  done in {time.perf_counter() - started:.1f} s", file=sys.stderr, flush=True)


@torch.no_grad()
def greedy(model, prompt, count):
    """Yields each new token. The KV cache is an ordinary object that every call changes."""
    tokens, cache = prompt, None
    for _ in range(count):
        output = model(input_ids=tokens, cache=cache, use_cache=True)
        tokens, cache = output.logits[:, -1:].argmax(-1), output.cache
        yield tokens.item()


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("prompt", nargs="?", default="Once upon a time, in a small village,")
    parser.add_argument("--tokens", type=int, default=24, help="how many to generate (default: 24)")
    options = parser.parse_args()
    if not options.prompt or options.tokens < 1:
        parser.error("give a prompt that is not empty, and --tokens from 1 up")

    with step(f"Loading {MODEL}"):
        from transformers import AutoModelForCausalLM, AutoTokenizer

        tokenizer = AutoTokenizer.from_pretrained(MODEL)
        model = AutoModelForCausalLM.from_pretrained(MODEL).eval()
    prompt = tokenizer(options.prompt, return_tensors="pt").input_ids
    if prompt.shape[1] + options.tokens > model.config.n_positions:
        parser.error(f"the prompt and the new tokens must fit in {model.config.n_positions} positions")

    with step("Generating in eager mode"):
        expected = list(greedy(model, prompt, options.tokens))

    traced, generated, seen = treetrace.trace(model), [], 0
    with step("Generating with the traced model"):
        for token in greedy(traced, prompt, options.tokens):
            generated.append(token)
            for capture in traced.captures[seen:]:
                why = f"{capture.recapture.guard.subject} changed" if capture.recapture else "first call"
                print(
                    f"  token {len(generated)}: captured {capture.stats.nodes} nodes; {why}", file=sys.stderr
                )
            seen = len(traced.captures)

    print(options.prompt + tokenizer.decode(generated))
    if generated != expected:
        sys.exit(f"Eager generates something else: {tokenizer.decode(expected)!r}")
    print(f"Eager generates the same. Tokens: {len(generated)}, captures: {seen}.", file=sys.stderr)


if __name__ == "__main__":
    main()
