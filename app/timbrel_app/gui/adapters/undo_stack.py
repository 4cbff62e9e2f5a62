"""Undo and redo for the adapter stack."""

from timbrel.types.stack import StackEntry

MAX_SNAPSHOT_COUNT = 200

type Snapshot = tuple[StackEntry, ...]


class UndoStack:
    """A bounded list of snapshots with a current index. A negative `offset` undoes, and a positive one redoes."""

    def __init__(self, initial_snapshot: Snapshot = ()) -> None:
        self._snapshots = [initial_snapshot]
        self._index = 0

    def can_move(self, offset: int) -> bool:
        return 0 <= self._index + offset < len(self._snapshots)

    def peek_snapshot(self, offset: int) -> Snapshot:
        return self._snapshots[self._index + offset]

    def move_index(self, offset: int) -> Snapshot:
        """Move the index by `offset` if that is in range, and return the current snapshot."""
        if self.can_move(offset):
            self._index += offset
        return self._snapshots[self._index]

    def push_snapshot(self, snapshot: Snapshot) -> None:
        """Make `snapshot` current and discard the redo snapshots, unless it equals the current one."""
        if snapshot != self._snapshots[self._index]:
            undo_snapshots = self._snapshots[: self._index + 1]
            self._snapshots = [*undo_snapshots, snapshot][-MAX_SNAPSHOT_COUNT:]
            self._index = len(self._snapshots) - 1

    def purge_adapter(self, reference: str) -> None:
        """Remove a rejected adapter from every snapshot, so that undo cannot restore it. Clears the redo snapshots."""
        oldest_snapshot, *later_snapshots = self._snapshots[: self._index + 1]
        self._snapshots = [_exclude_adapter(oldest_snapshot, reference)]
        self._index = 0
        for snapshot in later_snapshots:
            self.push_snapshot(_exclude_adapter(snapshot, reference))


def _exclude_adapter(snapshot: Snapshot, reference: str) -> Snapshot:
    return tuple(entry for entry in snapshot if entry.path != reference)
