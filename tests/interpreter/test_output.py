"""Streams, warnings and logs, with text that depends on the data or that is not a plain str."""

import collections
import functools
import io
import logging
import warnings

import oracle
import torch
import treetrace


def test_a_write_of_run_time_text_gives_its_length():
    def scenario(wrap):
        stream = io.StringIO()
        fn = wrap(lambda x: x + stream.write(f"{x.item():.1f}"))
        return fn(torch.tensor(1.0)), fn(torch.tensor(100.0)), stream.getvalue()

    oracle.check(scenario)


def test_a_filter_on_run_time_text_makes_an_error_that_the_program_catches():
    def fn(x):
        try:
            warnings.warn(f"large: {x.item()}", stacklevel=1)
        except UserWarning:
            return -x
        return x

    with warnings.catch_warnings():
        warnings.filterwarnings("error", "large")
        assert treetrace.compile(fn, backend="eager")(torch.ones(())) == -1


def test_a_log_record_takes_any_mapping(caplog):
    logger = logging.getLogger("mapping")
    treetrace.trace(lambda: logger.warning("%(a)s", collections.UserDict(a=1)))()
    assert caplog.messages == ["1"]


def test_an_exception_group_is_split_by_a_partial():
    def fn():
        group = ExceptionGroup("both", [KeyError(), ValueError()])
        try:
            return len(
                group.subgroup(functools.partial(lambda kind, x: type(x) is kind, KeyError)).exceptions
            )
        except TypeError:
            return None

    assert treetrace.trace(fn)() == fn()
