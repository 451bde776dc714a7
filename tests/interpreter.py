"""Spare Triton's interpreter the work that cannot change a result: over half of its time."""

import dataclasses
import functools

from triton.runtime import interpreter


def skip_redundant_work():
    _skip_unread_overflow_checks()
    _patch_the_language_once_a_launch()
    _cache_numpy_dtypes()


def _skip_unread_overflow_checks():
    """Each 32-bit operation is repeated in 64 bits, for an assertion that only `debug` makes."""
    builder = interpreter.interpreter_builder
    builder.options = dataclasses.replace(builder.options, sanitize_overflow=builder.options.debug)


def _patch_the_language_once_a_launch():
    """Each call of a device function, `tl.sum` too, looks through `triton.language` again."""
    patch, launch, scopes = interpreter._patch_lang, interpreter.GridExecutor.__call__, {}

    def patch_once(function):
        if function.__module__ not in scopes:
            scopes[function.__module__] = patch(function)
        return scopes[function.__module__]

    def launch_afresh(self, *args, **kwargs):
        try:
            return launch(self, *args, **kwargs)
        finally:
            scopes.clear()

    interpreter._patch_lang, interpreter.GridExecutor.__call__ = patch_once, launch_afresh


def _cache_numpy_dtypes():
    """Each look-up builds the whole table of dtypes."""
    look_up = interpreter._get_np_dtype
    cached = functools.cache(look_up)
    interpreter._get_np_dtype = lambda dtype: (
        look_up(dtype) if dtype.scalar.is_ptr() else cached(dtype.scalar)
    )
