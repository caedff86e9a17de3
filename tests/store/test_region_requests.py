"""What a region does with another region's orders."""

import pytest

from opentwine.activities.region_requests import carry_out
from opentwine.schemas.access import SYSTEM, Caller
from opentwine.schemas.errors import Conflict, Forbidden
from opentwine.schemas.messages.regions import RegionRequest

ADMIN = Caller("1", "from-east", "admin")


@pytest.fixture
def send(database):
    def order(request_id, bearer=SYSTEM, *, fields=None, **rest):
        spec = fields and {"kind": "job", "name": "web", "command": ["run"], **fields}
        usual = {"job": "web", "entitlement": "default", "author": "ci", "request_id": request_id}
        seen = database.run(carry_out, bearer, RegionRequest(**usual, spec=spec, **rest))
        database.run(lambda tx: tx.execute("UPDATE rollouts SET state = 'succeeded'"))
        return seen

    return order


def test_an_order_has_the_lesser_of_its_authors_rights_and_its_tokens(send):
    everywhere = {"type": "system", "placement": {"whole_fleet": True}}
    for bearer, by_admin in ((ADMIN, False), (Caller("2", "op", "operator"), True)):
        with pytest.raises(Forbidden, match="only an admin"):
            send("a", bearer, fields=everywhere, by_admin=by_admin)
    assert send("a", ADMIN, fields=everywhere, by_admin=True).changed


def test_a_repeated_order_changes_nothing_and_only_a_change_can_be_undone(send):
    assert send("a", fields={"count": 1}).previous is None
    for _ in range(2):
        seen = send("b", fields={"count": 2})
        assert (seen.revision, seen.previous) == (2, 1)
    assert send("c", fields={"count": 2}).previous is None


def test_a_revert_leaves_a_later_change_alone(send):
    for count in (1, 2, 3):
        send(str(count), fields={"count": count})
    assert send("look", revision=2).state == "displaced"
    with pytest.raises(Conflict, match="changed there since"):
        send("late", revert_to=1, revision=2)
    assert [send("undo", revert_to=2, revision=3).revision for _ in range(2)] == [4, 4]
