"""NumPy beside tensors, against plain Python."""

import numpy as np
import oracle
import pytest
import torch
import treetrace


def shifted(a, x):
    a += 1
    a[0] = x.numpy()[1]
    return a, a.sum()


def through_views(a, x):
    y = x * 2
    view = y.numpy().T
    view[0] *= 3
    torch.from_numpy(a)[1] = 7
    return y, a[1] + view[:, 0].max()


def written_tensor(a, x):
    before = x.numpy()
    total = before.sum()
    x.add_(1)
    return total, before.sum(), before


def decided(a, x):
    return x + 1 if a.mean() > 0 else x - 1, int(np.argmax(a)), float(a[0, 0]), f"{a[0, 1]:.2f}"


def into_output(a, x):
    np.multiply(a, 2, out=a)
    np.add.at(a, [0, 0], 1)
    a.sort()
    return torch.as_tensor(a).float() + x


CAPTURED = {
    "clip": lambda a, x: torch.as_tensor(np.clip(a / 2, -1, 1), dtype=torch.float32).tanh().numpy(),
    "dtypes": lambda a, x: (x.numpy() * a, x.int().numpy() / 2, x.numpy().sum(), a.astype("int8") + 1),
    "scalars": lambda a, x: (x * a.std(), 2.0 * a.max() + 1, torch.tensor(x.numpy().min()), a.max().item()),
    "several": lambda a, x: (np.split(a, 3, axis=1), np.linalg.svd(a)[1], np.stack([a, a]), a.tolist()),
    "rows": lambda a, x: [row * 2 for row in a] + [len(a), a.shape, a.dtype, isinstance(a * 2, np.ndarray)],
    "copies": lambda a, x: (torch.tensor(a), torch.Tensor(a), torch.LongTensor(a * 9), x.new_tensor(a)),
    "operators": lambda a, x: (x + a, x * a[0], x[(a[0] > 0).astype("int64")], x[int(a[0, 0] > 0)]),
    "identity": lambda a, x: (np.asarray(a) is a, a.T is a, np.asarray(x), np.array(x, dtype="float16")),
    "items": lambda a, x: np.mean([x.sum().item(), x.max().item()]) + np.arange(3) * a,
    "reversed": lambda a, x: torch.from_numpy(a[::-1].copy()) + torch.from_numpy(np.where(a > 0, a, 0)),
    "a view leaves": lambda a, x: (a[1], a[:, ::2]),
    "forced": lambda a, x: (x * torch.ones(3, requires_grad=True)).numpy(force=True),
    **{fn.__name__: fn for fn in (shifted, through_views, written_tensor, decided, into_output)},
}
REFUSABLE = {
    "mask": lambda a, x: a[a > 0],
    "unique": lambda a, x: np.unique(x.numpy().round()),
    "as a size": lambda a, x: np.zeros(int(abs(a).sum())),
    "as a length": lambda a, x: np.arange(np.argmax(a), 7),
    "eigenvalues": lambda a, x: np.linalg.eigvals(a[:, :2]),
    "other promotion": lambda a, x: x * (a * 9).astype("int64"),
    "into a constant": lambda a, x: np.add(a, 1, out=np.zeros((2, 3))),
    "backwards": lambda a, x: x + x.numpy()[::-1],
    "base": lambda a, x: a.T.base is a,
    "real part": lambda a, x: setattr(x.numpy(), "real", 2),
    "kind of iterator": lambda a, x: type(iter(x.numpy())).__name__,
    "dtypes of scalars": lambda a, x: (
        torch.tensor(np.int32(3)),
        torch.as_tensor([a.sum()]),
        x.int() * np.True_,
    ),
    "as a key": lambda a, x: {a.sum(): 1},
    "rounded": lambda a, x: (round(a.sum()), max(a[0, 0], a[0, 1]), a.sum() ** 2, sum(a[0]), abs(a[0, 0])),
}


def scenario_of(program):
    def scenario(wrap):
        fn, seen = wrap(program), []
        for _ in range(4):
            a, x = np.random.randn(2, 3), torch.randn(2, 3)
            seen.append((fn(a, x), a, x))
        return seen

    return scenario


@pytest.mark.parametrize("name", CAPTURED)
def test_arrays_whose_data_varies(name):
    oracle.check(scenario_of(CAPTURED[name]), max_captures=2)


@pytest.mark.parametrize("name", REFUSABLE)
def test_what_cannot_be_exact_is_refused(name):
    oracle.check(scenario_of(REFUSABLE[name]), refusable=True)


@pytest.mark.parametrize("name", [*CAPTURED, *REFUSABLE])
def test_under_a_compiler_numpy_is_a_break(name):
    scenario = scenario_of({**CAPTURED, **REFUSABLE}[name])
    got = oracle.seeded(scenario, lambda fn: treetrace.compile(fn, backend="aot_eager"))
    oracle.assert_same(oracle.seeded(scenario, lambda fn: fn), got)


@pytest.mark.parametrize("backend", ["eager", "aot_eager"])
def test_an_array_enters_and_leaves_on_shared_memory(backend):
    def scenario(wrap):
        fn = wrap(lambda a: ((y := torch.from_numpy(a) * 2), y.numpy()))
        results = [fn(np.random.randn(3)) for _ in range(3)]
        for tensor, _ in results:
            tensor.add_(1)
        return results

    oracle.check(scenario, backend=backend)


def test_a_read_only_view_stays_so():
    assert not treetrace.trace(lambda a: a.diagonal())(np.eye(2)).flags.writeable


@pytest.mark.parametrize(
    "program",
    [
        lambda a, x: x.requires_grad_().numpy(),
        lambda a, x: x.bfloat16().numpy(),
        lambda a, x: torch.sin(a),
        lambda a, x: a[int(x.abs().sum()) + 2],
    ],
)
def test_errors_are_those_of_plain_python(program):
    def scenario(wrap):
        with pytest.raises((RuntimeError, TypeError, IndexError)) as raised:
            wrap(program)(np.ones((2, 3)), torch.ones(2, 3))
        return raised.value

    oracle.check(scenario, refusable=True)


def test_the_base_of_a_view_keeps_its_identity():
    oracle.check(lambda wrap: wrap(lambda: (whole := np.zeros(3))[1:].base is whole)(), refusable=True)


def test_an_iterator_over_an_array_knows_its_length():
    oracle.check(lambda wrap: wrap(lambda x: iter(x.numpy()).__length_hint__())(torch.ones(2)))
