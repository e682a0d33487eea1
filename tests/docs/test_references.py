"""What the manual and the source say of each other is still there."""

import functools
import re

import pytest

from programs import ROOT

PRODUCT = "shard", "formats", "runtime", "python", "launch", "testing", "configs"
QUOTED = re.findall(r"^### (`+)(.*)\1$", (ROOT / "docs/troubleshooting.md").read_text(), re.M)


@functools.cache
def sources():
    """The text of each source file, with string literals that go on over several lines joined."""
    paths = [path for folder in PRODUCT for path in (ROOT / folder).rglob("*")]
    return {
        path: re.sub(r'"\s*\n\s*f?"', "", path.read_text())
        for path in paths
        if path.suffix in (".cpp", ".h", ".py", ".yaml")
    }


def test_every_entry_of_the_troubleshooting_page_quotes_a_message():
    assert len(QUOTED) == (ROOT / "docs/troubleshooting.md").read_text().count("\n### ") > 0


@pytest.mark.parametrize("message", [message for _, message in QUOTED])
def test_a_quoted_message_is_in_the_source(message):
    """One file has all of its fixed parts, each inside a string literal."""
    parts = [part.strip() for part in message.split("...") if part.strip()]
    in_literals = [re.compile(f'".*{re.escape(part)}.*"') for part in parts]
    candidates = (text for text in sources().values() if all(part in text for part in parts))
    assert any(all(part.search(text) for part in in_literals) for text in candidates)


def test_the_pages_that_the_source_names_exist():
    named = {
        (str(path.relative_to(ROOT)), page)
        for path, text in sources().items()
        for page in re.findall(r"\bdocs/[\w/-]+\.md", text)
    }
    assert named
    assert sorted(pair for pair in named if not (ROOT / pair[1]).is_file()) == []
