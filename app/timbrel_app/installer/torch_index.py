"""Pins a torch wheel from PyTorch's own index, which has the builds that PyPI lacks."""

import hashlib
import importlib.metadata
from collections.abc import Collection
from urllib.parse import urldefrag

from huggingface_hub import get_session
from packaging.tags import Tag, sys_tags
from packaging.utils import parse_wheel_filename

from timbrel.errors import TimbrelError
from timbrel.utils.files import create_directory, write_json
from timbrel_app.installer.runtime import Wheel, get_clone_manifest_path
from timbrel_app.installer.wheels import fetch_index_links

WINDOWS_CUDA_VARIANT = "cu132"  # the CUDA version of the locked Linux torch


def resolve_torch_wheel(index_url: str, variant: str, version: str, supported_tags: Collection[Tag]) -> Wheel:
    """Return the index's wheel of torch `version`+`variant`. If the index omits its hash, download it to hash it."""
    filename_prefix = f"torch-{version}+{variant}-"
    for filename, link in fetch_index_links(f"{index_url.rstrip('/')}/{variant}/torch/").items():
        if not filename.startswith(filename_prefix):
            continue
        *_, wheel_tags = parse_wheel_filename(filename)
        if wheel_tags.isdisjoint(supported_tags):
            continue
        url, fragment = urldefrag(link)
        if not fragment.startswith("sha256="):
            return _hash_download(filename, url)
        response = get_session().head(url, follow_redirects=True).raise_for_status()
        return Wheel("torch", filename, url, int(response.headers["Content-Length"]), fragment.removeprefix("sha256="))
    raise TimbrelError(f"{index_url} has no {filename_prefix}* wheel for this platform and Python version.")


def pin_clone_runtime(index_url: str) -> None:
    """Write a manifest for a source checkout, with the CUDA build of the torch version that its environment has."""
    version, _, _ = importlib.metadata.version("torch").partition("+")
    wheel = resolve_torch_wheel(index_url, WINDOWS_CUDA_VARIANT, version, set(sys_tags()))
    manifest_path = get_clone_manifest_path()
    create_directory(manifest_path.parent)
    write_json(manifest_path, {"cuda": [wheel.to_json()]})


def _hash_download(filename: str, url: str) -> Wheel:
    digest = hashlib.sha256()
    size_bytes = 0
    with get_session().stream("GET", url, follow_redirects=True) as response:
        for block in response.raise_for_status().iter_bytes():
            digest.update(block)
            size_bytes += len(block)
    return Wheel("torch", filename, url, size_bytes, digest.hexdigest())
