"""A loopback server that implements the file downloads of the Hugging Face hub."""

import hashlib

from support.serving import FileServer


class HubServer(FileServer):
    def __init__(self, directories):
        """`directories` maps each repository name to the local directory that holds its files."""
        self.directories = directories
        super().__init__()

    def resolve_resource(self, path):
        repository_name, _, revision_path = path.removeprefix("/").partition("/resolve/")
        revision, _, file_name = revision_path.partition("/")
        content = (self.directories[repository_name] / file_name).read_bytes()
        return file_name, content, {"ETag": f'"{compute_etag(file_name, content)}"', "X-Repo-Commit": revision}


def compute_etag(file_name, content):
    """Return a git blob id for a JSON file and a SHA-256 for any other, as the hub does for small and large files."""
    if file_name.endswith(".json"):
        return hashlib.sha1(b"blob %d\0" % len(content) + content).hexdigest()
    return hashlib.sha256(content).hexdigest()
