"""Temporary replacement of an attribute, by which the framework glue intercepts private calls."""

from collections.abc import Iterator
from contextlib import contextmanager


@contextmanager
def patch_attribute(target: object, name: str, replacement: object) -> Iterator[None]:
    """Replace `target.name` inside a `with` block, and restore it even if the block raises.

    An attribute that `target` only inherited is inherited again afterwards, and is not left behind
    as a copy. Other threads see the replacement too.

    Args:
        target: A module, a class or an instance.
        name: The attribute to replace.
        replacement: Its value inside the block.

    Raises:
        AttributeError: If `target` has no such attribute.
    """
    own_attributes = getattr(target, "__dict__", {})
    is_own = name in own_attributes
    # Reading from __dict__ keeps a staticmethod or a classmethod wrapped, which getattr would not.
    original = own_attributes[name] if is_own else getattr(target, name)
    setattr(target, name, replacement)
    try:
        yield
    finally:
        if is_own:
            setattr(target, name, original)
        else:
            delattr(target, name)
            if not hasattr(target, name):  # it was not inherited, but held in a slot or by a proxy
                setattr(target, name, original)
