"""Pinned repositories on the Hugging Face hub, their local cache, and the Whisper models that Timbrel downloads."""

from dataclasses import dataclass, replace
from pathlib import Path

from timbrel.errors import Refused, TimbrelError
from timbrel.utils.download import DownloadSpec, download_files
from timbrel.utils.paths import get_hub_cache_directory
from timbrel.utils.progress import ProgressMonitor

MODEL_WEIGHTS_FILE_NAME = "model.safetensors"
TOKENIZER_FILE_NAME = "tokenizer.json"


@dataclass(frozen=True)
class Repository:
    """The files that Timbrel uses from one revision of a repository."""

    name: str
    revision: str
    files: tuple[str, ...] = ("config.json", TOKENIZER_FILE_NAME, MODEL_WEIGHTS_FILE_NAME)

    @property
    def snapshot_path(self) -> Path:
        """The directory of this revision, relative to a cache."""
        return Path(f"models--{self.name.replace('/', '--')}", "snapshots", self.revision)

    def find_cached_directory(self) -> Path | None:
        """Return a snapshot directory that has all the files, if any. A file appears there only once it is complete."""
        for cache_directory in _list_cache_directories():
            directory = cache_directory / self.snapshot_path
            if all((directory / file_name).is_file() for file_name in self.files):
                return directory
        return None

    def list_missing_downloads(self) -> list[DownloadSpec]:
        """List the files that the preferred cache lacks, or none if any cache is complete."""
        from huggingface_hub import hf_hub_url

        if self.find_cached_directory():
            return []
        directory = _list_cache_directories()[0] / self.snapshot_path
        return [
            DownloadSpec(self.name, hf_hub_url(self.name, file_name, revision=self.revision), directory / file_name)
            for file_name in self.files
            if not (directory / file_name).is_file()
        ]


WHISPER_BY_HIDDEN_SIZE = {
    384: Repository("openai/whisper-tiny", "169d4a4341b33bc18d8881c4b69c2e104e1cc0af"),
    512: Repository("openai/whisper-base", "e37978b90ca9030d5170a5c07aadb050351a65bb"),
    768: Repository("openai/whisper-small", "973afd24965f72e36ca33b3055d56a652f456b4d"),
    1024: Repository("openai/whisper-medium", "abdf7c39ab9d0397620ccaea8974cc764cd0953e"),
}


def fetch_whisper(hidden_size: int, monitor: ProgressMonitor) -> Path:
    """Return the directory of the Whisper model with `hidden_size`. Only a missing one uses the network."""
    repository = WHISPER_BY_HIDDEN_SIZE.get(hidden_size)
    if repository is None:
        raise Refused(
            f"This model needs a Whisper with hidden size {hidden_size}. Put one in a “whisper” directory inside it."
        )
    subject = f"Processing a recording needs {repository.name}, which"
    download_files(repository.list_missing_downloads(), subject, monitor)
    directory = repository.find_cached_directory()
    if directory is None:
        raise TimbrelError(f"{repository.name} was removed from the cache as it was downloaded.")
    return directory


def fetch_whisper_tokenizer(hidden_size: int, monitor: ProgressMonitor) -> Path | None:
    """Return the tokenizer file for a Whisper that has none, or None if it cannot be downloaded.

    A failed download is not an error, because only transcription needs the tokenizer.
    """
    if hidden_size not in WHISPER_BY_HIDDEN_SIZE:
        return None
    repository = replace(WHISPER_BY_HIDDEN_SIZE[hidden_size], files=(TOKENIZER_FILE_NAME,))
    try:
        download_files(repository.list_missing_downloads(), f"The tokenizer of {repository.name}", monitor)
    except TimbrelError:
        monitor.raise_if_cancelled()
    directory = repository.find_cached_directory()
    return directory / TOKENIZER_FILE_NAME if directory else None


def _list_cache_directories() -> list[Path]:
    """List the caches to search. Downloads go to the first."""
    from huggingface_hub import constants

    return [Path(directory) for directory in (get_hub_cache_directory(), constants.HF_HUB_CACHE) if directory]
