"""Any file name makes a key that every store takes."""

import os

from hypothesis import example, given
from hypothesis import strategies as st

from nightbench.stores.base import Item, safe_key

NAMES = st.lists(st.binary(min_size=1, max_size=255).map(os.fsdecode), min_size=1, max_size=8)


@given(NAMES)
@example(["\udce9" * 255] * 8)
@example(["a" * 200] * 3 + ["b" * 96, "..c", "d" * 200, "e.." * 12, "f"])
def test_a_key_is_short_printable_utf8_and_stays_as_it_is(names):
    key = Item(safe_key("run", *names), b"").key
    assert len(key.encode()) <= 800
    assert all(len(part.encode()) <= 255 for part in key.split("/"))
    assert min(key) >= " "
    assert safe_key(key) == key


def test_names_that_differ_only_in_what_is_replaced_stay_apart():
    names = ["caf\udce9", "caf\udce8", "café", *(f"{'x' * 200}{middle}{'x' * 200}" for middle in "ab")]
    assert len(set(map(safe_key, names))) == len(names)
    assert safe_key("run", "caf\udce9.txt") == "run/caf%E9.txt"
