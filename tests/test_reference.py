"""docs/reference/ is what `python -m tools.reference` writes, and describes all that is public."""

import inspect
import re

import pytest

from tools import reference
from tools.reference import BLOCK, COMMANDS, PUBLIC, docstring, listed, members, parameters

PAGES = reference.read_pages()


@pytest.mark.parametrize("page", PAGES)
def test_the_page_is_current(page):
    assert PAGES[page] == reference.rendered(page, PAGES), "run python -m tools.reference"


def test_every_public_name_and_command_has_one_place():
    assert sorted(name for name, _ in reference.places(PAGES)) == sorted([*PUBLIC, *COMMANDS])


def introductions():
    """For each name, the prose at the top of its page and of its section, which explains the shared arguments."""
    for text in PAGES.values():
        top, *sections = re.split(r"^## ", BLOCK.sub(r"\1", text), flags=re.MULTILINE)
        for section in sections:
            for names in re.findall(r"<!-- generated: ([^>]*) -->", section):
                yield from ((name, top + section) for name in names.split() if name in PUBLIC)


def lacking(label, value, introduction, called=True):
    if value is None or not (text := docstring(value)):
        yield f"{label} has no docstring"
    elif called:
        own = {x.name for x in parameters(value)}
        explained = set(re.findall(r"\w+", " ".join(re.findall(r"`([^`]+)`", text + introduction))))
        yield from (f"{label} does not explain {name}" for name in own - explained - listed(value, "Args"))
        yield from (f"{label} has no argument {name}" for name in listed(value, "Args") - own)


def test_every_name_member_and_argument_is_described():
    problems = []
    for name, introduction in introductions():
        problems += lacking(name, value := PUBLIC[name], introduction, reference.is_called(name))
        for key, member in members(value).items() if inspect.isclass(value) else ():
            problems += lacking(f"{name}.{key}", member, introduction + docstring(value), inspect.isfunction(member))
    assert not problems, "\n".join(problems)


def test_what_is_missing_is_named():
    def method(self, x, size, _private=0):
        """Of `x`.

        Args:
            length: What it was once called.
        """

    assert list(lacking("f", method, "")) == ["f does not explain size", "f has no argument length"]
    assert list(lacking("f", lambda: 0, "")) == ["f has no docstring"]
