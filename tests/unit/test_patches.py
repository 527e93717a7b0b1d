"""Temporary changes to objects that are not ours."""

import copy
import inspect
import pickle
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, contextmanager

import pytest

from lightning_nanguard.utils.patches import (
    MethodPatch,
    Patch,
    SharedContext,
    override,
    patch_for_this_thread,
)


class Adder:
    def __init__(self):
        self.base = 1

    def add(self, value, extra=0):
        return self.base + value + extra


def tenfold(original, *args, **kwargs):
    return 10 * original(*args, **kwargs)


def test_a_patch_leaves_the_attributes_as_they_were():
    adder = Adder()
    with Patch(adder, "base", 5), Patch(adder, "new", 6):
        assert vars(adder) == {"base": 5, "new": 6}
    assert vars(adder) == {"base": 1}


def test_a_later_patch_of_someone_elses_stays_and_reaches_the_plain_method():
    adder = Adder()
    with MethodPatch(adder, "add", tenfold):
        ours = adder.add
        adder.add = lambda value: -ours(value)
        assert adder.add(2) == -30
    assert adder.add(2) == -3


def test_method_patches_nest_and_keep_the_signature():
    adder = Adder()
    with MethodPatch(adder, "add", tenfold):
        with MethodPatch(adder, "add", tenfold):
            assert adder.add(2, extra=1) == 400
            assert str(inspect.signature(adder.add)) == "(value, extra=0)"
        assert adder.add(2) == 30
    assert (adder.add(2), "add" in vars(adder)) == (3, False)


@pytest.mark.parametrize("duplicate", [copy.deepcopy, lambda value: pickle.loads(pickle.dumps(value))])
def test_a_copy_of_a_patched_object_has_the_plain_method(duplicate):
    adder = Adder()
    with MethodPatch(adder, "add", lambda original, value: 0):
        twin = duplicate(adder)
        twin.base = 7
        assert (adder.add(2), twin.add(2)) == (0, 9)


def test_other_threads_get_the_original():
    plain = Adder.add
    with patch_for_this_thread(Adder, "add", tenfold), ThreadPoolExecutor(1) as pool:
        with patch_for_this_thread(Adder, "add", lambda *_: 0):
            assert Adder().add(2) == 0
        assert (Adder().add(2), pool.submit(Adder().add, 2).result()) == (30, 3)
    assert Adder.add is plain


def test_an_inherited_method_is_inherited_again_after_an_exception():
    class Child(Adder):
        pass

    with pytest.raises(KeyError), patch_for_this_thread(Child, "add", tenfold):
        assert (Child().add(2), Adder().add(2)) == (30, 3)
        raise KeyError
    assert "add" not in vars(Child)


def test_a_shared_context_lasts_until_its_last_user_leaves():
    events = []

    @contextmanager
    def change():
        events.append("on")
        yield
        events.append("off")

    shared = SharedContext(change)
    for _ in range(2):
        with shared:
            with shared:
                pass
            events.append("one left")
    assert events == ["on", "one left", "off"] * 2


def test_overrides_are_undone_in_reverse():
    group = {"lr": 1.0}
    with ExitStack() as undo:
        override(group, "lr", 0.5, undo)
        override(group, "lr", 0.25, undo)
        assert group == {"lr": 0.25}
    assert group == {"lr": 1.0}


def test_a_patch_that_is_applied_again_wraps_the_method_that_is_there_then():
    class Owner:
        def value(self):
            return 1

    owner = Owner()
    patch = MethodPatch(owner, "value", lambda original: original() + 10)
    kept = owner.value
    patch.remove()
    patch.apply()
    assert owner.value() == 11
    patch.remove()
    owner.value = lambda: 2 * kept()
    patch.apply()
    assert owner.value() == 12
    patch.remove()
    assert owner.value() == 2
