"""Caches queries that read a whole run. A completed run changes only with its revision."""

from collections.abc import Callable
from functools import lru_cache, wraps
from typing import Any

from django.db import connection

from runs.models import Run


def cache_by_revision[**P, T](max_size: int) -> Callable[[Callable[P, T]], Callable[P, T]]:
    """Decorate a function of positional Run arguments and hashable values with an LRU cache.

    Callers share the cached result, so must not mutate it.
    """

    def decorator(function: Callable[P, T]) -> Callable[P, T]:
        get_cache_entry: Callable[..., list[T]] = lru_cache(max_size)(lambda *_, **__: [])

        @wraps(function)
        def wrapper(*args: P.args, **kwargs: P.kwargs) -> T:
            states = {argument.state for argument in args if isinstance(argument, Run)}
            # Do not cache in a transaction: after a rollback, the revision number is reused.
            if states != {Run.State.COMPLETED} or connection.in_atomic_block:
                return function(*args, **kwargs)
            if not (cache_entry := get_cache_entry(*map(_get_cache_key, args), **kwargs)):
                cache_entry.append(function(*args, **kwargs))
            return cache_entry[0]

        return wrapper

    return decorator


def _get_cache_key(value: Any) -> Any:
    # A run that is deleted and restarted with the same idempotency key has the same ID.
    return (value.pk, value.key, value.revision) if isinstance(value, Run) else value
