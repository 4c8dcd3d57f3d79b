"""Models of RNN layers, padding, packing and `tensor_split` that keep sequence lengths symbolic.

torch's fake kernels go through the steps one by one, so they would specialise on the length.
"""

from __future__ import annotations

import functools
from typing import Any

import torch
from torch.nn import functional

from ...core import _torch
from ...core import plugin_api as api
from . import function_modes
from .operators import operation

table = api.ModelTable()
_CHECK = _torch.check  # Looked up now, since a polyfill calls it.
_LOOP = torch.ops.higher_order.while_loop
_UNSORTED = (
    "`lengths` array must be sorted in decreasing order when `enforce_sorted` is True. You can pass "
    "`enforce_sorted=False` to pack_padded_sequence and/or pack_sequence to sidestep this requirement if "
    "you do not need ONNX exportability."
)


def _present(batch_sizes: torch.Tensor, count: int) -> torch.Tensor:
    """A bool mask of shape (steps, count): whether each packed sequence has an element at each time step."""
    return torch.arange(count, device="cpu") < batch_sizes[:, None]


def _padded_together(
    sequences: Any, batch_first: bool = False, padding_value: float = 0.0, padding_side: str = "right"
) -> Any:
    longest = functools.reduce(torch.sym_max, [rows.shape[0] for rows in sequences])
    first, count = sequences[0], len(sequences)
    batch = first.new_full(
        [count, longest, *first.shape[1:]] if batch_first else [longest, count, *first.shape[1:]],
        float(padding_value),
    )
    for place, rows in enumerate(sequences):
        start = longest - rows.shape[0] if padding_side == "left" else 0
        batch.select(0 if batch_first else 1, place).narrow(0, start, rows.shape[0]).copy_(rows)
    return batch


_plain_pad_sequence = operation(_torch.pad_sequence, "pad_sequence")


@table.model(_torch.pad_sequence)
def _pad_sequence(t: api.Tracer, sequences: api.Variable, /, *args: api.Variable) -> api.Variable:
    """The model of `pad_sequence`. For `capture` and `export`, plain operations pad symbolic lengths.

    torch's kernel would specialise on them.
    """
    items = api.unpack(t, sequences) if sequences.cls in (list, tuple) and not api.is_eager(t) else []
    shapes = [api.tensor_info(t, item).shape if api.is_tensor(item) else () for item in items]
    is_usual = all(shapes) and all(api.to_python(t, side) in ("left", "right") for side in args[2:])
    if is_usual and any(api.is_symbolic(shape[0]) for shape in shapes):
        return api.call(t, _padded_together, sequences, *args)
    return _plain_pad_sequence(t, sequences, *args)


def _sliced_at(input: torch.Tensor, indices: torch.Tensor, dim: int = 0) -> tuple[torch.Tensor, ...]:
    ends, before = [None, *indices.tolist(), None], (slice(None),) * range(input.dim())[dim]
    return tuple(input[*before, start:stop] for start, stop in zip(ends, ends[1:]))


def _tensor_split(plain: Any, t: api.Tracer, /, *args: api.Variable, **kwargs: api.Variable) -> Any:
    """The model of `tensor_split`. For `capture` and `export`, a tensor of indices becomes slices.

    torch's kernel reads the data of that tensor, and a fake tensor has none.
    """
    others = dict(kwargs)
    given = [*args, *filter(None, [others.pop("tensor_indices_or_sections", None)])]
    info = api.tensor_info(t, given[1]) if len(given) > 1 and api.is_tensor(given[1]) else None
    if info and len(info.shape) == 1 and info.dtype is torch.int64 and not api.is_eager(t):
        return api.call(t, _sliced_at, *given, **others)
    return plain(t, *args, **kwargs)


for _split, _is_method in (torch.tensor_split, False), (torch.Tensor.tensor_split, True):
    table.add(_split, functools.partial(_tensor_split, operation(_split, "tensor_split", _is_method)))


@table.polyfill(_torch.pack_padded)
def _pack(input: torch.Tensor, lengths: torch.Tensor, batch_first: bool) -> Any:
    steps = input.transpose(0, 1) if batch_first else input
    is_usual = steps.dim() >= 2 and steps.numel() and lengths.dtype is torch.int64 and lengths.is_cpu
    if not is_usual or lengths.shape != steps.shape[1:2]:
        api.refuse("A sequence is packed that is empty, or does not fit its lengths.")
    if lengths[-1] <= 0:
        text = (
            "Length of all samples has to be greater than 0, but found an element in 'lengths' that is <= 0"
        )
        raise RuntimeError(text)
    if (lengths[1:] > lengths[:-1]).any():
        raise RuntimeError(_UNSORTED)
    longest = int(lengths[0])
    if not 1 <= longest <= steps.shape[0]:
        api.refuse("A sequence is packed with a length beyond its end.")
        raise AssertionError  # A branch that ends so is a check: only a call that takes it is refused.
    present = torch.arange(steps.shape[0], device="cpu")[:, None] < lengths
    return steps[present.to(steps.device)], present.sum(1).index_select(
        0, torch.arange(longest, device="cpu")
    )


@table.polyfill(_torch.pad_packed)
def _pad(data: Any, batch_sizes: Any, batch_first: bool, padding_value: float, total_length: int) -> Any:
    count, steps = int(batch_sizes[0]), batch_sizes.shape[0]
    if total_length < steps:
        api.refuse("A packed sequence is padded to less than its length.")
        raise AssertionError
    padded = data.new_full((total_length, count, *data.shape[1:]), padding_value)
    present = _present(batch_sizes, count)
    padded = padded.index_put(present.to(data.device).nonzero(as_tuple=True), data)
    return padded.transpose(0, 1) if batch_first else padded, present.sum(0)


def _lstm_step(given: torch.Tensor, own: torch.Tensor, hidden: Any, cell: Any) -> Any:
    enter, keep, new, show = (given + own).chunk(4, 1)
    cell = keep.sigmoid() * cell + enter.sigmoid() * new.tanh()
    return show.sigmoid() * cell.tanh(), cell


def _gru_step(given: torch.Tensor, own: torch.Tensor, hidden: Any) -> Any:
    (reset, keep, new), (own_reset, own_keep, own_new) = given.chunk(3, 1), own.chunk(3, 1)
    new = (new + (reset + own_reset).sigmoid() * own_new).tanh()
    return (new + (keep + own_keep).sigmoid() * (hidden - new),)


def _direction(
    step: Any, x: Any, present: Any, state: Any, weights: Any, has_biases: bool, reverse: bool
) -> Any:
    biases, projections = (weights[2:4], weights[4:]) if has_biases else ((None, None), weights[2:])
    given, length = functional.linear(x, weights[0], biases[0]), x.shape[0]

    def round_(done: Any, output: Any, *old: Any) -> Any:
        place = (length - 1 - done if reverse else done)[None]
        new = step(given.index_select(0, place)[0], functional.linear(old[0], weights[1], biases[1]), *old)
        for projection in projections:
            new = functional.linear(new[0], projection), new[1]
        if present is not None:
            new = [torch.where(present.index_select(0, place).t(), *pair) for pair in zip(new, old)]
        return done + 1, output.index_copy(0, place, new[0][None]), *new

    # If the batch size depends on the data, this gives `x` and the state one symbol for it.
    state = [part.index_select(0, torch.arange(x.shape[1], device=x.device)) for part in state]
    start = x.new_zeros((), dtype=torch.int64), x.new_zeros((length, *state[0].shape)), *state
    return _LOOP(lambda done, *rest: done < length, round_, start, ())[1:]


def _by_steps(step: Any, x: Any, present: Any, hx: Any, params: Any, *settings: Any) -> Any:
    has_biases, layers, dropout, train, bidirectional = settings
    states, ways, finals = _each(hx), 1 + bidirectional, []
    each = len(params) // (layers * ways)
    for layer in range(layers):
        x, outputs = functional.dropout(x, dropout, train) if layer else x, []
        for index in range(layer * ways, (layer + 1) * ways):
            state, weights = [part[index] for part in states], params[index * each : (index + 1) * each]
            output, *final = _direction(step, x, present, state, weights, has_biases, index % ways == 1)
            outputs.append(output)
            finals.append(final)
        x = torch.cat(outputs, 2)
    return x, *map(torch.stack, zip(*finals))


def _dense_by_steps(kind: str, is_contiguous: bool, x: Any, *rest: Any) -> Any:
    batch_first = rest[-1]
    output, *finals = _by_steps(_STEPS[kind], x.transpose(0, 1) if batch_first else x, None, *rest[:-1])
    output = output.transpose(0, 1) if batch_first else output
    return output.contiguous() if is_contiguous else output, *finals


def _packed_by_steps(kind: str, data: Any, batch_sizes: Any, hx: Any, *rest: Any) -> Any:
    present = _present(batch_sizes, _each(hx)[0].shape[1]).to(data.device)
    places = present.nonzero(as_tuple=True)
    x = data.new_zeros((*present.shape, data.shape[1])).index_put(places, data)
    output, *finals = _by_steps(_STEPS[kind], x, present, hx, *rest)
    _CHECK(places[0].shape[0] == data.shape[0])
    return output[places], *finals


def _on_two_steps(layer: Any, is_packed: bool, x: Any, *rest: Any) -> Any:
    """Call the RNN function `layer` on an unpacked sequence of two steps, to infer its results' metadata."""
    if is_packed:
        hx = [part.new_zeros((part.shape[0], 2, part.shape[2])) + part.sum() for part in _each(rest[1])]
        short = x.new_zeros((2, 2, x.shape[1])) + x.sum()
        return layer(short, hx if layer is torch.lstm else hx[0], *rest[2:], False)
    shape = (x.shape[0], 2, x.shape[2]) if rest[-1] else (2, *x.shape[1:])
    return layer(x.new_zeros(shape) + x.sum(), *rest)


def _each(hx: Any) -> Any:
    return hx if isinstance(hx, tuple | list) else (hx,)


_STEPS = {
    "lstm": _lstm_step,
    "gru": _gru_step,
    "rnn_tanh": lambda given, own, hidden: ((given + own).tanh(),),
    "rnn_relu": lambda given, own, hidden: ((given + own).relu(),),
}


def _add_layer(layer: Any) -> None:
    plain = operation(layer, layer.__name__)

    def for_compiler(
        is_packed: bool, is_contiguous: bool, t: api.Tracer, *args: Any
    ) -> list[api.Variable] | None:
        given = [api.make_tuple(arg) if isinstance(arg, tuple | list) else arg for arg in args]
        if is_packed:
            return api.unpack(t, api.call(t, _packed_by_steps, layer.__name__, *given))
        if not api.is_eager(t):
            return api.unpack(t, api.call(t, _dense_by_steps, layer.__name__, is_contiguous, *given))
        api.to_python(t, api.tensor_info(t, args[0]).shape[args[-1]])  # A compiler unrolls the steps.
        return None

    @table.model(layer)
    def model(t: api.Tracer, /, *args: api.Variable, **kwargs: api.Variable) -> api.Variable:
        if len(args) != 9 or kwargs or not api.is_tensor(args[0]) or function_modes.are_active(t):
            return plain(t, *args, **kwargs)
        shape, is_packed = api.tensor_info(t, args[0]).shape, args[3].cls is not bool
        axis = 0 if is_packed else int(api.to_python(t, args[-1]))
        if not is_packed and (len(shape) != 3 or not api.is_symbolic(shape[axis])):
            return plain(t, *args)
        trial = api.as_callable(t, lambda t: api.call(t, _on_two_steps, layer, is_packed, *args))
        sample = api.speculate_subgraph(t, trial, name=layer.__name__)
        output, *finals = sample.outputs
        states = api.unpack(t, api.call(t, _each, args[1 + is_packed]))
        like = [
            api.tensor_like(
                t, output, [*shape[:-1], api.tensor_info(t, output).shape[-1]], path_dependent=True
            ),
            *[api.tensor_like(t, new, api.tensor_info(t, old).shape) for new, old in zip(finals, states)],
        ]
        is_contiguous = api.tensor_info(t, api.tensor_like(t, output, path_dependent=False)).is_contiguous
        return api.call_opaque(
            t,
            layer,
            args,
            returns=api.make_tuple(like),
            random=sample.is_random,
            for_compiler=functools.partial(for_compiler, is_packed, is_contiguous),
        )


for _name in _STEPS:
    _add_layer(getattr(torch, _name))
