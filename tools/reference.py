"""Writes the generated parts of docs/reference/. Run `python -m tools.reference` after changing a docstring or a flag.

A page is ordinary Markdown. What stands between `<!-- generated: NAMES -->` and `<!-- end -->` is replaced by the
entries of those names: public ones such as `mn.fit` and `nn.Linear`, keys of `RESULTS`, and commands such as `train`.

A docstring is Markdown too. It may have the sections `Args:`, `Attributes:` and `Methods:`, whose indented items are
`name: text` or `name, name: text`. A member that is listed there gets no entry of its own.
"""

from __future__ import annotations

import argparse
import inspect
import json
import re
import textwrap
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

import meganeura as mn
from meganeura.cli import _COMMANDS as COMMANDS
from meganeura.inspect.profile import Measured, Profile
from meganeura.inspect.report import Report
from meganeura.models.bert import TextEncoder
from meganeura.models.encoder import Labelled
from meganeura.models.language import LanguageModel
from meganeura.models.preprocessing import ImageModel
from meganeura.models.saving import Savable
from meganeura.models.tokenizer import Tokenizer
from meganeura.models.whisper import Whisper

FOLDER = Path(__file__).parents[1] / "docs" / "reference"
PACKAGES = {"mn": mn, "nn": mn.nn, "data": mn.data, "models": mn.models, "mn.random": mn.random}
EXPORTED = {
    f"{prefix}.{name}": value
    for prefix, package in PACKAGES.items()
    for name in package.__all__
    if not inspect.ismodule(value := getattr(package, name))
}
# Users are given these objects, and never import their classes. Each has its heading, and what a user would call it.
RESULTS = {
    "Report": (Report, "report"),
    "Profile": (Profile, "profile"),
    "Measured": (Measured, "measured"),
    "PretrainedModel": (Savable, "model"),
    "LanguageModel": (LanguageModel, "model"),
    "TextEncoder": (TextEncoder, "model"),
    "Classifier": (Labelled, "model"),
    "ImageModel": (ImageModel, "model"),
    "Whisper": (Whisper, "whisper"),
    "Tokenizer": (Tokenizer, "tokenizer"),
}
PUBLIC: dict[str, Any] = EXPORTED | {name: kind for name, (kind, _) in RESULTS.items()}
_NOT_CONSTRUCTED = {*RESULTS, "mn.Tensor", "mn.Program", "mn.History", "mn.Run", "mn.Error"}
_WIDTH = 120

BLOCK = re.compile(r"(<!-- generated: (?P<names>[^>]*) -->\n).*?(<!-- end -->)", re.DOTALL)
_SECTION = re.compile(r"(Args|Attributes|Methods):\n(.*)", re.DOTALL)


def docstring(value: Any) -> str:
    """Its own: neither an inherited one, nor the one that a dataclass makes up."""
    text = (vars(value).get("__doc__") if inspect.isclass(value) else value.__doc__) or ""
    return "" if inspect.isclass(value) and text.startswith(f"{value.__name__}(") else inspect.cleandoc(text)


def _split(body: str) -> list[tuple[list[str], str]]:
    items = (item.partition(": ") for item in re.split(r"\n(?=\S)", textwrap.dedent(body)))
    return [(names.split(", "), text) for names, _, text in items]


def _items(value: Any, *sections: str) -> list[tuple[list[str], str]]:
    found = filter(None, map(_SECTION.fullmatch, docstring(value).split("\n\n")))
    return [item for x in found if x[1] in sections for item in _split(x[2])]


def listed(value: Any, *sections: str) -> set[str]:
    """The names in those sections of its docstring."""
    return {name for names, _ in _items(value, *sections) for name in names}


def members(kind: type) -> dict[str, Any]:
    """The methods, properties and fields that are not described under a public base, or in the class's docstring."""
    bases = [base for base in kind.__mro__[1:] if base in PUBLIC.values()]
    own = [x for x in kind.__mro__ if x.__module__.startswith("meganeura") and not any(issubclass(b, x) for b in bases)]
    found: dict[str, Any] = dict.fromkeys(getattr(kind, "__dataclass_fields__", ()))
    for name, member in (item for owner in own for item in vars(owner).items()):
        if name.startswith("_") or not (inspect.isfunction(member) or isinstance(member, property | staticmethod)):
            continue
        # An override needs no entry if it has nothing to add, as a layer's `forward(x)` has not.
        adds = docstring(member) or (name == "forward" and len(parameters(member)) > 1)
        if adds or not any(hasattr(base, name) for base in bases):
            found.setdefault(name, member)
    return {name: x for name, x in found.items() if name not in listed(kind, "Attributes", "Methods")}


def parameters(function: Any) -> list[inspect.Parameter]:
    """Those that a user passes: not a method's first, nor private ones."""
    if inspect.isclass(function):
        return [] if function.__init__ is object.__init__ else parameters(function.__init__)
    found = list(inspect.signature(function).parameters.values())
    return [x for x in (found if function in EXPORTED.values() else found[1:]) if not x.name.startswith("_")]


def is_called(name: str) -> bool:
    return name not in _NOT_CONSTRUCTED


def _spelled(value: Any) -> str:
    if isinstance(value, str):
        return json.dumps(str(value))
    return "..." if value is ... else repr(value).replace("e-0", "e-")


def _signature(call: str, function: Any) -> str:
    words: list[str] = []
    for x in (found := parameters(function)):
        if x.kind is x.KEYWORD_ONLY and not any(word.startswith("*") for word in words):
            words.append("*")
        stars = {x.VAR_POSITIONAL: "*", x.VAR_KEYWORD: "**"}.get(x.kind, "")
        words.append(stars + x.name + ("" if x.default is x.empty else f"={_spelled(x.default)}"))
    if unnamed := sum(x.kind is x.POSITIONAL_ONLY for x in found):
        words.insert(unnamed, "/")
    text = textwrap.fill(f"{call}({', '.join(words)})", 88, subsequent_indent="    ", break_on_hyphens=False)
    return f"```\n{text}\n```"


def _heading(name: str) -> str:
    return name.partition(".")[2] or name


def _wrapped(text: str, links: Mapping[str, str], first: str = "") -> str:
    """Strings become code, and public names links. No line breaks in code, where a `+` might then start a list."""
    text = re.sub(r'`[^`]*`|("[^"]*")', lambda x: f"`{x[1]}`" if x[1] else x[0], text)
    text = re.sub(r"(?<!\[)`([\w.]+)`", lambda x: f"[{x[0]}]({links[x[1]]})" if x[1] in links else x[0], text)
    text = re.sub(r"`[^`]*`", lambda x: x[0].replace(" ", "\0"), " ".join(text.split()))
    options: dict[str, Any] = {"break_long_words": False, "break_on_hyphens": False}
    lines = textwrap.fill(text, _WIDTH, initial_indent=first, subsequent_indent=" " * len(first), **options)
    return lines.replace("\0", " ")


def _bullets(items: list[tuple[list[str], str]], links: Mapping[str, str], dot: str = "") -> str:
    texts = (f"{', '.join(f'`{dot}{name}`' for name in names)}: {text}" for names, text in items)
    return "\n".join(_wrapped(text, links, "- ") for text in texts)


def _paragraphs(value: Any, links: Mapping[str, str]) -> Iterator[str]:
    for paragraph in docstring(value).split("\n\n"):
        if section := _SECTION.fullmatch(paragraph):
            if section[1] == "Args":  # the others come last, with the properties
                yield _bullets(_split(section[2]), links)
        elif paragraph.startswith("    "):
            yield f"```\n{textwrap.dedent(paragraph)}\n```"
        elif paragraph.startswith("- "):
            yield "\n".join(_wrapped(item, links, "- ") for item in paragraph[2:].split("\n- "))
        else:
            yield _wrapped(paragraph, links)


def _entry(name: str, links: Mapping[str, str]) -> Iterator[str]:
    value, heading = PUBLIC[name], _heading(name)
    links = {other: link for other, link in links.items() if other != name}
    yield f"### {heading}"
    if is_called(name):
        yield _signature(name, value)
    yield from _paragraphs(value, links)
    found = members(value) if inspect.isclass(value) else {}
    properties = [([key], docstring(x)) for key, x in found.items() if isinstance(x, property)]
    if attributes := _items(value, "Attributes", "Methods") + properties:
        yield _bullets(attributes, links, ".")
    instance = RESULTS[name][1] if name in RESULTS else heading.lower()
    for key, method in found.items():
        if inspect.isfunction(method):
            yield f"#### {heading}.{key}"
            yield _signature(instance if key == "forward" else f"{instance}.{key}", method)
            yield from _paragraphs(method, links)


def _flags(command: str) -> str:
    parser, items = argparse.ArgumentParser(add_help=False), []
    COMMANDS[command].add_arguments(parser)
    for flag in parser._actions:
        names = flag.option_strings[:1] if isinstance(flag, argparse.BooleanOptionalAction) else flag.option_strings
        choices = f" {'|'.join(flag.choices)}" if flag.choices else ""
        words = [flag.help or "", f"(default: {flag.default})" * bool(flag.default and "default" not in str(flag.help))]
        items.append(([name + choices for name in names] or [flag.metavar or flag.dest.upper()], " ".join(words)))
    return _bullets(items, {})


def places(pages: Mapping[str, str]) -> list[tuple[str, str]]:
    """Each name that a page asks for, with that page."""
    return [(name, page) for page, text in pages.items() for x in BLOCK.finditer(text) for name in x["names"].split()]


def read_pages() -> dict[str, str]:
    return {path.name: path.read_text(encoding="utf-8") for path in sorted(FOLDER.glob("*.md"))}


def rendered(page: str, pages: Mapping[str, str]) -> str:
    links = {
        name: f"{home * (home != page)}#{_heading(name).replace('.', '').lower()}"
        for name, home in places(pages)
        if name in PUBLIC
    }

    def filled(block: re.Match[str]) -> str:
        parts = ([_flags(name)] if name in COMMANDS else _entry(name, links) for name in block["names"].split())
        return "{}\n{}\n\n{}".format(block[1], "\n\n".join(x for part in parts for x in part), block[3])

    return BLOCK.sub(filled, pages[page])


if __name__ == "__main__":
    pages = read_pages()
    for page in pages:
        (FOLDER / page).write_text(rendered(page, pages), encoding="utf-8", newline="\n")
