"""Atomic writes."""

import pytest

from timbrel import Refused
from timbrel.utils.files import write_atomically


def list_tree(directory):
    return sorted(path.relative_to(directory).as_posix() for path in directory.rglob("*"))


def test_failed_write_keeps_the_old_file_and_leaves_no_scratch_files(tmp_path):
    path = tmp_path / "file.txt"
    path.write_text("old")

    def write_and_fail():
        with write_atomically(path) as temporary_path:
            temporary_path.write_text("new")
            raise OSError(28, "No space left on device")

    with pytest.raises(Refused, match=r"file\.txt: No space left"):
        write_and_fail()
    assert path.read_text() == "old"
    assert list_tree(tmp_path) == ["file.txt"]


def test_directory_replaces_a_nonempty_directory(tmp_path):
    for file_name in ("old.txt", "new.txt"):
        with write_atomically(tmp_path / "output") as temporary_path:
            temporary_path.mkdir()
            (temporary_path / file_name).touch()
    assert list_tree(tmp_path) == ["output", "output/new.txt"]


def test_missing_parent_is_rejected_without_create_parents(tmp_path):
    path = tmp_path / "missing" / "file.txt"
    with pytest.raises(Refused, match="does not exist"), write_atomically(path, create_parents=False):
        pass
    assert list_tree(tmp_path) == []


@pytest.mark.parametrize(("follow_symlinks", "expected_target_text"), [(True, "new"), (False, "old")])
def test_link_target_is_replaced_only_with_follow_symlinks(tmp_path, follow_symlinks, expected_target_text):
    target_path = tmp_path / "target.txt"
    target_path.write_text("old")
    link_path = tmp_path / "link.txt"
    link_path.symlink_to(target_path)
    with write_atomically(link_path, follow_symlinks=follow_symlinks) as temporary_path:
        temporary_path.write_text("new")
    assert link_path.read_text() == "new"
    assert target_path.read_text() == expected_target_text
