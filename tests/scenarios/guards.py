"""Everything whose change must invalidate a cached capture."""

import builtins
import collections
import contextvars
import os
import types

import numpy
import torch
from torch import nn

REBOUND_SCALE = REBOUND_BIAS = REBOUND_ACTIVATION = None


def case_shape_and_rank(wrap):
    """A different size or rank takes a different branch."""

    def fn(x):
        return x.sum(-1) / x.shape[-1] if x.ndim > 1 else x * len(x)

    f = wrap(fn)
    return [f(torch.ones(shape)) for shape in [(2,), (3,), (2, 3), (3, 2), (1,), (2,)]]


def case_dtype(wrap):
    """A different dtype changes the constants derived from it."""

    def fn(x):
        info = torch.finfo(x.dtype) if x.is_floating_point() else torch.iinfo(x.dtype)
        return x + torch.ones(2, dtype=x.dtype), info.bits

    f = wrap(fn)
    return [f(torch.ones(2, dtype=d)) for d in (torch.float32, torch.float16, torch.int8, torch.float32)]


def case_stride(wrap):
    """The same shape with other strides is another input."""
    f = wrap(lambda x: (x * 2 if x.is_contiguous() else x * 3, x.stride()))
    square = torch.arange(4.0).view(2, 2)
    return f(square), f(square.t()), f(torch.ones(2).expand(2, 2)), f(square)


def case_device(wrap):
    """A meta tensor does not reuse the capture made for a CPU tensor."""
    f = wrap(lambda x: (x + torch.ones(2, device=x.device), x.device.type))
    results = [f(torch.ones(2, device=device)) for device in ("cpu", "meta", "cpu")]
    return [(y.device.type, name) for y, name in results]


def case_parameter_versus_tensor(wrap):
    """A Parameter and a plain tensor with equal metadata are told apart."""
    f = wrap(lambda x: x * 2 if isinstance(x, nn.Parameter) else x * 3)
    return f(torch.ones(2, requires_grad=True)), f(nn.Parameter(torch.ones(2)))


def case_python_attribute_on_a_tensor(wrap):
    """An attribute that the user hung on a tensor is read on each call."""
    f, x = wrap(lambda x: x * getattr(x, "lr_scale", 1)), torch.ones(2)
    out = [f(x)]
    for scale in (2, 3):
        x.lr_scale = scale
        out.append(f(x))
    return out, f(torch.ones(2))


def case_grad_mode(wrap):
    """The caller's no_grad reaches both branches and results."""
    f = wrap(lambda x: x * (2 if torch.is_grad_enabled() else 3))
    x = torch.ones(2, requires_grad=True)
    first = f(x)
    with torch.no_grad():
        second = f(x)
    return first, second, f(x)


def case_default_dtype(wrap):
    """set_default_dtype changes factories and integer division."""
    f = wrap(lambda n: (torch.ones(2), n / 2, (n * 1.5).dtype))
    n = torch.arange(2)
    first = f(n)
    torch.set_default_dtype(torch.float64)
    try:
        second = f(n)
    finally:
        torch.set_default_dtype(torch.float32)
    return first, second, f(n)


def case_equal_constants_nested_in_a_tuple(wrap):
    """(1,), (1.0,) and (True,) in a cell are equal but are different constants."""
    values = (1,)
    f, out = wrap(lambda x: x + values[0]), []
    for values in ((1,), (1.0,), (True,)):
        out.append(f(torch.tensor([True, False])))
    return out


def case_nan(wrap):
    """NaN matches another NaN and no number, however often it is passed."""
    f = wrap(lambda x, v: x * 0 if v != v else x * v)
    return [f(torch.ones(2), float(v)) for v in ["nan"] * 70 + ["inf", "2", "nan"]]


def case_optional_argument_changes_type(wrap):
    """One argument is None, a number, a tensor and a list in turn."""

    def fn(x, bias=None):
        if bias is None:
            return x * 2
        return x + (bias[0] if isinstance(bias, list) else bias)

    f, x = wrap(fn), torch.ones(2)
    return f(x), f(x, 0), f(x, torch.arange(2.0)), f(x, [x * 5]), f(x, bias=None)


def case_numpy_scalar_and_array_arguments(wrap):
    """NumPy values are read afresh, including an array changed in place."""
    f = wrap(lambda x, k, array: x * k + torch.from_numpy(array))
    x, array = torch.ones(2), numpy.zeros(2, dtype=numpy.float32)
    first = f(x, numpy.float64(2), array)
    array[0] = 7
    return first, f(x, numpy.float64(2), array), f(x, numpy.float64(3), array)


def case_dict_key_order(wrap):
    """Equal dicts with different key order iterate differently."""
    f = wrap(lambda parts: (torch.cat(list(parts.values())), next(iter(parts))))
    a, b = torch.zeros(1), torch.ones(1)
    return f({"a": a, "b": b}), f({"b": b, "a": a})


def case_ordered_dict_reordered_in_place(wrap):
    """move_to_end on a captured OrderedDict changes the order of its steps."""
    steps = collections.OrderedDict(double=lambda x: x * 2, bump=lambda x: x + 1)

    def fn(x):
        for step in steps.values():
            x = step(x)
        return x

    f = wrap(fn)
    first = f(torch.ones(2))
    steps.move_to_end("double")
    return first, f(torch.ones(2))


def case_key_and_member_were_absent(wrap):
    """A failed dict lookup or set membership test is a dependency too."""
    options, flags = {"other": 0}, {"other"}
    f = wrap(lambda x: x * options.get("scale", 1) + ("bias" in flags))
    out = [f(torch.ones(2))]
    options["scale"] = options.pop("other") + 4
    out.append(f(torch.ones(2)))
    flags ^= {"other", "bias"}
    return out, f(torch.ones(2))


def case_list_length_and_type(wrap):
    """A list that grew, shrank or became a tuple is another input."""
    f = wrap(lambda items: (items[-1] * 2, items[:1]))
    items = [torch.ones(2)]
    out = [f(items)]
    items.append(torch.zeros(2))
    out += [f(items), f(tuple(items))]
    del items[0]
    return out, f(items)


def case_two_tensor_arguments_alias(wrap):
    """Passing one tensor twice differs from passing two, in either order of calls."""

    def fn(a, b):
        a.add_(1)
        return a * b, a is b

    f, g = wrap(fn), wrap(lambda a, b: a - b)
    x, y = torch.ones(2), torch.ones(2)
    return f(x, y), f(x, x), f(y, x), g(x, x), g(x, y)


def case_two_list_arguments_become_aliases(wrap):
    """A capture made for two lists is not used when both are the same list."""

    def fn(x, a, b):
        a.append(1)
        return x * len(b)

    f, x, shared = wrap(fn), torch.ones(2), [0]
    return f(x, [0], [0]), f(x, shared, shared), shared


def case_two_list_arguments_stop_being_aliases(wrap):
    """A capture made for one list passed twice is not used for two lists."""

    def fn(x, a, b):
        a.append(1)
        return x * len(b)

    f, x, shared, a, b = wrap(fn), torch.ones(2), [0], [0], [0]
    return f(x, shared, shared), f(x, a, b), shared, a, b


def case_argument_becomes_alias_of_captured_object(wrap):
    """A write through an argument is seen through a closure when they are one object."""

    class Box:
        scale = 1

    captured = Box()

    def fn(x, box):
        box.scale = 5
        return x * captured.scale

    f = wrap(fn)
    return f(torch.ones(2), Box()), f(torch.ones(2), captured)


def case_sentinel_identity(wrap):
    """An `is` test against a sentinel depends on which object was passed."""
    missing = object()
    f = wrap(lambda x, value: x * 2 if value is missing else x * 3)
    return [f(torch.ones(2), value) for value in (object(), missing, object())]


def case_rebound_global(wrap):
    """A global number, tensor or function read by a callee is rebound."""
    global REBOUND_SCALE, REBOUND_BIAS, REBOUND_ACTIVATION

    def helper(x):
        return REBOUND_ACTIVATION(x * REBOUND_SCALE + REBOUND_BIAS)

    f, x = wrap(lambda x: helper(x)), torch.ones(2)
    REBOUND_SCALE, REBOUND_BIAS, REBOUND_ACTIVATION = 2, torch.zeros(2), torch.sin
    try:
        out = [f(x)]
        REBOUND_SCALE = 3
        out.append(f(x))
        REBOUND_BIAS = torch.ones(2)
        out.append(f(x))
        REBOUND_ACTIVATION = torch.cos
        return out, f(x)
    finally:
        REBOUND_SCALE = REBOUND_BIAS = REBOUND_ACTIVATION = None


def case_rebound_cell(wrap):
    """A closure's number and tensor are rebound, and the tensor is changed in place."""
    scale, bias = 2, torch.zeros(2)
    f, x = wrap(lambda x: x * scale + bias), torch.ones(2)
    out = [f(x)]
    scale = 3
    out.append(f(x))
    bias = torch.ones(2)
    out.append(f(x))
    bias.mul_(10)
    return out, f(x)


def case_one_code_object_with_different_globals(wrap):
    """Two functions that share code but not globals read their own globals."""
    code = compile("lambda x: x * SCALE", "<template>", "eval")
    callees = [eval(code, {"SCALE": scale}) for scale in (2, 3)]
    f = wrap(lambda x, g: g(x))
    return [f(torch.ones(2), g) for g in callees]


def case_monkey_patched_method(wrap):
    """A method replaced on its class is picked up."""

    class Model:
        def step(self, x):
            return x + 1

    model = Model()
    f = wrap(lambda x: model.step(x))
    first = f(torch.ones(2))
    Model.step = lambda self, x: x * 10
    return first, f(torch.ones(2))


def case_monkey_patched_torch_function(wrap):
    """Patching torch.nn.functional.relu reaches an nn.ReLU that was already captured."""
    layer, x = nn.ReLU(), torch.tensor([-1.0, 1.0])
    f, original = wrap(lambda x: layer(x)), nn.functional.relu
    first = f(x)
    nn.functional.relu = lambda x, inplace=False: x * 5
    try:
        second = f(x)
    finally:
        nn.functional.relu = original
    return first, second, f(x)


def case_changed_defaults(wrap):
    """A callee's __defaults__ and __kwdefaults__ are read on each call."""

    def helper(x, scale=2, *, shift=0):
        return x * scale + shift

    f = wrap(lambda x: helper(x))
    out = [f(torch.ones(2))]
    helper.__defaults__ = (3,)
    out.append(f(torch.ones(2)))
    helper.__kwdefaults__["shift"] = 10
    return out, f(torch.ones(2))


def case_changed_code(wrap):
    """Swapping __code__ of a callee or of the traced function, as autoreload does, is seen."""

    def helper(x):
        return x + 1

    def fn(x):
        return helper(x) * 2

    f = wrap(fn)
    out = [f(torch.ones(2))]
    helper.__code__ = (lambda x: x + 100).__code__
    out.append(f(torch.ones(2)))
    fn.__code__ = (lambda x: -helper(x)).__code__
    return out, f(torch.ones(2))


def case_class_attribute_changes_along_the_mro(wrap):
    """An inherited attribute changes on the base, then is overridden on the subclass."""

    class Base:
        scale = 2

    class Child(Base):
        pass

    f, obj = wrap(lambda x, obj: x * obj.scale), Child()
    out = [f(torch.ones(2), obj)]
    Base.scale = 3
    out.append(f(torch.ones(2), obj))
    Child.scale = 4
    return out, f(torch.ones(2), obj)


def case_instance_attribute_shadows_the_class(wrap):
    """An instance attribute starts, then stops, hiding a class attribute and a method."""

    class Model:
        scale = 2

        def step(self, x):
            return x + 1

    f, model = wrap(lambda x, m: m.step(x) * m.scale), Model()
    out = [f(torch.ones(2), model)]
    model.scale = 5
    out.append(f(torch.ones(2), model))
    model.step = lambda x: -x
    out.append(f(torch.ones(2), model))
    vars(model).clear()
    return out, f(torch.ones(2), model)


def case_attribute_appears(wrap):
    """An attribute whose absence was caught as AttributeError later exists."""

    def fn(x, config):
        try:
            x = x * config.scale
        except AttributeError:
            x = -x
        return x + hasattr(config, "bias")

    f, config = wrap(fn), types.SimpleNamespace()
    out = [f(torch.ones(2), config)]
    config.scale = 4
    out.append(f(torch.ones(2), config))
    config.bias = None
    return out, f(torch.ones(2), config)


def case_class_of_an_instance_is_reassigned(wrap):
    """Assigning __class__ changes which methods the same object has."""

    class Add:
        def step(self, x):
            return x + 3

    class Mul:
        def step(self, x):
            return x * 3

    obj = Add()
    f = wrap(lambda x: obj.step(x))
    first = f(torch.ones(2))
    obj.__class__ = Mul
    return first, f(torch.ones(2))


def case_builtin_shadowed_by_a_new_global(wrap):
    """A global defined after the capture hides the builtin of that name."""
    f = wrap(lambda x: x * abs(-2))
    first = f(torch.ones(2))
    globals()["abs"] = lambda value: 100
    try:
        second = f(torch.ones(2))
    finally:
        del globals()["abs"]
    return first, second, f(torch.ones(2))


def case_name_rebound_in_builtins(wrap):
    """A name installed in the builtins module, as gettext does, is rebound."""
    f, out = wrap(lambda x: x * INSTALLED_SCALE), []  # noqa: F821
    try:
        for builtins.INSTALLED_SCALE in (2, 3):
            out.append(f(torch.ones(2)))
    finally:
        del builtins.INSTALLED_SCALE
    return out


def case_submodule_swapped_appended_and_reconfigured(wrap):
    """A container's children and their settings may change between calls."""
    model = nn.Sequential(nn.Linear(2, 2), nn.Tanh())
    f, x = wrap(model), torch.randn(3, 2)
    out = [f(x)]
    model[0] = nn.Linear(2, 2)
    out.append(f(x))
    model[1] = nn.Sigmoid()
    out.append(f(x))
    model.append(nn.Softmax(dim=0))
    out.append(f(x))
    model[2].dim = 1
    return out, f(x)


def case_forward_replaced_on_an_instance(wrap):
    """Assigning module.forward on one child, as adapters do, is noticed."""
    model = nn.Sequential(nn.Identity(), nn.Tanh())
    f = wrap(model)
    first = f(torch.ones(2))
    model[0].forward = lambda x: -x
    return first, f(torch.ones(2))


def case_global_forward_hook_added_and_removed(wrap):
    """A hook registered for all modules after the capture runs, until it is removed."""
    layer, x = nn.Linear(2, 2), torch.ones(2)
    f = wrap(lambda x: layer(x))
    first = f(x)
    with nn.modules.module.register_module_forward_hook(lambda module, args, y: y + 10):
        second = f(x)
    return first, second, f(x)


def case_environment_variable(wrap):
    """os.environ is read on each call: unset, set, changed, unset."""
    f = wrap(lambda x: x * int(os.environ.get("SCENARIO_SCALE", "1")))
    out = [f(torch.ones(2))]
    try:
        for os.environ["SCENARIO_SCALE"] in ("2", "3"):
            out.append(f(torch.ones(2)))
    finally:
        del os.environ["SCENARIO_SCALE"]
    return out, f(torch.ones(2))


def case_context_variable(wrap):
    """A ContextVar's value is never baked into a capture."""
    scale = contextvars.ContextVar("scale", default=1)
    f = wrap(lambda x: x * scale.get())
    first, token = f(torch.ones(2)), scale.set(4)
    try:
        return first, f(torch.ones(2))
    finally:
        scale.reset(token)


def case_dead_objects_address_is_reused(wrap):
    """Short-lived classes and functions that may share an id() are not confused."""
    f, out = wrap(lambda x, cls, g: g(x) * cls.scale), []
    for k in range(1, 6):
        out.append(f(torch.ones(2), type("Config", (), {"scale": k}), eval(f"lambda x: x + {k}")))
    return out


def refusable_torch_function_mode_entered_later(wrap):
    """A TorchFunctionMode entered after the capture still intercepts operations."""

    class SinIsCos(torch.overrides.TorchFunctionMode):
        def __torch_function__(self, func, types, args=(), kwargs=None):
            return (torch.cos if func is torch.sin else func)(*args, **(kwargs or {}))

    f, x = wrap(lambda x: torch.sin(x)), torch.ones(2)
    first = f(x)
    with SinIsCos():
        second = f(x)
    return first, second, f(x)
