"""Tensor metadata that a memoised shape-inference cache would get wrong.

Metadata is read INSIDE the traced function: a graph run on real tensors has the right
dtypes and strides by itself, so only what the tracer believed about them can be wrong.
"""

import torch
import torch.nn.functional as F
from torch import nn


def case_promotion_with_python_scalars(wrap):
    """One operation on one tensor has a different dtype for True, 1, 1.0 and 1j."""
    f = wrap(lambda x: [(x * k).dtype for k in (True, 1, 1.0, 1j)])
    return [f(torch.ones(2, dtype=d)) for d in (torch.bool, torch.uint8, torch.float16, torch.float64)]


def case_promotion_with_zero_dim_tensors(wrap):
    """A 0-d tensor promotes only across kinds; a one-element 1-d tensor always does."""

    def fn(x, k):
        return (x + k).dtype, (x + k[None]).dtype, (x.sum() + k).dtype, x + k

    f = wrap(fn)
    pairs = [(torch.float16, torch.float64), (torch.int32, torch.int64), (torch.int32, torch.float64)]
    return [f(torch.ones(2, dtype=a), torch.tensor(2, dtype=b)) for a, b in pairs]


def case_factory_dtype_follows_the_value(wrap):
    """full, tensor and arange infer their dtype from the Python type of equal values."""

    def fn(x):
        made = [torch.full((2,), k) for k in (1, 1.0, True)]
        made += [torch.tensor([k]) for k in (0, 0.0, False)]
        made += [torch.arange(k) for k in (2, 2.0)] + [x.new_full((2,), 1.0)]
        return made, [t.dtype for t in made]

    f = wrap(fn)
    return f(torch.ones(1)), f(torch.ones(1, dtype=torch.int16))


def case_division_and_reduction_dtypes(wrap):
    """Keyword arguments and integer inputs change the dtype of div, sum and cumsum."""

    def fn(x):
        results = [
            x / 2,
            x // 2,
            x.div(2, rounding_mode="floor"),
            x.div(2, rounding_mode=None),
            x.sum(),
            x.sum(dtype=torch.float64),
            x.cumsum(0),
            (x > 0).sum(),
            x**2,
            x**2.0,
        ]
        return results, [t.dtype for t in results]

    f = wrap(fn)
    return f(torch.tensor([-3, 4], dtype=torch.int8)), f(torch.tensor([-3.0, 4.0]))


def case_in_place_operator_keeps_dtype_and_identity(wrap):
    """`x += y` keeps x's dtype and object, where `x + y` promotes."""

    def fn(x, y):
        alias, promoted = x, x + y
        x += y
        return x.dtype, promoted.dtype, x is alias, x.mul_(2) is alias

    f, x = wrap(fn), torch.ones(2, dtype=torch.float16)
    return f(x, torch.ones(2)), f(x, torch.ones(2).double()), x


def case_autocast_region_inside_the_function(wrap):
    """The same matmul has another dtype inside an autocast block, and not after it."""

    def fn(x):
        before = x @ x
        with torch.autocast("cpu", dtype=torch.bfloat16):
            inside = x @ x
            with torch.autocast("cpu", enabled=False):
                nested = x @ x
        return [(t, t.dtype) for t in (before, inside, nested, x @ x)]

    f = wrap(fn)
    return f(torch.ones(2, 2)), f(torch.eye(2))


def case_in_place_operation_spreads_requires_grad(wrap):
    """Writing a grad-requiring value into a view makes its base require grad."""

    def fn(x):
        buffer = torch.zeros(2, 2)
        before = buffer.requires_grad
        buffer[0].add_(x)
        return before, buffer.requires_grad, (buffer * 2).requires_grad, buffer

    f = wrap(fn)
    return f(torch.ones(2)), f(torch.ones(2, requires_grad=True))


def case_pointwise_results_keep_the_input_layout(wrap):
    """Pointwise results, clones and *_like follow the strides of their first input."""

    def fn(x, y):
        results = [
            x + y,
            y + x,
            x.sin(),
            x.clone(),
            torch.zeros_like(x),
            x.new_zeros(x.shape),
            x.clone(memory_format=torch.contiguous_format),
            x.double(),
        ]
        return [t.stride() for t in results]

    f, y = wrap(fn), torch.ones(2, 3)
    return f(torch.ones(2, 3), y), f(torch.ones(3, 2).t(), y), f(torch.ones(2, 6)[:, ::2], y)


def case_channels_last_through_a_conv_block(wrap):
    """Convolution, normalisation, pooling and cat propagate channels_last."""
    layers = [nn.Conv2d(3, 4, 3), nn.BatchNorm2d(4).eval(), nn.MaxPool2d(2), nn.Upsample(scale_factor=2)]

    def fn(x):
        strides = []
        for layer in layers:
            x = layer(x)
            strides.append(x.stride())
        return x, strides, torch.cat([x, x], 1).is_contiguous(memory_format=torch.channels_last)

    f, x = wrap(fn), torch.randn(2, 3, 6, 6)
    return f(x), f(x.contiguous(memory_format=torch.channels_last))


def case_linear_algebra_results_are_column_major(wrap):
    """inv, cholesky and qr return the strides that LAPACK gives them."""

    def fn(a):
        results = [torch.linalg.inv(a), torch.linalg.cholesky(a), *torch.linalg.qr(a)]
        return results, [t.stride() for t in results]

    f = wrap(fn)
    return f(torch.eye(3) + 1), f(torch.eye(2).repeat(2, 1, 1) + 1)


def case_reshape_is_a_view_or_a_copy(wrap):
    """A write through reshape() reaches the input only when no copy was needed."""

    def fn(x):
        flat = x.reshape(-1)
        flat[0] = 100
        return x.sum(), flat._base is None, flat.stride()

    f, a, b = wrap(fn), torch.ones(2, 3), torch.ones(3, 2).t()
    return f(a), f(b), a, b


def case_no_op_conversions_return_the_same_object(wrap):
    """to, float, contiguous and as_tensor return self when there is nothing to do."""

    def fn(x):
        results = [
            x.to(torch.float32),
            x.float(),
            x.to("cpu"),
            x.contiguous(),
            x.type_as(x),
            torch.as_tensor(x),
            x.to(torch.float32, copy=True),
            x.view_as(x),
            x.detach(),
            x[:],
        ]
        return [t is x for t in results]

    f = wrap(fn)
    return f(torch.ones(2, 2)), f(torch.ones(2, 2).double()), f(torch.ones(2, 2).t())


def case_repeated_operations_give_distinct_tensors(wrap):
    """Two identical operations give two tensors, so changing one leaves the other."""

    def fn(x):
        a, b = x + 1, x + 1
        a.unsqueeze_(0).mul_(5)
        c = x + 1
        return a, b, c, a is b, b is c, a.shape, b.shape, c.shape

    f = wrap(fn)
    return f(torch.ones(2)), f(torch.arange(2.0))


def case_in_place_metadata_change_is_seen_by_every_name(wrap):
    """unsqueeze_ and t_ change all references to a tensor, but not its earlier views."""

    def fn(x):
        y = x * 2
        held, view, before = [y], y[:], y.shape
        y.t_().unsqueeze_(0)
        return before, held[0].shape, held[0].stride(), view.shape, (held[0] + 1).shape, y

    f = wrap(fn)
    return f(torch.ones(2, 3)), f(torch.arange(6.0).view(2, 3)), f(torch.ones(1, 4))


def case_in_place_metadata_change_of_an_argument(wrap):
    """Transposing an argument in place changes what the next call receives."""

    def fn(x):
        rows = x.shape[0]
        x.t_()
        return x.sum(1) * rows, x.shape

    f, x = wrap(fn), torch.arange(6.0).view(2, 3)
    return [f(x) for _ in range(3)], x


def case_caller_reshapes_a_captured_tensor_in_place(wrap):
    """The same captured tensor object has another shape after the caller's unsqueeze_."""
    table = torch.arange(3.0)
    f = wrap(lambda x: x * table.sum() / table.shape[0])
    first = f(torch.ones(2))
    table.unsqueeze_(0)
    return first, f(torch.ones(2))


def case_resize_in_place(wrap):
    """resize_ and resize_as_ change the shape seen afterwards."""

    def fn(x):
        y, z = x.clone(), x.new_empty(0)
        y.resize_(2, 2)
        z.resize_as_(x).fill_(len(y))
        return y, z, y.shape, z.numel()

    f = wrap(fn)
    return f(torch.arange(6.0)), f(torch.arange(5.0))


def case_out_argument_is_resized(wrap):
    """An empty out= tensor takes the shape of the result."""

    def fn(x):
        values, indices = torch.empty(0), torch.empty(0, dtype=torch.long)
        torch.max(x, 0, out=(values, indices))
        return values * len(values), indices, indices.shape

    f = wrap(fn)
    return f(torch.randn(2, 3)), f(torch.randn(2, 3)), f(torch.randn(2, 4))


def case_number_of_pieces_depends_on_size(wrap):
    """split, chunk and unbind return as many tensors as the size dictates."""

    def fn(x):
        groups = x.split(2), x.chunk(4), x.unbind(), x.tensor_split(3)
        return groups, [[piece.numel() for piece in group] for group in groups]

    f = wrap(fn)
    return [f(torch.arange(float(n))) for n in (4, 5, 6, 1, 4)]


def case_equal_indices_of_different_types(wrap):
    """x[1], x[True], x[[1]] and x[(1,)] are different operations."""

    def fn(x):
        results = [x[1], x[True], x[0], x[False], x[[1]], x[(1,)], x[[0, 1]], x[(0, 1)], x[None]]
        return results, [t.shape for t in results]

    f = wrap(fn)
    return f(torch.arange(6.0).view(2, 3)), f(torch.arange(8.0).view(2, 2, 2))


def case_slices_clamp_and_step(wrap):
    """Each slice has its own length, with negative and out-of-range bounds."""

    def fn(x, n):
        results = [x[:n], x[n:], x[-n:], x[:: n + 1], x[n:100], x[3:n], x[..., n:n]]
        return results, [len(t) for t in results]

    f = wrap(fn)
    return [f(torch.arange(5.0), n) for n in (2, 0, 4, 7, 3)]


def case_matmul_rank_rules(wrap):
    """The rank of a matmul depends on the ranks of both operands."""

    def fn(v, m):
        results = [v @ v, m @ v, v @ m, m @ m, m[None] @ v, m @ m.expand(4, -1, -1)]
        return results, [t.shape for t in results]

    f = wrap(fn)
    return f(torch.arange(2.0), torch.eye(2)), f(torch.arange(3.0), torch.ones(3, 3))


def case_keyword_arguments_change_the_shape(wrap):
    """Calls that differ only in a keyword, or in which keyword holds a value, differ in shape."""

    def fn(x, w):
        results = [
            x.sum(1),
            x.sum(1, keepdim=True),
            x.sum((0, 1)),
            x.flatten(start_dim=1),
            x.flatten(end_dim=1),
            F.conv1d(x, w, stride=2),
            F.conv1d(x, w, padding=2),
            F.conv1d(x, w, dilation=2),
            F.max_pool1d(x, 2),
            F.max_pool1d(x, 2, ceil_mode=True),
        ]
        return [t.shape for t in results]

    f = wrap(fn)
    return f(torch.ones(2, 3, 7), torch.ones(4, 3, 2)), f(torch.ones(1, 3, 8), torch.ones(4, 3, 3))


def case_sequence_length_varies(wrap):
    """Masks, positions and padding follow the length of each call's input."""

    def fn(x):
        length, width = x.shape
        mask = torch.ones(length, length).tril() == 0
        scores = (x @ x.T / width**0.5).masked_fill(mask, float("-inf")).softmax(-1)
        padded = F.pad(scores @ x + torch.arange(length)[:, None], (0, 0, 0, -length % 4))
        return padded.view(-1, 4, width), padded.shape[0] // 4

    f = wrap(fn)
    return [f(torch.randn(length, 2)) for length in (3, 4, 5, 8, 9, 1, 3)]


def case_two_sizes_were_equal_by_coincidence(wrap):
    """Dimensions that happened to be equal at capture time later differ."""
    f = wrap(lambda a, b: (a[:, None] * b).reshape(len(b), len(a)) + (a.shape == b.shape))
    return [f(torch.arange(float(m)), torch.arange(float(n))) for m, n in [(2, 2), (3, 3), (3, 4), (4, 3)]]


def case_torch_size_behaves_as_a_tuple(wrap):
    """torch.Size slices, concatenates, hashes and is returned as a torch.Size."""

    def fn(x):
        shape = x.shape[:-1] + (1, x.size(-1))
        return x.view(shape), shape, x.shape[1:].numel(), {(2, 3): "known"}.get(x.shape), str(x.shape)

    f = wrap(fn)
    return f(torch.ones(2, 3)), f(torch.ones(3, 2)), f(torch.ones(2, 3, 4))


def case_complex_and_reinterpreting_views(wrap):
    """Complex views and view(dtype) change dtype and shape together."""

    def fn(x):
        z = torch.view_as_complex(x)
        results = [z, z.abs(), z.conj().resolve_conj(), z.real, torch.fft.rfft(x), x.view(torch.int16)]
        return results, [(t.dtype, t.shape) for t in results], z.conj().is_conj()

    f = wrap(fn)
    return f(torch.ones(3, 2)), f(torch.ones(3, 2).double())


def case_recurrent_layer_returns_nested_state(wrap):
    """An LSTM's output and (h, c) state have shapes that follow the batch."""
    lstm = nn.LSTM(2, 3, batch_first=True, bidirectional=True)

    def fn(x):
        out, (h, c) = lstm(x)
        return out, h, out.shape, c.shape

    f = wrap(fn)
    return f(torch.randn(2, 4, 2)), f(torch.randn(1, 5, 2)), f(torch.randn(4, 2))


def case_shape_error_is_caught(wrap):
    """A broadcasting error is a RuntimeError that the function can catch."""

    def fn(a, b):
        try:
            return a + b
        except RuntimeError:
            return a + b.t()

    f, a = wrap(fn), torch.ones(2, 3)
    return f(a, torch.ones(2, 3)), f(a, torch.arange(6.0).view(3, 2)), f(a, torch.zeros(3, 2))


def case_index_error_is_caught(wrap):
    """An out-of-range index or dimension raises IndexError, not RuntimeError."""

    def fn(x, i, dim):
        try:
            return x[i].sum(dim)
        except IndexError:
            return -x

    f = wrap(fn)
    return [f(torch.ones(2, 3), i, dim) for i, dim in [(1, 0), (2, 0), (1, 1), (-2, -1)]]


def case_shape_error_reaches_the_caller(wrap):
    """A wrong feature size raises RuntimeError, and the function still works afterwards."""
    f, out = wrap(nn.Linear(3, 2)), []
    for width in (3, 4, 3):
        try:
            out.append(f(torch.ones(1, width)))
        except RuntimeError:
            out.append("failed")
    return out


def refusable_data_dependent_error_is_caught(wrap):
    """A Cholesky factorisation that fails on its data takes the except branch."""

    def fn(a):
        try:
            return torch.linalg.cholesky(a)
        except torch.linalg.LinAlgError:
            return torch.linalg.cholesky(a + 5 * torch.eye(2))

    f = wrap(fn)
    return f(torch.eye(2)), f(-torch.eye(2))


def case_item_is_read_on_every_call(wrap):
    """item() gives this call's Python number."""

    def fn(x):
        peak = x.max().item()
        return x / peak, peak, isinstance(peak, float)

    f = wrap(fn)
    return [f(torch.tensor(values)) for values in ([1.0, 2.0], [8.0, 4.0], [1, 5])]


def case_tolist_gives_split_sizes(wrap):
    """Lengths read from a tensor decide the shapes of the pieces."""
    f = wrap(lambda x, lengths: [piece.sum() for piece in x.split(lengths.tolist())])
    return [f(torch.arange(5.0), torch.tensor(lengths)) for lengths in ([2, 3], [4, 1], [0, 5])]


def case_nonzero_and_unique_lengths(wrap):
    """Two data-dependent operations on equal-shaped inputs have their own lengths."""
    f = wrap(lambda a, b: (len(a.nonzero()), len(b.nonzero()), a.unique().numel(), b.bincount()))
    a, b = torch.tensor([0, 0, 3]), torch.tensor([1, 2, 4])
    return f(a, b), f(b, a)


def case_tensor_value_used_as_a_size(wrap):
    """A 0-d tensor used as a slice bound or a size is read on each call."""

    def fn(x, n):
        return x[:n], x[:n].shape[0], torch.arange(n).shape[0]

    f = wrap(fn)
    return [f(torch.arange(5.0), torch.tensor(n)) for n in (2, 4, 0)]


def case_one_hot_infers_its_width(wrap):
    """one_hot without num_classes has a width that depends on the data."""
    f = wrap(lambda labels: F.one_hot(labels).shape[-1] * labels)
    return f(torch.tensor([0, 2])), f(torch.tensor([5, 1]))


def case_literal_tensor_is_changed_before_item(wrap):
    """A tensor made from a literal stops being a known constant once data is added to it."""

    def fn(x):
        total = torch.tensor([1.0])
        total[:].add_(x.sum())
        return x * total.item()

    f = wrap(fn)
    return f(torch.ones(2)), f(torch.ones(2) * 3)


def case_tensor_equality_as_a_python_bool(wrap):
    """torch.equal, allclose and `in` depend on the data."""
    f = wrap(lambda a, b: (torch.equal(a, b), torch.allclose(a, b), 1.0 in b))
    return f(torch.ones(2), torch.ones(2)), f(torch.ones(2), torch.zeros(2))


def case_sparse_layout(wrap):
    """A sparse tensor is not mistaken for a dense one of the same shape and dtype."""
    f = wrap(lambda x: ((x * 2).is_sparse, (x * 2).to_dense()))
    return f(torch.eye(2)), f(torch.eye(2).to_sparse())


def case_dropout_under_a_value_branch_keeps_its_mask(wrap):
    """The gradient of a branch chosen by value uses the mask that its forward drew."""

    def fn(x):
        if x.sum() > 0:
            return torch.nn.functional.dropout(x, 0.5)
        return x * 3

    x = torch.ones(32, requires_grad=True)
    out = wrap(fn)(x)
    out.sum().backward()
    return out, x.grad


def case_weight_of_the_branch_not_taken_gets_no_gradient(wrap):
    """A weight used only on the side that did not run keeps `grad is None`."""
    used, unused = (torch.ones(2, requires_grad=True) for _ in range(2))

    def fn(x):
        return x * used if x.sum() > 0 else x * unused

    wrap(fn)(torch.ones(2)).sum().backward()
    return used.grad, unused.grad


def case_value_loop_that_never_runs_passes_the_gradient_through(wrap):
    """A loop on a tensor's value that makes no round leaves the gradient at one."""

    def fn(x):
        while x.abs().max() > 1:
            x = x / 2
        return x * 1

    f, grads = wrap(fn), []
    for start in (0.5, 4.0):
        x = torch.full((2,), start, requires_grad=True)
        f(x).sum().backward()
        grads.append(x.grad)
    return grads
