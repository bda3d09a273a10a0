"""The bound on stored responses, and who pays when it is reached."""

from contextlib import suppress

import pytest

from rollserve.api.openai.responses.store import OVERHEAD, NotStored, ResponseStore, StoredResponse, item_id


def turn(previous=None, size=1000):
    return StoredResponse(previous, b"", bytes(size - OVERHEAD - 1), [b"x"])


def held(store, owner, ids):
    found = ""
    for id in ids:
        with suppress(NotStored):
            found += id * bool(store.get(owner, id))
    return found


def test_a_busy_key_pushes_out_only_its_own():
    store = ResponseStore(4000)
    store.put("quiet", "q", turn())
    for id in "abcde":
        store.put("busy", id, turn())
    store.put("busy", "f", turn(size=4001))
    assert (held(store, "quiet", "qabcdef"), held(store, "busy", "qabcdef")) == ("q", "cde")


def test_a_conversation_in_use_keeps_its_first_turns():
    store = ResponseStore(4000)
    for id, previous in (("a", None), ("b", "a"), ("x", None), ("y", None), ("c", "b"), ("d", "c")):
        store.history(None, previous)
        store.put(None, id, turn(previous))
    assert [one.previous_id for one in store.history(None, "d")] == [None, "a", "b", "c"]
    store.delete(None, "b")
    with pytest.raises(NotStored, match="'b' is not stored"):
        store.history(None, "d")


@pytest.mark.parametrize(
    "id", [item_id("msg", "resp_a", 1), item_id("msg", "resp_b", 0), "msg_a-001", "msg_azzzz", "_"]
)
def test_only_an_items_own_id_finds_it(id):
    store = ResponseStore(4000)
    store.put(None, "resp_a", turn())
    assert store.item(None, item_id("msg", "resp_a", 0), "input") == b"x"
    with pytest.raises(NotStored):
        store.item(None, id, "input")
