"""Every Python example in the documentation runs."""

import re
import textwrap
from contextlib import ExitStack
from pathlib import Path

import pytest

from timbrel_app.server.hosting import Server

REPOSITORY_ROOT = Path(__file__).parents[2]
PYTHON_BLOCK = re.compile(r"^ *```py(?:thon)?\n(.*?)^ *```", re.DOTALL | re.MULTILINE)
DOCUMENTED_SERVER_URL = "http://127.0.0.1:8765/v1"


def extract_examples(page_path):
    """Return the source of each Python block, padded so that a traceback gives the page's line numbers."""
    markdown = page_path.read_text(encoding="utf-8")
    return [
        "\n" * markdown.count("\n", 0, match.start(1)) + textwrap.dedent(match[1])
        for match in PYTHON_BLOCK.finditer(markdown)
    ]


PAGE_PATHS = [REPOSITORY_ROOT / "README.md", *sorted((REPOSITORY_ROOT / "docs").rglob("*.md"))]
EXAMPLE_PAGES = [path.relative_to(REPOSITORY_ROOT).as_posix() for path in PAGE_PATHS if extract_examples(path)]


@pytest.fixture
def example_files(released_files, data_directory, tmp_path, monkeypatch):
    """Change to a directory that has the files that the examples name, and save the stack that they name."""
    monkeypatch.chdir(tmp_path)
    Path("scene.txt").write_text("Anna: Hello, Siobhan.\nBob: Good night.\n")
    Path("my-recordings").symlink_to(released_files / "recordings")  # whose transcriptions are cached
    stack_json = (data_directory / "stacks/Bedtime.json").read_text()
    (data_directory / "stacks/warm.json").write_text(stack_json.replace("Bedtime", "warm"))


def test_documentation_has_examples():
    assert any(page.endswith("python-api.md") for page in EXAMPLE_PAGES)


@pytest.mark.network
@pytest.mark.usefixtures("example_files", "stop_training_early")
@pytest.mark.parametrize("page", EXAMPLE_PAGES)
def test_page_examples_run(engine, page):
    """A page's examples run in order in one namespace, which starts with an `engine`."""
    page_path = REPOSITORY_ROOT / page
    namespace = {"engine": engine}
    for source in extract_examples(page_path):
        with ExitStack() as exit_stack:
            if DOCUMENTED_SERVER_URL in source:
                # The documented port may be in use, so a client example gets a server on a free one.
                server_url = exit_stack.enter_context(Server(port=0).serving(engine))
                source = source.replace(DOCUMENTED_SERVER_URL, server_url)
            exec(compile(source, str(page_path), "exec"), namespace)
