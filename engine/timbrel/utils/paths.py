"""The locations of the bundled assets, the user's data and the download cache."""

import os
from pathlib import Path

type PathLike = str | os.PathLike[str]

_PACKAGE_DIRECTORY = Path(__file__).resolve().parent.parent
_WHEEL_ASSETS_DIRECTORY = _PACKAGE_DIRECTORY / "assets"
_CHECKOUT_ASSETS_DIRECTORY = _PACKAGE_DIRECTORY.parent.parent / "assets"
ASSETS_DIRECTORY = _WHEEL_ASSETS_DIRECTORY if _WHEEL_ASSETS_DIRECTORY.is_dir() else _CHECKOUT_ASSETS_DIRECTORY


def get_data_directory() -> Path:
    """Return `TIMBREL_HOME`, or else the platform's user data directory for Timbrel."""
    if configured_directory := os.environ.get("TIMBREL_HOME"):
        return expand_user_path(configured_directory)
    import platformdirs

    return platformdirs.user_data_path("Timbrel", appauthor=False)


def get_hub_cache_directory() -> Path | None:
    """Return the directory for downloaded models, or None for the Hugging Face cache that other programs share."""
    if os.environ.get("HF_HOME") or os.environ.get("HF_HUB_CACHE"):
        return None
    return get_data_directory() / "hub" if os.environ.get("TIMBREL_HOME") else None


def expand_user_path(path: PathLike) -> Path:
    return Path(os.path.expanduser(path))  # noqa: PTH111 (Path.expanduser raises on a name like "~draft.wav")
