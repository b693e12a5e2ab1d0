"""Checks of an E57 file's XML section, which libE57Format parses with no limits."""

import struct
from pathlib import Path
from xml.parsers import expat

MAX_XML_DEPTH = 64
_FILE_HEADER = struct.Struct("<24xQQ8x")  # physical offset and logical length of the XML section
_PAGE_BYTES, _CHECKSUM_BYTES = 1024, 4


def validate_xml_section(path: Path) -> None:
    """Raise ValueError for XML that is malformed, too deeply nested or has a document type.

    Deep nesting overflows the library's stack, and entities expand without bound.
    """
    depth = 0

    def enter_element(name: str, attributes: object) -> None:
        nonlocal depth
        if (depth := depth + 1) > MAX_XML_DEPTH:
            raise ValueError(f"XML nesting exceeds {MAX_XML_DEPTH} levels")

    def leave_element(name: str) -> None:
        nonlocal depth
        depth -= 1

    def reject_document_type(*declaration: object) -> None:
        raise ValueError("the XML section has a DOCTYPE declaration")

    parser = expat.ParserCreate()
    parser.StartElementHandler, parser.EndElementHandler = enter_element, leave_element
    parser.StartDoctypeDeclHandler = reject_document_type
    try:
        parser.Parse(_read_xml_section(path), True)
    except (expat.ExpatError, LookupError) as error:
        raise ValueError(f"invalid XML section: {error}") from error


def _read_xml_section(path: Path) -> bytes:
    """Return the section without the checksum at the end of each page."""
    with path.open("rb") as stream:
        offset, length = _FILE_HEADER.unpack(stream.read(48).ljust(48, b"\xff"))
        if offset + length > path.stat().st_size:
            raise ValueError("the XML section extends past the end of the file")
        page_offset = offset % _PAGE_BYTES
        stream.seek(offset - page_offset)
        page_count = (page_offset + length) // (_PAGE_BYTES - _CHECKSUM_BYTES) + 1
        pages = [stream.read(_PAGE_BYTES)[:-_CHECKSUM_BYTES] for _ in range(page_count)]
    return b"".join(pages)[page_offset : page_offset + length]
