"""Corners where a trace has differed from plain Python: failed graphs, joins, kernels, autograd."""

import functools
import gc
import io
import logging
import threading
import warnings
import weakref
from collections import deque

import numpy as np
import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.checkpoint import checkpoint

T = torch.tensor


def outcome(f, *args):
    """The result, or the exception's class and text."""
    try:
        return f(*args)
    except Exception as error:
        return type(error).__name__, str(error)[:50]


def case_check_fails_at_the_first_batch_size(wrap):
    """Batch 8, then 3, then 8 with a NaN: the program's assert must arrive, not CheckFailed."""

    def fn(x):
        b, t, c = x.shape
        y = x.reshape(b * t, c).softmax(-1)
        assert not y.isnan().any(), "nan"
        return y * 2

    f = wrap(fn)
    return [outcome(f, x) for x in (torch.ones(8, 2, 3), torch.ones(3, 2, 3), torch.ones(8, 2, 3) / 0)]


def case_effects_after_the_failed_line_do_not_happen(wrap):
    """The same sizes with an IndexError: "done" is not logged."""
    log = []

    def fn(x, i):
        log.append("start")
        y = x.reshape(x.shape[0] * 2)[i]
        log.append("done")
        return y + 1

    f = wrap(fn)
    return [outcome(f, torch.ones(n, 2), T([i])) for n, i in ((4, 0), (5, 0), (4, 99))], log


def refusable_two_kinds_of_error(wrap):
    """Which exception is raised depends on a second tensor value."""

    def fn(x):
        if not x.isfinite().all():
            if x.isnan().any():
                raise ValueError("NaN")
            raise OverflowError("inf")
        return x

    f = wrap(fn)
    return outcome(f, T([float("nan")])), outcome(f, T([float("inf")]))


def refusable_finally_unfreezes(wrap):
    """A `finally` that restores requires_grad runs when a check fails."""
    model = nn.Linear(3, 1)

    def fn(x):
        model.requires_grad_(False)
        try:
            assert x.sum() > 0
        finally:
            model.requires_grad_(True)

    return outcome(wrap(fn), -torch.ones(3)), model.weight.requires_grad


def refusable_generator_is_closed_when_the_graph_fails(wrap):
    """The failing line is under no handler, but a suspended generator's `finally` is due."""
    log = []

    def batches(x):
        try:
            yield x
        finally:
            log.append("closed")

    def fn(x):
        for batch in batches(x):
            y = torch.multinomial(batch, 1)
        return y

    return outcome(wrap(fn), -torch.ones(3)), log


def refusable_grad_mode_stays_as_the_failed_call_left_it(wrap):
    """No `with`, so plain Python leaves gradients off."""

    def fn(x, i):
        torch.set_grad_enabled(False)
        y = x[i]
        torch.set_grad_enabled(True)
        return y

    with torch.enable_grad():
        return outcome(wrap(fn), torch.ones(3), T([9])), torch.is_grad_enabled()


def case_traced_block_under_checkpoint(wrap):
    """The first call of a traced function is made inside a non-reentrant checkpoint."""
    x = torch.ones(3, 13, requires_grad=True)
    checkpoint(wrap(lambda v: v.sin()), x, use_reentrant=False).sum().backward()
    return x.grad


def refusable_nonlocal_written_in_a_loop(wrap):
    """A helper adds to a nonlocal in every round."""

    def fn(x):
        total = torch.zeros(())

        def add(v):
            nonlocal total
            total = total + v

        while x.sum() > 1:
            x = x / 2
            add(x.sum())
        return total

    return wrap(fn)(T([16.0]))


def case_length_after_a_test_of_it(wrap):
    """A no-op conversion where len(y) == 3 must not fix len(y) for the other side."""

    def fn(x):
        y = x[x > 0]
        total = y.contiguous().sum() if len(y) == 3 else y.sum()
        return total / len(y)

    return wrap(fn)(T([-1.0, -2.0, 6.0]))


def refusable_grad_of_a_chosen_parameter(wrap):
    """`.grad` of the parameter that a branch picks."""
    a, b = nn.Parameter(torch.ones(2)), nn.Parameter(torch.ones(2))
    a.grad, b.grad = T([1.0, 2.0]), T([3.0, 4.0])
    return wrap(lambda x: (a if x.sum() > 0 else b).grad)(torch.ones(1))


def refusable_attribute_of_a_chosen_tensor(wrap):
    """Its Python attributes and class."""
    a, b = nn.Parameter(torch.ones(2)), nn.Parameter(torch.ones(2))
    a.scale, b.scale = 2, 3

    def fn(x):
        p = a if x.sum() > 0 else b
        return getattr(p, "scale", 1), isinstance(p, nn.Parameter), p.is_leaf

    return wrap(fn)(torch.ones(1))


def case_detached_on_one_side(wrap):
    """`detach_` in the side not taken."""

    def fn(x):
        y = x * 2
        if x.sum() < 0:
            y.detach_()
        return y.requires_grad

    return wrap(fn)(torch.ones(2, requires_grad=True))


def refusable_one_tensor_under_two_names(wrap):
    """Two joined results are one object on one side."""

    def fn(x):
        if x.sum() > 0:
            k = v = x * 2
        else:
            k, v = x * 3, x * 4
        return k is v

    return wrap(fn)(torch.ones(2))


def refusable_deques_of_two_lengths(wrap):
    """The join ignores maxlen."""

    def fn(x):
        window = deque([x], 1) if x.sum() < 0 else deque([x * 2], 3)
        window.append(x)
        return len(window)

    return wrap(fn)(torch.ones(2))


def case_ceiling_division_of_a_size(wrap):
    """-(n // -k) is the usual ceiling division."""
    f = wrap(lambda x: torch.zeros(-(len(x) // 2 // -4)))
    return [f(torch.ones(n)) for n in (16, 12, 9)]


def case_view_after_batch_norm_of_a_transpose(wrap):
    """The real result is contiguous, so `view` works."""
    norm = nn.BatchNorm1d(3)
    return outcome(wrap(lambda x: norm(x.transpose(1, 2)).view(2, -1)), torch.randn(2, 4, 3))


def case_contiguous_copy_after_roll(wrap):
    """The real result is channels-last, so `contiguous` copies."""

    def fn(x):
        rolled = x.roll(1, 1)
        rolled.contiguous().add_(1)
        return rolled

    return wrap(fn)(torch.zeros(2, 4, 3, 3).contiguous(memory_format=torch.channels_last))


def case_attention_layout_follows_the_kernel(wrap):
    """An outer sdpa_kernel changes the strides, and is neither guarded nor in the memo's key."""
    from torch.nn.attention import SDPBackend, sdpa_kernel

    def fn(x):
        q = x.transpose(1, 2)
        return F.scaled_dot_product_attention(q, q, q).transpose(1, 2).is_contiguous()

    f, x = wrap(fn), torch.randn(2, 3, 4, 8)
    results = [f(x) for _ in range(4)]
    with sdpa_kernel(SDPBackend.MATH):
        return results, f(x)


def case_pinv_dtype_under_autocast(wrap):
    """The dtype that Python sees."""
    with torch.autocast("cpu"):
        return wrap(lambda x: torch.linalg.pinv(x).dtype)(torch.eye(3))


def refusable_catch_warnings_around_an_operation(wrap):
    """The program silences a torch warning; the caller runs with warnings as errors."""

    def fn(x):
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")
            return F.softmax(x)

    with warnings.catch_warnings():
        warnings.simplefilter("error")
        return outcome(wrap(fn), torch.ones(3))


def refusable_log_extra_is_formatted_at_once(wrap):
    """A tensor in `extra` is written afterwards."""
    text, logger = io.StringIO(), logging.Logger("extra")
    logger.addHandler(logging.StreamHandler(text))
    logger.handlers[0].setFormatter(logging.Formatter("%(value)s"))

    def fn(x):
        logger.warning("", extra={"value": x})
        x.add_(1)

    wrap(fn)(torch.ones(1))
    return text.getvalue()


def case_parameter_subclass_calls_super(wrap):
    """A quantised-style parameter scales itself in `float`."""

    class Scaled(nn.Parameter):
        def float(self):
            return super().float() * 0.5

    weight = Scaled(torch.ones(2, dtype=torch.half), requires_grad=False)
    return wrap(lambda x: x * weight.float())(torch.ones(2))


def case_global_forward_hook_runs_once(wrap):
    """A global hook sees the module, and not its wrapper too."""
    seen = []
    handle = nn.modules.module.register_module_forward_hook(
        lambda m, args, out: seen.append(type(m).__name__)
    )
    try:
        wrap(nn.ReLU())(torch.ones(2))
    finally:
        handle.remove()
    return seen


def refusable_tensor_writes_into_its_array(wrap):
    """from_numpy shares memory with an array made in the call."""

    def fn(x):
        array = np.zeros(3, dtype="float32")
        torch.from_numpy(array).add_(x)
        return array

    return wrap(fn)(torch.ones(3))


def case_name_of_grad_fn(wrap):
    """A debugging print of the node's class."""
    return wrap(lambda x: type((x * 2).grad_fn).__name__)(torch.ones(2, requires_grad=True))


def case_view_follows_requires_grad_of_its_base(wrap):
    """The base is made to require grad after the view was taken."""

    def fn(x):
        head = x[:1]
        x.requires_grad_()
        return head.requires_grad

    return wrap(fn)(torch.ones(3))


def case_dropout_of_zero_is_its_input(wrap):
    """A rate that has become symbolic reaches 0."""
    f = wrap(lambda x, p: F.dropout(x, p) is x)
    return [f(torch.ones(3), p) for p in (0.5, 0.25, 0.0)]


def refusable_root_of_a_negative_item(wrap):
    """The power is complex."""
    return wrap(lambda x: (x * x.sum().item() ** 0.5).dtype)(-torch.ones(2))


def case_keyword_named_from(wrap):
    """uniform_'s own argument names; the second call raises SyntaxError."""
    f = wrap(lambda x: x.uniform_(**{"from": 0, "to": 2}))
    return [outcome(f, torch.ones(2)) for _ in range(2)]


def refusable_many_rounds_that_may_break(wrap):
    """`for ...: if converged: break` raises RecursionError when the graph runs."""

    def fn(x):
        for _ in range(220):
            if x.sum() > 1e9:
                break
            x = x + 1
        return x

    return wrap(fn)(torch.ones(2))


def case_dropped_cache_is_freed(wrap):
    """After warm-up, `model.cache = None` frees the tensor."""

    class Model(nn.Module):
        def forward(self, x):
            return x + self.cache

    model = Model()
    model.cache = torch.ones(2)
    f = wrap(model)
    for _ in range(4):
        f(torch.ones(2))
    cache, model.cache = weakref.ref(model.cache), None
    gc.collect()
    return cache() is None


def case_warning_is_shown_once(wrap):
    """Each recapture clears the record of what was shown."""

    def fn(x):
        warnings.warn("deprecated")
        return x.cumsum(0)

    f = wrap(fn)
    with warnings.catch_warnings(record=True) as shown:
        warnings.simplefilter("default")
        for rank in 1, 2, 3:
            f(torch.ones([11] * rank))
    return len(shown)


def refusable_random_custom_op_on_constants(wrap):
    """Its value is read with .item(), and frozen into the capture."""

    @torch.library.custom_op("stress_found::noise", mutates_args=())
    def noise(x: torch.Tensor) -> torch.Tensor:
        return x + torch.rand(())

    noise.register_fake(torch.empty_like)
    f = wrap(lambda: noise(torch.zeros(())).item())
    return f(), f()


def case_break_before_a_short_return(wrap):
    """A statement and then `break`, before a bare `return x`, is refused as a return."""

    def fn(x):
        while x.sum() > 0.1:
            x = x / 2
            if x[0] < 0.2:
                x = x + 1
                break
        return x

    return wrap(fn)(torch.ones(3))


def case_index_with_an_item(wrap):
    """x[i], where i was read from a tensor."""
    return wrap(lambda x: x[x.argmax().item()])(T([1.0, 3.0, 2.0]))


def case_clip_grad_norm(wrap):
    """The usual line before an optimizer's step."""
    model = nn.Linear(3, 3)
    model(torch.ones(3)).sum().backward()
    return wrap(lambda: nn.utils.clip_grad_norm_(model.parameters(), 0.5))(), model.weight.grad


def case_return_inside_no_grad(wrap):
    """An early return on a value, inside `with`."""

    def fn(x):
        with torch.no_grad():
            if x.sum() > 0:
                return x * 2
            x = x + 1
        return x

    return wrap(fn)(torch.ones(2))


def refusable_numpy_learning_rate(wrap):
    """An np.float64 never becomes symbolic: TooManyCaptures at step 64."""
    f = wrap(lambda x, rate: x * rate)
    return [f(torch.ones(1), 0.1 * np.cos(step / 100)) for step in range(70)]


def case_arange_from_a_changing_float(wrap):
    """Three trial floats agree on the size, so a fourth gives GraphFailed and no recapture."""
    f = wrap(lambda start: torch.arange(start, 1.0))
    return [f(start) for start in (0.5, 0.25, -3.0)]


def case_numpy_finfo_gives_the_limits_of_a_dtype(wrap):
    """`numpy.finfo` works on a constant, as `numpy.iinfo` and `torch.finfo` do."""

    def fn(x):
        return x.clamp(min=float(np.finfo(np.float32).eps)).log()

    return wrap(fn)(torch.tensor([0.0, 2.0]))


def case_thread_local_has_a_dict(wrap):
    """The attributes of a thread-local can be read through its `__dict__`."""
    state = threading.local()
    state.gain = 3

    def fn(x):
        return x * state.__dict__.get("gain", 1)

    return wrap(fn)(torch.ones(2))


def case_thread_local_dict_is_not_reported_missing(wrap):
    """Code that probes for `__dict__` takes the same path as in plain Python."""
    state = threading.local()
    state.gain = 3

    def fn(x):
        return x * getattr(state, "__dict__", {}).get("gain", 1)

    return wrap(fn)(torch.ones(2))


def refusable_vmap_of_an_in_place_operation_returns_its_argument(wrap):
    """A mapped function that returns its input, written in place, hands back the very same tensor."""

    def fn(rows):
        return torch.vmap(lambda row: row.mul_(2))(rows) is rows

    return wrap(fn)(torch.ones(3, 2))


def refusable_dim_order_of_run_time_strides(wrap):
    """`dim_order` follows strides that come from data, or is refused. It does not guess."""

    def fn(x, steps):
        rows, columns = steps.tolist()
        return x.as_strided((3, 3), (rows, columns)).dim_order()

    f = wrap(fn)
    return f(torch.arange(16.0), torch.tensor([3, 1])), f(torch.arange(16.0), torch.tensor([1, 3]))


def refusable_numpy_error_state(wrap):
    """A NumPy call on constants still depends on `errstate`."""

    def fn(x):
        try:
            return x * float(np.log(0.0))
        except FloatingPointError:
            return x * 7

    f, results = wrap(fn), []
    for divide in "ignore", "raise":
        with np.errstate(divide=divide):
            results.append(f(torch.ones(2)))
    return results


def refusable_cached_function_in_the_side_not_taken(wrap):
    """Its cache stays empty."""
    double = functools.lru_cache(lambda n: n * 2)
    f = wrap(lambda x: x * double(3) if x.sum() < 0 else x)
    return f(torch.ones(2)), f(torch.ones(2)), double.cache_info().misses


def refusable_large_split_at_positions_in_a_tensor(wrap):
    """Fake tensors fail here, and that is not the program's error."""

    def fn(x, positions):
        try:
            return torch.tensor_split(x, positions)[0]
        except RuntimeError:
            return None

    return wrap(fn)(torch.ones(1).expand(2**24 + 2), T([1, 3]))


def case_empty_dict_is_filled_after_warm_up(wrap):
    """From CPython 3.12, torch's dict version misses `update` on an empty dict."""
    model = nn.Identity()
    model.options = {}
    f = wrap(lambda x: x * model.options.get("scale", 1))
    results = [f(torch.ones(1)) for _ in range(6)]
    model.options.update(scale=5)
    return results, f(torch.ones(1))


SHAPE = 2, 3


def case_star_of_a_global(wrap):
    """CPython 3.14 folds the call's empty slot into the load of the global."""
    return wrap(lambda x: x.view(*SHAPE))(torch.ones(6))


def case_function_has_its_own_jvp(wrap):
    """A straight-through estimator under forward-mode differentiation."""

    class Round(torch.autograd.Function):
        @staticmethod
        def forward(ctx, x):
            return x.round()

        @staticmethod
        def jvp(ctx, tangent):
            return tangent.clone()

    forward_ad = torch.autograd.forward_ad
    with forward_ad.dual_level():
        dual = forward_ad.make_dual(torch.randn(3), torch.ones(3))
        return forward_ad.unpack_dual(wrap(lambda x: Round.apply(x) * 2)(dual)).tangent


def case_generic_alias_is_called(wrap):
    """`dict[str, int]()` is a dict."""
    return wrap(lambda x: x + len(dict[str, int](a=1)))(torch.ones(1))


def case_builtins_compare_tensors(wrap):
    """`min`, `max` and `in` branch on the values."""
    f = wrap(lambda x, n: (x * min(max(x.sum(), 0), 1), n in [1, 6]))
    return [f(torch.full((2,), value), T(n)) for value, n in ((-1.0, 1), (0.25, 2), (3.0, 6))]


def _on_an_array(wrap, fn):
    array = np.arange(4.0)
    result = wrap(fn)(array)
    array[-1] = 9
    return result, array


def refusable_write_through_a_view_of_an_outside_array(wrap):
    return _on_an_array(wrap, lambda a: torch.from_numpy(a[1:]).add_(1))


def refusable_view_of_an_outside_array_leaves(wrap):
    return _on_an_array(wrap, lambda a: a[1:])


def refusable_ufunc_writes_an_outside_array(wrap):
    return _on_an_array(wrap, lambda a: (np.add.at(a, [0, 0], 1), a.resize((2, 2))))


def case_asarray_gives_the_array_itself(wrap):
    return _on_an_array(wrap, lambda a: np.asarray(a) is a)


def case_fields_of_an_array_are_guarded(wrap):
    f = wrap(lambda a: int(a["a"][0]))
    return [f(np.array([(1, 2)], dtype=[(name, "i4") for name in names])) for names in ("ab", "ba")]


def refusable_strides_of_an_array(wrap):
    return wrap(lambda: torch.from_numpy(np.arange(8.0)[::2]).stride())()


def case_history_is_whole_after_a_failure(wrap):
    def fn(matrix, x):
        y = x * 2
        w = y * 3
        try:
            return torch.linalg.inv(matrix) + w
        except RuntimeError:
            return y, w

    y, w = wrap(fn)(torch.zeros(2, 2), torch.ones(1, requires_grad=True))
    return torch.autograd.grad(w.sum(), y)
