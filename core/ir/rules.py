"""`OpRules`: what the graph passes must know of an operation, beyond what fake tensors show."""

from __future__ import annotations

import operator
from collections.abc import Callable
from typing import Any, Literal

import attrs


@attrs.frozen(kw_only=True)
class OpRules:
    """The rules of one operation. The defaults suit a pure function with an ordinary derivative.

    For compilers:
        stays_eager: no backend is given it.
        loses_its_check: it raises on some data, but its traced form does not.
        is_cast: how it rounds is what the program asks for, so the check allows it no error.
        scalar_form, draw: which of `tiers/varying_floats.py`'s and `tiers/random_draws.py`'s forms it has.

    For autograd:
        differentiable: which operands get a gradient. With "pairwise", each result sends one to its own.
        only_runs_its_body: a higher-order op whose results and gradients are those of its one subgraph.
        before_backward: it has its own backward. `before_backward(tracer, has_changes)` is called before a
            traced pass goes through it, and may refuse. `has_changes` is as for the function of that name.
        mutates_statistics: it updates running statistics without raising their version.
        two_backwards: some supported torch traces another formula than it runs. They agree until an operand
            is written. "unary" is only its forms with one result for each operand, unlike `max(a, b)`.

    For aliasing, strides and shapes:
        may_copy: its operand's strides decide whether it gives a copy or an alias.
        reads_storage: its result depends on where its operand lies in its storage.
        has_fresh_strides: the strides of its result do not follow those of its operands.
        is_dropout: when it is inactive it gives its operand.
        only_reads: it neither keeps nor aliases an operand that it does not write.
        has_varying_rank: its operands' values decide how many dimensions a result has.
    """

    stays_eager: bool = False
    loses_its_check: bool = False
    is_cast: bool = False
    scalar_form: Literal["sum", "last", "power", "product", "clamp"] | None = None
    draw: Literal["dropout", "attention", "uniform", "normal"] | None = None
    differentiable: Literal["all", "first", "pairwise"] = "all"
    only_runs_its_body: bool = False
    before_backward: Callable[..., None] | None = None
    mutates_statistics: bool = False
    two_backwards: Literal["always", "unary"] | None = None
    may_copy: bool = False
    reads_storage: bool = False
    has_fresh_strides: bool = False
    is_dropout: bool = False
    only_reads: bool = False
    has_varying_rank: bool = False


ORDINARY = OpRules()
# By the name of the function or method, without `_foreach_` and any underscores around it.
_BY_NAME = {
    name: rules
    for names, rules in {
        "add sub subtract": OpRules(scalar_form="sum", only_reads=True),
        "mul div truediv true_divide lerp lt le gt ge": OpRules(scalar_form="last", only_reads=True),
        "pow": OpRules(scalar_form="power", only_reads=True),
        "addcmul addcdiv": OpRules(scalar_form="product", only_reads=True),
        "neg sqrt rsqrt": OpRules(only_reads=True),
        "clamp clip": OpRules(scalar_form="clamp"),
        "dropout": OpRules(draw="dropout", is_dropout=True),
        "dropout1d dropout2d dropout3d alpha_dropout feature_dropout feature_alpha_dropout native_dropout": (
            OpRules(is_dropout=True)
        ),
        "scaled_dot_product_attention": OpRules(draw="attention"),
        "rand rand_like": OpRules(draw="uniform"),
        "randn randn_like": OpRules(draw="normal"),
        "type half bfloat16 float double copy": OpRules(is_cast=True),
        "type_as": OpRules(is_cast=True, differentiable="first"),
        "to": OpRules(is_cast=True, differentiable="first", may_copy=True),
        "view_as expand_as": OpRules(differentiable="first"),
        "reshape_as": OpRules(differentiable="first", may_copy=True),
        "reshape flatten ravel": OpRules(may_copy=True),
        "contiguous": OpRules(may_copy=True, has_fresh_strides=True),
        "linear mm bmm addmm embedding layer_norm": OpRules(has_fresh_strides=True),
        "broadcast_tensors meshgrid atleast_1d atleast_2d atleast_3d": OpRules(differentiable="pairwise"),
        "batch_norm native_batch_norm cudnn_batch_norm miopen_batch_norm": (OpRules(mutates_statistics=True)),
        "as_strided as_strided_copy as_strided_scatter": OpRules(stays_eager=True, reads_storage=True),
        "resize": OpRules(reads_storage=True),
        "storage_offset requires_grad": OpRules(stays_eager=True),
        "max min median nanmedian": OpRules(two_backwards="unary"),
        "prod cumprod linalg_vander log_sigmoid log_sigmoid_forward multilabel_soft_margin_loss": OpRules(
            two_backwards="always"
        ),
        "linalg_lstsq": OpRules(has_varying_rank=True),
        "one_hot": OpRules(loses_its_check=True),
        # Each is one kernel already, which a compiler would unroll or cannot take.
        "lstm gru rnn_tanh rnn_relu fused_sgd fused_adam fused_adamw fused_adagrad": OpRules(
            stays_eager=True
        ),
        "tag_activation_checkpoint": OpRules(only_runs_its_body=True),
    }.items()
    for name in names.split()
}
_AUGMENTED = {
    operator.iadd: "add",
    operator.isub: "sub",
    operator.imul: "mul",
    operator.itruediv: "div",
}


def name_of(target: Any) -> str:
    """The name of a node's target, without the overload of an ATen operator."""
    return str(getattr(target, "__name__", target)).partition(".")[0]


def rules_for(target: Any) -> OpRules:
    name = name_of(target)
    if name.startswith("i"):
        name = next((plain for function, plain in _AUGMENTED.items() if function is target), name)
    return _BY_NAME.get(name.removeprefix("_foreach").strip("_"), ORDINARY)
