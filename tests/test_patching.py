"""patch_attribute restores each kind of attribute as it was."""

import pytest

from nimble_moe.patching import patch_attribute


class Base:
    value = "inherited"

    @staticmethod
    def function():
        return "static"


class Derived(Base):
    pass


class Slotted:
    __slots__ = ("value",)


@pytest.mark.parametrize("target", [Derived, Derived()], ids=["class", "instance"])
def test_an_inherited_attribute_leaves_no_copy_behind(target):
    with patch_attribute(target, "value", "patched"):
        assert (target.value, Base.value) == ("patched", "inherited")
    assert target.value == "inherited" and "value" not in vars(target)


@pytest.mark.parametrize("kind", [Derived, Slotted])
def test_an_instance_attribute_is_restored_after_an_error(kind):
    target = kind()
    target.value = "own"
    with pytest.raises(KeyError), patch_attribute(target, "value", "patched"):
        raise KeyError
    assert target.value == "own"


def test_a_static_method_stays_static():
    with patch_attribute(Base, "function", None):
        assert Base.function is None
    assert Base().function() == "static"


def test_a_missing_attribute_is_refused():
    with pytest.raises(AttributeError), patch_attribute(Base, "absent", 1):
        pass
    assert not hasattr(Base, "absent")
