"""Branches on data, met by exceptions, iterators, identity and containers."""

import collections
import contextlib
import io
import types

import torch

VALUES = [1.0, 2.0, 0.5], [-1.0, -2.0, 0.25], [9.0, -3.0, 20.0], [0.0, 0.0, 0.0], [-7.0, 13.0, -11.0]
PRINTED = io.StringIO()


def _each(wrap, fn, grad=False, values=VALUES):
    """The result or the exception, the state and the output of `fn(x, s)`, for each x."""
    fn, seen = wrap(fn), []
    for row in values:
        s = types.SimpleNamespace(n=0, log=[], d={}, t=torch.ones(3))
        PRINTED.seek(0), PRINTED.truncate()
        with contextlib.redirect_stdout(PRINTED):
            try:
                result = fn(torch.tensor(row, requires_grad=grad), s)
            except Exception as error:
                result = error
        seen.append((result, s, PRINTED.getvalue()))
    return seen


def case_branch_after_a_caught_raise(wrap):
    def fn(x, s):
        try:
            assert x.max() < 5
        except AssertionError:
            pass
        if x.sum() > 0:
            x = x + 1
        return x

    return _each(wrap, fn)


def case_branch_in_finally_after_a_check(wrap):
    def fn(x, s):
        try:
            assert x.sum() > 0
        finally:
            if x[2] > 0.3:
                s.n += 1

    return _each(wrap, fn)


def case_branch_in_a_side_that_raises(wrap):
    def fn(x, s):
        if x.sum() > 0:
            if x.max() > 5:
                s.log.append(1)
            raise ValueError("no")
        return 1

    return _each(wrap, fn)


def case_check_in_a_side_that_raises(wrap):
    def fn(x, s):
        if x.sum() > 0:
            assert x.max() > 5
            s.d["missing"]

    return _each(wrap, fn)


def case_prune_after_a_caught_raise(wrap):
    def fn(x, s):
        try:
            if x.max() > 5:
                raise ValueError(0)
        except ValueError:
            pass
        i = 0
        if x.sum() > 0:
            if x[1] < 1:
                pass
            else:
                i = 1
        return i

    return _each(wrap, fn)


def case_finally_runs_three_times(wrap):
    def fn(x, s):
        try:
            for _ in range(int((x > 0).sum())):
                s.d["missing"]
        finally:
            s.log.append("exit")

    return _each(wrap, fn)


def case_loop_in_a_side_that_raises(wrap):
    def fn(x, s):
        if x.max() > 5:
            for _ in range(int((x > 0).sum())):
                s.t = s.t + x
            s.d["missing"]

    return _each(wrap, fn)


def case_attribute_set_only_in_a_loop(wrap):
    def fn(x, s):
        while x.abs().sum() > 2:
            x = x / 3
            s.w = 2
        return s.w

    return _each(wrap, fn)


def case_attribute_set_only_in_a_loop_is_deleted(wrap):
    def fn(x, s):
        while x.abs().sum() > 2:
            x = x / 3
            s.w = 2
        del s.w

    return _each(wrap, fn)


def case_star_star_in_format(wrap):
    def fn(x, s):
        options = {}
        if x.sum() > 0:
            options["a"] = 0
        return "{a}".format(**options)

    return _each(wrap, fn)


def case_star_star_in_a_call(wrap):
    def fn(x, s):
        def callee(a=5):
            return a

        options = {}
        if x.sum() > 0:
            options["a"] = 0
        return callee(**options)

    return _each(wrap, fn)


def case_exhausted_iterator_starts_again(wrap):
    def fn(x, s):
        it = iter([1])
        if x.sum() > 0:
            next(it)
        next(it, None)
        return list(it)

    return _each(wrap, fn)


def case_reversed_iterator_advanced_then_list_shrinks(wrap):
    def fn(x, s):
        items = [1, 2, 3]
        it = reversed(items)
        if x.sum() > 0:
            next(it)
            items.pop(0)
        return list(it)

    return _each(wrap, fn)


def case_keys_one_and_true(wrap):
    def fn(x, s):
        d = {}
        if x.sum() > 0:
            d[1] = "a"
        else:
            d[True] = "a"
        return repr(list(d))

    return _each(wrap, fn)


def case_equal_ranges(wrap):
    def fn(x, s):
        return (range(0) if x.sum() > 0 else range(2, 2)).start

    return _each(wrap, fn)


def case_tuple_identity(wrap):
    def fn(x, s):
        best = start = (0, 0)
        if x[0] > 1:
            best = (1, 1)
        return best is start

    return _each(wrap, fn)


def case_is_leaf(wrap):
    def fn(x, s):
        y = x if x.sum() > 0 else x * 2
        return y.is_leaf

    return _each(wrap, fn, grad=True)


def case_is_leaf_after_a_loop(wrap):
    def fn(x, s):
        while x.abs().sum() > 2:
            x = x / 3
        return x.is_leaf

    return _each(wrap, fn, grad=True)


def refusable_contiguous_is_itself(wrap):
    def fn(x, s):
        m = torch.outer(x, x + 1)
        y = m.t() if x.sum() > 0 else m * 2
        return y.contiguous() is y

    return _each(wrap, fn)


def case_base_of_a_view(wrap):
    def fn(x, s):
        y = x[1:] if x.sum() > 0 else x[:2]
        return y._base is x

    return _each(wrap, fn)


def case_id_of_a_merged_object(wrap):
    def fn(x, s):
        if x.sum() > 0:
            a = [1]
            key = id(a)
        else:
            a = [2]
            key = id(a)
        return key == id(a)

    return _each(wrap, fn)


def case_joined_tensor_as_a_key(wrap):
    def fn(x, s):
        if x.sum() > 0:
            a = x + 1
            d = {a: 1}
        else:
            a = x - 1
            d = {a: 2}
        return d[a]

    return _each(wrap, fn)


def refusable_list_grows_while_it_is_iterated(wrap):
    def fn(x, s):
        items = [1, 2]
        while x.abs().sum() > 1:
            x = x / 3
            items.append(3)
        total = 0
        for item in items:
            total += item
            if total == 1:
                items.append(100)
        return total

    return _each(wrap, fn)


def refusable_deque_changes_while_it_is_iterated(wrap):
    def fn(x, s):
        queue = collections.deque([1, 2])
        for item in queue:
            if x.sum() > 0:
                queue.rotate(1)
            s.log.append(item)

    return _each(wrap, fn)


def case_index_beyond_a_short_list(wrap):
    def fn(x, s):
        items = [1, 2]
        if x.sum() > 0:
            items.append(3)
        return items[-1], items[-2], items[-3]

    return _each(wrap, fn)


def case_text_of_the_loop_variable(wrap):
    def fn(x, s):
        text = ""
        for j in range(int((x > 0).sum())):
            text = f"{j}"
        return text

    return _each(wrap, fn)


def case_list_grows_after_a_loop_with_a_return(wrap):
    def fn(x, s):
        for _ in range(int((x > 0).sum())):
            if x[1] > 3:
                return None
        items = []
        while x.abs().sum() > 2:
            x = x / 3
            items.append(1)
        return items

    return _each(wrap, fn)


def case_name_of_the_range_iterator(wrap):
    def fn(x, s):
        return type(iter(range(int(x[0])))).__name__

    return _each(wrap, fn)


def refusable_a_fact_that_cannot_hold(wrap):
    def fn(x, s):
        j, w, queue = 1, x.abs().sum(), collections.deque()
        while w > 2:
            w, j = w / 3, 0
        if x[1] > 0 or j == 1:
            queue.append(1)
        if x[1] > 0 or j == 1:
            queue.append(2)
        return queue

    return _each(wrap, fn)


def case_bound_on_an_outside_int(wrap):
    def fn(x, s):
        j = 1
        if x[1] < 1:
            for j in range(int((x < 1).sum())):
                pass
            s.n += -j
            j = s.n
        else:
            s.d["missing"]
        if j > 3:
            x = x + 1

    fn, seen = wrap(fn), []
    for n in 0, 1:
        for row in VALUES:
            try:
                seen.append(fn(torch.tensor(row), types.SimpleNamespace(n=n, d={})))
            except Exception as error:
                seen.append(error)
    return seen


def case_a_side_leaves_a_try_before_it_raises(wrap):
    def fn(x, s):
        for _ in range(2):
            try:
                if x.sum() > 0:
                    break
            except KeyError:
                s.log.append("caught")
            return x
        return s.d["missing"]

    return _each(wrap, fn)
