"""The description of a model that users can select by name."""

from dataclasses import dataclass
from pathlib import Path

from timbrel.library.hub import Repository


@dataclass(frozen=True)
class CatalogEntry:
    """A named model, which is either bundled with Timbrel or downloaded from the Hugging Face hub."""

    name: str  # as `--model` takes it
    title: str
    description: str
    marker_directory: str  # a subdirectory that identifies any model in the same layout
    bundled_directory: Path | None = None
    repositories: tuple[Repository, ...] = ()  # the model's own first, then those that it depends on
    license_terms: str = ""  # to be accepted before the download

    def find_directory(self) -> Path | None:
        """Return the model's directory, or None if any of its repositories has yet to be downloaded."""
        if self.bundled_directory:
            return self.bundled_directory
        directories = [repository.find_cached_directory() for repository in self.repositories]
        return directories[0] if all(directories) else None

    def matches_directory(self, directory: Path) -> bool:
        """Return whether `directory` is this model's, in any cache."""
        if self.bundled_directory:
            return directory == self.bundled_directory
        return directory.match(str(self.repositories[0].snapshot_path))
