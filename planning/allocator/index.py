"""An index that finds an owner's hosts, and those among them with room, without a scan.

An owner's rows are kept in one plain list. Once that grows long, they are divided into cells. A
cell holds hosts with the same kind, profile, state and power domain, whose free room is within the
same power of two.
"""

from array import array
from collections.abc import Iterable

import numpy as np

from .tables import CPU, DISK, GPU_PART, GPUS, MEMORY, OWNER, RACK, Ints, grown, magnitude
from .traits import Owners, Places

# Scanning this many hosts costs about what choosing among cells does, and needs no memory.
DIVIDE_ABOVE = 4096
# A pool is divided only above this many hosts per power domain. Below it, nearly every host would
# have its own cell.
HOSTS_PER_DOMAIN = 64
# The unit of each column of room, as a power of two. Less than one counts as nothing left.
_GRAIN = np.zeros(5, np.int64)
_GRAIN[[CPU, MEMORY, DISK, GPU_PART, GPUS]] = 6, 26, 30, 7, 0
_NOWHERE = 0
_NO_TRAITS = -1


class Index:
    def __init__(self, places: Places) -> None:
        self._places = places
        # By cell. A plain list is stored as a cell too, but has only members.
        self.traits: Ints = np.full((1, 6), _NO_TRAITS, np.int32)
        self.most_room: Ints = np.zeros((1, 5), np.int64)
        self.length: Ints = np.zeros(1, np.int32)
        self._members: list[array[int]] = [array("i")]
        self._keys: list[bytes] = [b""]
        self._vacant: list[int] = []
        # By owner.
        self._plain: dict[int, int] = {}
        self._divided: dict[int, dict[bytes, int]] = {}
        # By row.
        self._cell: Ints = np.zeros(0, np.int32)
        self._position: Ints = np.zeros(0, np.int32)

    def lookup(self, owners: Iterable[int]) -> tuple[Ints, Ints]:
        """The rows of the owners that have few hosts, and the cells of those that have many."""
        rows = array("i")
        cells: list[Ints] = [np.zeros(0, np.intp)]
        for owner in owners:
            if owner in self._divided:
                cells.append(self._cells_of(owner))
            elif owner in self._plain:
                rows += self._members[self._plain[owner]]
        return np.array(rows, np.intp), np.concatenate(cells)

    def sample(self, cells: Ints, counts: Ints, offsets: Ints) -> Ints:
        """Takes `counts` rows from the cells, evenly spaced as neighbours often share a rack."""
        rows = array("i")
        for cell, count, offset in zip(
            cells.tolist(), counts.tolist(), offsets.tolist(), strict=True
        ):
            members = self._members[cell]
            step = len(members) // count
            first = offset % (len(members) - step * (count - 1))
            rows += members[first : first + step * count : step]
        return np.array(rows, np.intp)

    def update(self, rows: Ints, traits: Ints, room: Ints) -> None:
        """Indexes distinct new or changed rows. `traits` and `room` are the whole tables."""
        self._cell, self._position = grown(self._cell, len(room)), grown(self._position, len(room))
        owners = traits[rows, OWNER].tolist()
        distinct = set(owners)
        if distinct.isdisjoint(self._divided):
            self._move(rows.tolist(), [self._plain_list(owner) for owner in owners])
        else:
            divided = np.array([owner in self._divided for owner in owners])
            lists = [self._plain_list(owner) for owner in owners if owner not in self._divided]
            self._move(rows[~divided].tolist(), lists)
            self._put_in_cells(rows[divided], traits, room)
        for_pools = max(DIVIDE_ABOVE, HOSTS_PER_DOMAIN * len(self._places.domains))
        for owner in sorted(distinct):
            longest = DIVIDE_ABOVE if owner == Owners.FREE else for_pools
            if owner in self._plain and len(self._members[self._plain[owner]]) > longest:
                self._divided[owner] = {}
                members = np.array(self._members[self._plain.pop(owner)], np.intp)
                self._put_in_cells(members, traits, room)

    def drop(self, rows: list[int]) -> None:
        self._move(rows, [_NOWHERE] * len(rows))

    def _cells_of(self, owner: int) -> Ints:
        known = self._divided[owner]
        if len(known) * 16 > len(self.traits):
            return np.flatnonzero(self.traits[:, OWNER] == owner)
        return np.fromiter(known.values(), np.intp, len(known))

    def _plain_list(self, owner: int) -> int:
        return self._plain.get(owner) or self._plain.setdefault(owner, self._open(b""))

    def _put_in_cells(self, rows: Ints, all_traits: Ints, all_room: Ints) -> None:
        traits, room = all_traits.take(rows, 0), all_room.take(rows, 0)
        # A cell spans racks, so that column is free to hold the magnitudes, six bits each.
        traits[:, RACK] = magnitude(room >> _GRAIN) @ (1 << np.arange(0, 30, 6))
        keys = traits.view(f"V{traits.strides[0]}").ravel().tolist()
        cells = []
        for owner, key in zip(traits[:, OWNER].tolist(), keys, strict=True):
            known = self._divided[owner]
            cells.append(known.get(key) or known.setdefault(key, self._open(key)))
        self._move(rows.tolist(), cells)
        targets = np.array(cells, np.intp)
        self.traits[targets] = traits
        for column in range(room.shape[1]):
            np.maximum.at(self.most_room[:, column], targets, room[:, column])

    def _open(self, key: bytes) -> int:
        if self._vacant:
            cell = self._vacant.pop()
            self._keys[cell] = key
            self.most_room[cell] = 0
            return cell
        self._keys.append(key)
        self._members.append(array("i"))
        cells = len(self._keys)
        if cells > len(self.length):
            self.traits, self.most_room = grown(self.traits, cells), grown(self.most_room, cells)
            self.length = grown(self.length, cells)
            self.traits[cells - 1 :] = _NO_TRAITS
        return cells - 1

    def _move(self, rows: list[int], cells: list[int]) -> None:
        # Single items are several times quicker through a memoryview than through NumPy.
        cell_of, position, length = self._cell.data, self._position.data, self.length.data
        left = set()
        for row, cell in zip(rows, cells, strict=True):
            old = cell_of[row]
            if old == cell:
                continue
            if old != _NOWHERE:
                members = self._members[old]
                last = members.pop()
                if last != row:
                    members[position[row]] = last
                    position[last] = position[row]
                length[old] -= 1
                left.add(old)
            if cell != _NOWHERE:
                self._members[cell].append(row)
                position[row] = length[cell]
                length[cell] += 1
            cell_of[row] = cell
        for cell in left:
            if not length[cell] and self._keys[cell]:
                del self._divided[int(self.traits[cell, OWNER])][self._keys[cell]]
                self._members[cell] = array("i")
                self.traits[cell] = _NO_TRAITS
                self._vacant.append(cell)
