"""Parses XML from outside, within bounds."""

from xml.etree.ElementTree import Element, TreeBuilder
from xml.parsers import expat

DEEPEST = 20
MOST_ELEMENTS = 1_000_000
_LONGEST_TEXT = 300


class FeedError(Exception):
    """The answer says nothing that can be relied on. The text is for an operator."""


def parse(body: bytes) -> Element:
    """Raises FeedError. A document type is refused, since only that can define entities."""
    builder, depth, count = TreeBuilder(), 0, 0

    def start(tag: str, attributes: dict[str, str]) -> None:
        nonlocal depth, count
        depth, count = depth + 1, count + 1
        if depth > DEEPEST:
            raise FeedError(f"its XML is nested more than {DEEPEST} deep")
        if count > MOST_ELEMENTS:
            raise FeedError(f"its XML has more than {MOST_ELEMENTS:,} elements")
        builder.start(tag, attributes)

    def end(tag: str) -> None:
        nonlocal depth
        depth -= 1
        builder.end(tag)

    def doctype(name: str, *_: object) -> None:
        raise FeedError(f"its answer declares the document type {one_line(name)}, which no feed does")

    if not (body := body.lstrip()):
        raise FeedError("its answer is empty")
    parser = expat.ParserCreate()
    parser.buffer_text = True
    parser.StartElementHandler, parser.EndElementHandler = start, end
    parser.CharacterDataHandler, parser.StartDoctypeDeclHandler = builder.data, doctype
    try:
        parser.Parse(body, True)
    except (expat.ExpatError, LookupError, ValueError) as error:  # The last two are for its encoding.
        # GOCDB refuses most queries in plain words, with status 200.
        said = str(error) if count else body[:_LONGEST_TEXT].decode(errors="replace")
        raise FeedError(f"its answer is cut short or is not XML: {one_line(said)}") from None
    return builder.close()


def one_line(text: str) -> str:
    """Short, and without the characters that steer a terminal or the direction of writing."""
    shown = "".join(each if each.isprintable() else " " for each in text.strip()[: 10 * _LONGEST_TEXT])
    line = " ".join(shown.split())
    return line if len(line) <= _LONGEST_TEXT else f"{line[: _LONGEST_TEXT - 3]}..."


def text_of(element: Element, child: str) -> str:
    return one_line(element.findtext(child, ""))
