"""docs/api.md is what the docstrings say, and leaves nothing public undescribed."""

import ast

import pytest

from specparity import harness
from tools import api_reference
from tools.api_reference import PAGE, Page, build, definitions, text

UNDESCRIBED = '''
class Record:
    """A record."""

    told: int = field(default=3, metadata={})
    """How many."""
    untold: str | None = None

    def method(self) -> None: ...
'''


@pytest.fixture(scope="module")
def page():
    return build()


def test_the_page_is_current(page):
    assert PAGE.read_text(encoding="utf-8") == text(page), f"run `python -m {api_reference.__name__}`"


def test_everything_listed_is_described(page):
    assert page.undescribed == [], "give each of these a docstring"


def test_every_public_name_has_one_entry(page):
    assert [name for name in harness.__all__ if page.blocks.count(f"### {name}") != 1] == []


def test_a_member_without_a_docstring_is_noticed():
    page = Page()
    page.members(next(definitions(ast.parse(UNDESCRIBED).body)), object)
    assert page.undescribed == ["Record.untold", "Record.method"]
    assert "| `told: int = 3` | How many. |" in page.blocks[0]
