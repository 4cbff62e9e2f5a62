"""A local package index that serves small synthetic wheels."""

import hashlib
import io
import random
from urllib.parse import quote, unquote
from zipfile import ZipFile

from support.serving import FileServer

PAYLOAD_BYTES = 200_000


class PackageIndex(FileServer):
    """Serves a wheel at any path that ends in its filename, and a page of all wheels at any path that ends in "/"."""

    def __init__(self, *, lists_hashes=True):
        self.files = {}
        self.lists_hashes = lists_hashes
        super().__init__()

    def add_wheel(self, project, version, members=None, tag="py3-none-any"):
        """Build a wheel of `members` (content by path) and `PROJECT/VERSION.bin`. Returns its manifest entry."""
        members = members or {f"{project}/__init__.py": f"VERSION = {version}"}
        buffer = io.BytesIO()
        with ZipFile(buffer, "w") as archive:
            archive.writestr(f"{project}/{version}.bin", random.Random(project).randbytes(PAYLOAD_BYTES))
            for name, member_content in members.items():
                archive.writestr(name, member_content)
        filename = f"{project}-{version}-{tag}.whl"
        content = buffer.getvalue()
        self.files[filename] = content
        return {
            "project": project,
            "file": filename,
            "url": f"{self.url}/pinned/{filename}",
            "size": len(content),
            "sha256": hashlib.sha256(content).hexdigest(),
        }

    def resolve_resource(self, path):
        if filename := unquote(path.rpartition("/")[2]):
            return path, self.files.get(filename, b""), {}
        return path, self._render_page().encode(), {}

    def _render_page(self):
        links = []
        for filename, content in self.files.items():
            fragment = f"#sha256={hashlib.sha256(content).hexdigest()}" if self.lists_hashes else ""
            links.append(f'<a href="../../files/{quote(filename)}{fragment}">a</a>')
        return "".join(links)
