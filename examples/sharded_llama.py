"""Train a small Llama on several ranks, sharded in one of four ways.

torchrun --standalone --nproc-per-node=2 examples/sharded_llama.py [layout] [backend]

The layout is fsdp, fsdp_by_block, fsdp_traced (with the eager backend) or tensor_parallel.
"""

import sys

import torch
import torch.distributed as dist
import transformers
import treetrace
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor import Replicate
from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, parallelize_module

WORDS, STEPS = 64, 5


def small_llama():
    torch.manual_seed(0)
    sizes = {"hidden_size": 32, "intermediate_size": 64, "num_hidden_layers": 2, "num_attention_heads": 4}
    return transformers.LlamaForCausalLM(transformers.LlamaConfig(vocab_size=WORDS, use_cache=False, **sizes))


# Each layout gives the model, and what to call. Without a backend, that is plain Python.


def fsdp(model, mesh, backend):
    """FSDP's hooks are breaks, and all between them is captured."""
    for module in *model.model.layers, model:
        fully_shard(module, mesh=mesh)
    return model, treetrace.compile(model, backend=backend) if backend else model


def fsdp_by_block(model, mesh, backend):
    """Each block is captured whole, inside FSDP's hooks. The blocks share one compiled graph."""
    layers = model.model.layers
    for index, layer in enumerate(layers if backend else ()):
        layers[index] = treetrace.trace(layer, backend=backend)
    return fsdp(model, mesh, None)


def fsdp_traced(model, mesh, backend):
    """The whole model is one graph, with FSDP's hooks in it."""
    model, _ = fsdp(model, mesh, None)
    return model, treetrace.trace(model, backend=backend) if backend else model


def tensor_parallel(model, mesh, backend):
    """The whole model is one graph, with its collectives."""
    columns = "self_attn.q_proj", "self_attn.k_proj", "self_attn.v_proj", "mlp.gate_proj", "mlp.up_proj"
    plan = {f"model.layers.*.{name}": ColwiseParallel() for name in columns}
    plan |= {f"model.layers.*.{name}": RowwiseParallel() for name in ("self_attn.o_proj", "mlp.down_proj")}
    plan["model.embed_tokens"] = RowwiseParallel(input_layouts=Replicate())
    plan["lm_head"] = ColwiseParallel(output_layouts=Replicate())
    parallelize_module(model, mesh, plan)
    return model, treetrace.trace(model, backend=backend) if backend else model


def train(model, run):
    """With tensor parallelism the ranks work on one batch, so every rank draws the same."""
    tokens = torch.randint(WORDS, (2, 8), generator=torch.Generator().manual_seed(1))
    optimizer, losses = torch.optim.AdamW(model.parameters(), lr=1e-2, foreach=False), []
    for _ in range(STEPS):
        loss = run(input_ids=tokens, labels=tokens).loss
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        losses.append(loss.item())
    return losses


def main(layout="fsdp", backend="aot_eager"):
    layouts = {
        function.__name__: function for function in (fsdp, fsdp_by_block, fsdp_traced, tensor_parallel)
    }
    if layout not in layouts:
        sys.exit(f"The layout is one of {', '.join(layouts)}, not {layout!r}.")
    dist.init_process_group("gloo")
    mesh = init_device_mesh("cpu", (dist.get_world_size(),))
    for chosen in None, backend:
        losses = train(*layouts[layout](small_llama(), mesh, chosen))
        print(f"rank {dist.get_rank()}, {chosen or 'plain Python'}:", *[f"{loss:.4f}" for loss in losses])
    dist.destroy_process_group()


if __name__ == "__main__":
    main(*sys.argv[1:])
