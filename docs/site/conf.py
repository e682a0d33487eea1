"""Sphinx's settings for the site. The pages are plain Markdown, kept where GitHub shows them."""

import os
import re
from pathlib import Path
from typing import Any

from autoapi._parser import Parser

ROOT = Path(__file__).resolve().parents[2]

project = html_title = "Shardwright"
root_doc = "README"
include_patterns = ["*.md", "docs/**.md"]
exclude_patterns = [".*", "build*"]
extensions = ["autoapi.extension", "breathe", "myst_parser", "sphinx.ext.napoleon"]
myst_heading_anchors = 4
suppress_warnings = [
    "misc.highlighting_failure",  # Output in a console block is not shell.
    "duplicate_declaration.cpp",  # Every header opens the same namespace.
    "autoapi.python_import_resolution",  # It misses private constants that are set in a tuple.
]
smartquotes = False  # It would turn --overwrite into a dash and a word.
default_role = "literal"  # Docstrings write `code` as Markdown does.

html_theme = "furo"
html_show_copyright = False
html_copy_source = False
toc_object_entries_show_parents = "hide"
maximum_signature_line_length = 90

# AutoAPI parses the package and does not import it, so the site needs no build and no PyTorch.
autoapi_dirs = [str(ROOT / "python/shardwright")]
autoapi_generate_api_docs = autoapi_add_toctree_entry = False
autodoc_use_legacy_class_based = True  # AutoAPI's directives build on those classes.
autodoc_member_order = "groupwise"
napoleon_use_ivar = True
# AutoAPI reads only the first statement under `if TYPE_CHECKING:`, which has the lazy names.
Parser.parse_if = lambda self, node: [item for child in node.body for item in self.parse(child)]

breathe_projects = {"shardwright": os.path.join(os.environ["SITE_WORK"], "xml")}
breathe_default_project = "shardwright"
breathe_default_members = ("members", "undoc-members")


def navigation(readme: str) -> str:
    """A toctree for each table under "The manual". Sphinx warns of a page that is in none."""
    manual = readme.partition("## The manual")[2]
    trees = []
    for caption, rows in re.findall(r"^\| (\w+) \| \|\n((?:\|.*\n)+)", manual, re.MULTILINE):
        pages = re.findall(r"^\| \[(.*?)\]\((.*?)\)", rows, re.MULTILINE)
        entries = "".join(f"{title} <{path}>\n" for title, path in pages)
        trees.append(f"\n```{{toctree}}\n:hidden:\n:caption: {caption}\n\n{entries}```\n")
    return "".join(trees)


def header_sections() -> str:
    names = sorted(path.name for path in ROOT.glob("*/include/shardwright/*.h"))
    names.remove("shardwright.h")  # It only includes the others.
    return "".join(f"\n## `{name}`\n\n```{{doxygenfile}} {name}\n```\n" for name in names)


def adapt_page(_app: Any, name: str, source: list[str]) -> None:
    # A link to a source file becomes a download. The site has nothing to show for a folder.
    def unless_folder(link: re.Match[str]) -> str:
        return link[1] if ((ROOT / name).parent / link[2]).is_dir() else link[0]

    source[0] = re.sub(r"\[([^\]]+)\]\(([\w./-]+)\)", unless_folder, source[0])
    if name == root_doc:
        source[0] += navigation(source[0])
    elif name == "docs/reference/cpp-api":
        source[0] += header_sections()


def setup(app: Any) -> None:
    app.connect("source-read", adapt_page)
