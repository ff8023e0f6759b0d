"""Stands in for an object's attributes during one call."""

import contextlib
from collections.abc import Iterator


@contextlib.contextmanager
def swapped(owner: object, **attributes: object) -> Iterator[None]:
    """On the instance, so that a method's stand-in runs outside every subclass's override."""
    own = vars(owner)
    before = {name: own[name] for name in attributes if name in own}
    own.update(attributes)
    try:
        yield
    finally:
        for name in attributes:
            own.pop(name, None)
        own.update(before)
