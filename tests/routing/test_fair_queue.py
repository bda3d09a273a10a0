"""The order of the fair queue, and what it remembers."""

from types import SimpleNamespace

from rollserve.routing import fair_queue
from rollserve.routing.client import Client
from rollserve.routing.fair_queue import FairQueue, Share, Shares, Ticket, takes_slot


def test_the_order_is_by_priority_then_tokens_served_then_arrival():
    queue, served, fresh = FairQueue(), Share(), Share()
    served.serve(150)
    tickets = {"s1": (served, 0), "s2": (served, 0), "f1": (fresh, 0), "f2": (fresh, 0), "f3": (fresh, 0)}
    for name, (share, priority) in (tickets | {"late": (fresh, 1), "urgent": (served, -1)}).items():
        queue.add(SimpleNamespace(name=name, ticket=Ticket(share, priority, tokens=100)))
    assert [item.name for item in queue] == ["urgent", "f1", "f2", "s1", "f3", "s2", "late"]
    for item in list(queue):
        queue.discard(item)
    assert (bool(queue), queue.places, served.waiting, fresh.waiting) == (False, 0, 0, 0)


def test_a_slot_never_goes_back_and_forth():
    for slots in range(6):
        one, other = Ticket(Share(slots=slots), 0), Ticket(Share(slots=5 - slots), 0)
        assert takes_slot(one, other) == (slots < 2)


def test_made_up_clients_are_forgotten_but_not_one_with_a_request_open():
    shares = Shares()
    held, idle = shares.of(b"held"), shares.of(b"idle").id
    for number in range(fair_queue.REMEMBERED):
        shares.of(b"%d" % number)
    assert shares.of(b"held") is held
    assert shares.of(b"idle").id != idle


def test_no_salt_passes_for_another_group_s():
    ann = Client(prefix_group="ann").salted("")
    assert len({ann, Client().salted(ann), Client(prefix_group="an").salted("n"), Client().salted("")}) == 4
