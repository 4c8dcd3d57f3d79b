"""Training code as researchers write it: other people's libraries, and torch's own training features.

It needs `libraries.txt`. Nothing is downloaded, and no socket is opened.
"""

import contextlib
import copy
import functools
import os
import tempfile

import torch
import torch.nn.functional as F
from torch import nn

os.environ.update(
    HF_HUB_OFFLINE="1",
    HF_HUB_DISABLE_TELEMETRY="1",
    DISABLE_TELEMETRY="1",
    DO_NOT_TRACK="1",
    WANDB_MODE="disabled",
)
_KEEP = []


def _vision():
    """torchvision's C++ operators do not load beside this torch; declare the two that it registers."""
    if not hasattr(torch.ops.torchvision, "nms"):
        library = torch.library.Library("torchvision", "FRAGMENT")
        for name in "nms", "qnms":
            library.define(f"{name}(Tensor dets, Tensor scores, float iou_threshold) -> Tensor")
        _KEEP.append(library)


def _local(tensor):
    return tensor.to_local() if hasattr(tensor, "to_local") else tensor


def _grads(module):
    grads = {n: None if p.grad is None else _local(p.grad).clone() for n, p in module.named_parameters()}
    module.zero_grad()
    return grads


def _fit(f, module, batches):
    """Output, gradients and state after each call."""
    results = []
    for batch in batches:
        out = f(*batch)
        out.float().square().mean().backward()
        results.append((out, _grads(module), copy.deepcopy(dict(module.named_buffers()))))
    return results


def _mlp():
    return nn.Sequential(nn.Linear(4, 8), nn.Tanh(), nn.Linear(8, 3))


def _xs(*shape, n=2):
    return [(torch.randn(*shape),) for _ in range(n)]


def _labelled(n=4):
    return [(torch.randn(6, 4), torch.randint(3, (6,))) for _ in range(n)]


def _tokens(n=2):
    return [(torch.randint(32, (2, 6)),) for _ in range(n)]


def _llama():
    _vision()
    from transformers import LlamaConfig, LlamaForCausalLM

    return LlamaForCausalLM(
        LlamaConfig(
            vocab_size=32,
            hidden_size=16,
            intermediate_size=32,
            num_hidden_layers=1,
            num_attention_heads=2,
            num_key_value_heads=1,
            use_cache=False,
        )
    )


@contextlib.contextmanager
def _fake_mesh(size):
    import torch.distributed as dist
    from torch.distributed.device_mesh import init_device_mesh
    from torch.testing._internal.distributed.fake_pg import FakeStore

    dist.init_process_group("fake", rank=0, world_size=size, store=FakeStore())
    try:
        yield init_device_mesh("cpu", (size,))
    finally:
        dist.destroy_process_group()


# Third-party libraries


def case_peft_lora(wrap):
    """LoRA with dropout on a Llama, trained on its own loss."""
    base = _llama()
    import peft

    model = peft.get_peft_model(
        base,
        peft.LoraConfig(
            r=2,
            lora_dropout=0.1,
            init_lora_weights=False,
            target_modules=["q_proj", "v_proj"],
            task_type="CAUSAL_LM",
        ),
    )
    f = wrap(model.train())
    return _fit(lambda ids: f(input_ids=ids, labels=ids).loss, model, _tokens())


def case_diffusers_unet_training_loss(wrap):
    """The DDPM objective: random timesteps, add_noise and a UNet2D with attention."""
    _vision()
    from diffusers import DDPMScheduler, UNet2DModel

    unet = UNet2DModel(
        8,
        1,
        1,
        layers_per_block=1,
        block_out_channels=(8, 8),
        norm_num_groups=2,
        attention_head_dim=4,
        down_block_types=("DownBlock2D", "AttnDownBlock2D"),
        up_block_types=("UpBlock2D", "UpBlock2D"),
    )
    scheduler = DDPMScheduler(100)

    def loss(x):
        noise, t = torch.randn_like(x), torch.randint(100, (len(x),))
        return F.mse_loss(unet(scheduler.add_noise(x, noise, t), t).sample, noise)

    return _fit(wrap(loss), unet, _xs(2, 1, 8, 8))


def case_diffusers_flux(wrap):
    """A Flux transformer, forward and backward."""
    _vision()
    from diffusers import FluxTransformer2DModel

    model = FluxTransformer2DModel(
        in_channels=4,
        num_layers=1,
        num_single_layers=1,
        attention_head_dim=8,
        num_attention_heads=2,
        joint_attention_dim=8,
        pooled_projection_dim=8,
        axes_dims_rope=(2, 2, 4),
    )
    f = wrap(model)
    return _fit(
        lambda x: (
            f(
                x, torch.randn(1, 3, 8), torch.randn(1, 8), torch.rand(1), torch.rand(4, 3), torch.zeros(3, 3)
            ).sample
        ),
        model,
        _xs(1, 4, 4),
    )


def _sampled(wrap, scheduler):
    net = nn.Conv2d(1, 1, 1)
    scheduler.set_timesteps(4)
    f, xs = wrap(lambda x, t: scheduler.step(net(x), t, x).prev_sample), [torch.randn(1, 1, 4, 4)]
    with torch.no_grad():
        for t in scheduler.timesteps:
            xs.append(f(xs[-1], t))
    return xs, getattr(scheduler, "step_index", None)


def case_diffusers_ddim_step(wrap):
    """A denoising step with DDIM, which indexes and branches on a tensor timestep."""
    _vision()
    from diffusers import DDIMScheduler

    return _sampled(wrap, DDIMScheduler())


def case_timm_vit_drop_path(wrap):
    """A ViT in training mode, with stochastic depth and patch dropout."""
    _vision()
    import timm

    model = timm.create_model(
        "vit_tiny_patch16_224",
        img_size=32,
        embed_dim=12,
        depth=2,
        num_classes=3,
        drop_path_rate=0.3,
        patch_drop_rate=0.25,
    )
    return _fit(wrap(model), model, _xs(2, 3, 32, 32))


def case_torchvision_v2_augmentation(wrap):
    """Batch augmentation with transforms.v2 in front of a model."""
    _vision()
    from torchvision.transforms import v2

    model = nn.Sequential(
        v2.RandomHorizontalFlip(), v2.RandomCrop(6), v2.Normalize([0.5] * 3, [0.2] * 3), nn.Conv2d(3, 2, 3)
    )
    return _fit(wrap(model), model, _xs(2, 3, 8, 8, n=4))


def case_einops(wrap):
    """rearrange, reduce, repeat, einsum, pack and the layers, with a batch size that changes."""
    import einops
    from einops.layers.torch import EinMix, Rearrange

    model = nn.Sequential(
        Rearrange("b c (h p) (w q) -> b (h w) (p q c)", p=2, q=2),
        EinMix("b n i -> b n o", weight_shape="i o", bias_shape="o", i=12, o=8),
    )

    def fn(x):
        tokens = model(x)
        tokens, shapes = einops.pack([einops.reduce(tokens, "b n d -> b d", "mean"), tokens], "b * d")
        q = einops.rearrange(tokens, "b n (h d) -> b h n d", h=2)
        scores = einops.einsum(q, q, "b h i d, b h j d -> b i j")
        return einops.repeat(einops.unpack(scores, shapes, "b * j")[0], "b j -> b j r", r=2)

    return _fit(wrap(fn), model, [(torch.randn(b, 3, 4, 4),) for b in (2, 3, 5)])


def case_pyg_gcn(wrap):
    """A two-layer GCN on graphs of different sizes."""
    from torch_geometric.nn import GCN

    model = GCN(4, 8, 2, 3)
    return _fit(wrap(model), model, [(torch.randn(n, 4), torch.randint(n, (2, 2 * n))) for n in (5, 7, 9)])


def case_torchmetrics_forward(wrap):
    """metric(preds, target) gives the batch's value and accumulates."""
    _vision()
    import torchmetrics

    model, accuracy = _mlp(), torchmetrics.Accuracy("multiclass", num_classes=3)
    f = wrap(lambda x, y: accuracy(model(x), y))
    return [f(*batch) for batch in _labelled()], accuracy.compute()


def case_tensordict_module(wrap):
    """A TensorDictSequential reads and writes keys of a nested TensorDict."""
    from tensordict import TensorDict
    from tensordict.nn import TensorDictModule, TensorDictSequential

    model = TensorDictSequential(
        TensorDictModule(nn.Linear(4, 8), [("obs", "x")], ["h"]),
        TensorDictModule(nn.Linear(8, 2), ["h"], ["action"]),
    )
    f, data = wrap(model), [(TensorDict({"obs": {"x": torch.randn(3, 4)}}, [3]),) for _ in range(2)]
    return _fit(lambda td: f(td)["action"], model, data), [td.to_dict() for (td,) in data]


def case_kornia_photometric_loss(wrap):
    """A differentiable rotation, blur, Sobel filter and SSIM."""
    import kornia as K

    model = nn.ParameterDict({"angle": nn.Parameter(torch.tensor([10.0, -20.0]))})

    def loss(x):
        warped = K.filters.gaussian_blur2d(K.geometry.rotate(x, model["angle"]), (3, 3), (1.0, 1.0))
        return K.losses.ssim_loss(warped, x, 3) + K.filters.sobel(K.color.rgb_to_grayscale(warped)).mean()

    return _fit(wrap(loss), model, [(torch.rand(2, 3, 8, 8),) for _ in range(2)])


def _lightning_fit(prepare):
    _vision()
    import lightning as L

    class Classifier(L.LightningModule):
        def __init__(self):
            super().__init__()
            self.net = _mlp()

        def training_step(self, batch, batch_idx):
            loss = F.cross_entropy(self.net(batch[0]), batch[1])
            self.log("loss", loss, on_step=True, on_epoch=True)
            return loss

        def configure_optimizers(self):
            return torch.optim.SGD(self.parameters(), lr=0.1)

    model = Classifier()
    prepare(model)
    with tempfile.TemporaryDirectory() as folder:
        trainer = L.Trainer(
            max_epochs=2,
            logger=False,
            enable_checkpointing=False,
            enable_progress_bar=False,
            enable_model_summary=False,
            accelerator="cpu",
            default_root_dir=folder,
        )
        trainer.fit(model, torch.utils.data.DataLoader(_labelled(3), batch_size=None))
    return dict(model.state_dict()), dict(trainer.callback_metrics)


def case_lightning_training_step(wrap):
    """training_step, with self.log, is traced and run by Trainer.fit."""
    return _lightning_fit(lambda model: setattr(model, "training_step", wrap(model.training_step)))


def case_accelerate_bf16_accumulation(wrap):
    """A model that Accelerator.prepare gave bf16 autocast, with gradient accumulation."""
    from accelerate import Accelerator

    accelerator, model = Accelerator(cpu=True, mixed_precision="bf16", gradient_accumulation_steps=2), _mlp()
    model, optimizer = accelerator.prepare(model, torch.optim.SGD(model.parameters(), lr=0.1))
    f, losses = wrap(lambda x, y: F.cross_entropy(model(x), y)), []
    for batch in _labelled():
        with accelerator.accumulate(model):
            losses.append(f(*batch))
            accelerator.backward(losses[-1])
            optimizer.step()
            optimizer.zero_grad()
    return losses, model


def case_hf_gradient_checkpointing(wrap):
    """gradient_checkpointing_enable() on a Llama with frozen embeddings, as in every LoRA script."""
    model = _llama().train()
    model.model.embed_tokens.requires_grad_(False)
    model.gradient_checkpointing_enable()
    model.enable_input_require_grads()
    f = wrap(model)
    return _fit(lambda ids: f(input_ids=ids, labels=ids).loss, model, _tokens())


def case_torchdiffeq_rk4(wrap):
    """odeint with a fixed-step solver, differentiated through."""
    from torchdiffeq import odeint

    net, t = nn.Sequential(nn.Linear(2, 2), nn.Tanh()), torch.linspace(0, 1, 3)
    return _fit(wrap(lambda y: odeint(lambda _, y: net(y), y, t, method="rk4")), net, _xs(3, 2))


def case_distributions_policy(wrap):
    """A squashed Gaussian, a Categorical, a Beta and a KL, with validation left on."""
    import torch.distributions as D

    model = _mlp()

    def loss(x):
        out = model(x)
        normal = D.Normal(out, out.sigmoid())
        policy = D.TransformedDistribution(D.Independent(normal, 1), [D.TanhTransform(cache_size=1)])
        choice = D.Categorical(logits=out)
        kl = D.kl_divergence(normal, D.Normal(0.0, 1.0)).sum(-1)
        beta = D.Beta(out.exp(), 2.0).rsample().sum(-1)
        return (
            policy.log_prob(policy.rsample())
            + choice.log_prob(choice.sample())
            + choice.entropy()
            + kl
            + beta
        )

    return _fit(wrap(loss), model, _xs(5, 4))


def case_snntorch_surrogate_gradient(wrap):
    """Leaky neurons with hidden state and a surrogate gradient, unrolled over time."""
    import snntorch as snn
    from snntorch import surrogate

    fc, lif = nn.Linear(4, 3), snn.Leaky(beta=0.9, learn_beta=True, spike_grad=surrogate.fast_sigmoid())

    def fn(xs):
        mem, spikes = lif.reset_mem(), []
        for x in xs:
            spike, mem = lif(3 * fc(x), mem)
            spikes.append(spike)
        return torch.stack(spikes)

    f, model, results = wrap(fn), nn.ModuleList([fc, lif]), []
    for (xs,) in _xs(3, 2, 4, n=3):
        spikes = f(xs)
        spikes.sum().backward()
        results.append((spikes, _grads(model), lif.mem.detach().clone()))
    return results


def case_torchao_int8_linear(wrap):
    """A trainable head on a frozen int8 backbone."""
    from torchao.quantization import Int8WeightOnlyConfig, quantize_

    backbone, head = nn.Sequential(nn.Linear(32, 32)).requires_grad_(False), nn.Linear(32, 2)
    quantize_(backbone, Int8WeightOnlyConfig())
    return _fit(wrap(lambda x: head(backbone(x))), head, _xs(2, 32))


def case_torchao_qat(wrap):
    """Quantisation-aware training with fake-quantised linears."""
    from torchao.quantization import quantize_
    from torchao.quantization.qat import IntxFakeQuantizeConfig, QATConfig

    model = nn.Sequential(nn.Linear(32, 8))
    quantize_(
        model,
        QATConfig(
            activation_config=IntxFakeQuantizeConfig(torch.int8, "per_token", is_symmetric=False),
            weight_config=IntxFakeQuantizeConfig(torch.int4, group_size=16),
            step="prepare",
        ),
    )
    return _fit(wrap(model), model, _xs(2, 32))


# The train step


def _whole_step(wrap, make):
    model = _mlp()
    optimizer = make(model.parameters())
    scheduler = torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, 10)

    def step(x, y):
        loss = F.cross_entropy(model(x), y)
        loss.backward()
        nn.utils.clip_grad_norm_(model.parameters(), 0.5)
        optimizer.step()
        scheduler.step()
        optimizer.zero_grad()
        return loss.detach()

    f = wrap(step)
    return [f(*batch) for batch in _labelled()], model, optimizer.state_dict()


def case_whole_step_adamw(wrap):
    """The same with AdamW."""
    return _whole_step(wrap, functools.partial(torch.optim.AdamW, lr=0.01))


def _update(wrap, make, model=None):
    model = model or _mlp()
    optimizer = make(model.parameters())
    scheduler = torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, 10)

    def update():
        norm = nn.utils.clip_grad_norm_(model.parameters(), 0.5)
        optimizer.step()
        scheduler.step()
        optimizer.zero_grad()
        return norm

    f, norms = wrap(update), []
    for x, y in _labelled():
        F.cross_entropy(model(x), y).backward()
        norms.append(f())
    return norms, model, optimizer.state_dict(), scheduler.get_last_lr()


def case_update_sgd(wrap):
    """All that follows backward(): clipping, SGD with momentum, the scheduler and zero_grad."""
    return _update(wrap, functools.partial(torch.optim.SGD, lr=0.1, momentum=0.9))


def case_update_adamw_foreach(wrap):
    """The same with AdamW(foreach=True)."""
    return _update(wrap, functools.partial(torch.optim.AdamW, lr=0.01, foreach=True))


def case_adamw_step_alone(wrap):
    """Only AdamW's step is traced, and a scheduler changes its rate between calls."""
    model = _mlp()
    optimizer = torch.optim.AdamW(model.parameters(), lr=0.01)
    scheduler, f = torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, 10), wrap(lambda: optimizer.step())
    for x, y in _labelled():
        F.cross_entropy(model(x), y).backward()
        f()
        scheduler.step()
        optimizer.zero_grad()
    return model, optimizer.state_dict()


def case_grad_scaler(wrap):
    """GradScaler's unscale_, step and update; the third batch overflows and is skipped."""
    model, scaler = _mlp(), torch.amp.GradScaler("cpu", init_scale=8.0, growth_interval=2)
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1)

    def update():
        scaler.unscale_(optimizer)
        scaler.step(optimizer)
        scaler.update()
        optimizer.zero_grad()

    f = wrap(update)
    for index, (x, y) in enumerate(_labelled()):
        with torch.autocast("cpu", torch.float16):
            loss = F.cross_entropy(model(x), y)
        scaler.scale(loss * (float("inf") if index == 2 else 1)).backward()
        f()
    return model, scaler.state_dict()


# Autograd


def case_gradient_penalty(wrap):
    """WGAN-GP: autograd.grad with create_graph inside the loss."""
    critic = _mlp()

    def loss(x):
        x = x.detach().requires_grad_()
        (grad,) = torch.autograd.grad(critic(x).sum(), x, create_graph=True)
        return (grad.norm(dim=1) - 1).square().mean()

    return _fit(wrap(loss), critic, _xs(5, 4))


def case_double_backward_through_traced(wrap):
    """The same penalty taken outside, around a traced critic."""
    critic = _mlp()
    f = wrap(critic)
    return _fit(
        lambda x: torch.autograd.grad(f(x.requires_grad_()).sum(), x, create_graph=True)[0], critic, _xs(5, 4)
    )


def case_func_per_sample_gradients(wrap):
    """vmap(grad(loss)) over functional_call, as in DP-SGD."""
    model = _mlp()
    params = {n: p.detach() for n, p in model.named_parameters()}

    def loss(params, x, y):
        return F.cross_entropy(torch.func.functional_call(model, params, (x,)), y)

    f = wrap(lambda x, y: torch.func.vmap(torch.func.grad(loss), (None, 0, 0))(params, x, y))
    return [f(*batch) for batch in _labelled(2)]


def case_func_jvp(wrap):
    """A MeanFlow-style target from torch.func.jvp."""
    model = _mlp()

    def loss(x):
        u, du = torch.func.jvp(model, (x,), (torch.ones_like(x),))
        return u - du.detach()

    return _fit(wrap(loss), model, _xs(5, 4))


def case_tensor_hook(wrap):
    """register_hook clips the gradient of an activation."""
    model = _mlp()

    def fn(x):
        hidden = model[0](x)
        hidden.register_hook(lambda grad: grad.clamp(-1e-3, 1e-3))
        return model[2](hidden.tanh())

    return _fit(wrap(fn), model, _xs(5, 4))


def case_selective_checkpoint(wrap):
    """Selective activation checkpointing keeps the matrix products."""
    from torch.utils.checkpoint import checkpoint, create_selective_checkpoint_contexts

    model = _mlp()
    contexts = functools.partial(create_selective_checkpoint_contexts, [torch.ops.aten.addmm.default])
    return _fit(
        wrap(lambda x: checkpoint(model, x, use_reentrant=False, context_fn=contexts)), model, _xs(5, 4)
    )


# Layers and kinds of tensor


def case_flex_attention(wrap):
    """flex_attention with ALiBi and a causal block mask; forward only, as the CPU has no backward."""
    from torch.nn.attention.flex_attention import create_block_mask, flex_attention

    slopes = torch.rand(2)
    mask = create_block_mask(lambda b, h, q, k: q >= k, None, None, 8, 8, device="cpu")
    f = wrap(lambda x: flex_attention(x, x, x, lambda s, b, h, q, k: s + slopes[h] * (k - q), mask))
    return [f(*x) for x in _xs(1, 2, 8, 16)]


def case_nested_jagged(wrap):
    """A jagged batch goes through an MLP."""
    model = _mlp()
    batches = [
        (torch.nested.nested_tensor([torch.randn(n, 4) for n in sizes], layout=torch.jagged),)
        for sizes in ((2, 3), (4, 2))
    ]
    f = wrap(model)
    return _fit(lambda x: f(x).values(), model, batches)


def case_packed_sequence(wrap):
    """pack_padded_sequence, an LSTM and pad_packed_sequence."""
    from torch.nn.utils.rnn import pack_padded_sequence, pad_packed_sequence

    lstm = nn.LSTM(4, 3, batch_first=True, bidirectional=True)

    def fn(x, lengths):
        out, _ = lstm(pack_padded_sequence(x, lengths, batch_first=True, enforce_sorted=False))
        return pad_packed_sequence(out, batch_first=True)[0]

    return _fit(wrap(fn), lstm, [(torch.randn(3, 5, 4), torch.tensor(n)) for n in ([2, 5, 3], [4, 1, 2])])


def case_parametrizations(wrap):
    """weight_norm, spectral_norm and orthogonal, in their new and their hook-based forms."""
    from torch.nn.utils import parametrizations as P

    norms = P.weight_norm, P.spectral_norm, P.orthogonal, nn.utils.weight_norm, nn.utils.spectral_norm
    model = nn.Sequential(*(norm(nn.Linear(4, 4)) for norm in norms))
    return _fit(wrap(model), model, _xs(5, 4, n=3))


def case_torch_function_subclass(wrap):
    """A subclass whose __torch_function__ replaces one function."""

    class Smooth(torch.Tensor):
        @classmethod
        def __torch_function__(cls, func, types, args=(), kwargs=None):
            return super().__torch_function__(
                torch.sigmoid if func is torch.tanh else func, types, args, kwargs or {}
            )

    model = _mlp()
    f = wrap(model)
    return _fit(lambda x: f(x.as_subclass(Smooth)).as_subclass(torch.Tensor), model, _xs(5, 4))


def case_numpy_in_and_out(wrap):
    """An RL policy takes an observation array and gives an action array."""
    import numpy as np

    model = _mlp()

    @torch.no_grad()
    def act(observation):
        observation = np.clip(observation / 2, -1, 1)
        return model(torch.as_tensor(observation, dtype=torch.float32)).numpy()

    f = wrap(lambda observation: act(observation))
    return [f(np.random.randn(2, 4)) for _ in range(3)]


def case_tensor_parallel(wrap):
    """Column- and row-parallel linears with DTensor weights, on a fake group of one."""
    from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, parallelize_module

    with _fake_mesh(1) as mesh:
        model = parallelize_module(
            _mlp(), mesh, {"0": ColwiseParallel(), "2": RowwiseParallel()}, src_data_rank=None
        )
        f = wrap(model)
        return _fit(lambda x: f(x) + 0, model, _xs(5, 4))


def case_fsdp2_whole_model(wrap):
    """The model is sharded first and then traced whole, hooks included."""
    from torch.distributed.fsdp import fully_shard

    with _fake_mesh(1) as mesh:
        model = _mlp()
        for module in model[0], model:
            fully_shard(module, mesh=mesh)
        return _fit(wrap(model), model, _xs(5, 4))


def case_moe_loop_over_hit_experts(wrap):
    """Mixtral's routing: a loop over the experts that got a token."""
    gate, experts = nn.Linear(4, 4), nn.ModuleList(nn.Linear(4, 4) for _ in range(4))

    def fn(x):
        weights, chosen = gate(x).softmax(-1).topk(2)
        mask, out = F.one_hot(chosen, 4).permute(2, 1, 0), torch.zeros_like(x)
        for index in (mask.sum((-1, -2)) > 0).nonzero():
            slot, token = torch.where(mask[index[0]])
            out.index_add_(0, token, experts[index[0]](x[token]) * weights[token, slot, None])
        return out

    return _fit(wrap(fn), nn.ModuleList([gate, experts]), _xs(2, 4, n=3))


def case_loss_item_logging(wrap):
    """The loss is kept as a float, and printed every second step."""
    import io

    model, state, text = _mlp(), {"step": 0, "total": 0.0}, io.StringIO()

    def loss(x, y):
        value = F.cross_entropy(model(x), y)
        state["step"] += 1
        state["total"] += value.item()
        if state["step"] % 2 == 0:
            print(f"step {state['step']}: loss {value.item():.3f}")
        return value

    with contextlib.redirect_stdout(text):
        return _fit(wrap(loss), model, _labelled(5)), state, text.getvalue()
