"""Length units in the header of a text table: in column names, a unit row or a comment."""

import re
from collections.abc import Sequence
from pathlib import Path

from pc3d.core.errors import InputError
from pc3d.io.formats.common.normalization import METRES_PER_UNIT

UNIT_METRES = METRES_PER_UNIT | {"km": 1e3, "dm": 0.1, "um": 1e-6, "yd": 0.9144}
_METRE = r"met(er|re)s?"
_UNIT_PATTERNS = {
    "m": rf"m|{_METRE}",
    "km": rf"km|kilo{_METRE}",
    "dm": rf"dm|deci{_METRE}",
    "cm": rf"cm|centi{_METRE}",
    "mm": rf"mm|milli{_METRE}",
    "um": rf"[uµμ]m|micro{_METRE}|microns?",
    "ft": r"(int(ernationa)?l?|i)?(ft|foot|feet)|(ft|foot|feet)int(ernationa)?l?",
    "us-ft": r"(us(survey)?|survey|u?s?s)(ft|foot|feet)|(ft|foot|feet)us(survey)?",
    "in": r"in(ch(es)?)?",
    "yd": r"yd|yards?",
}
_VERTICAL_DATUM = r"(a?m?sl|ü?nh?n|üm|aod|a?hd|nap|ngf|navd(88)?|ngvd(29)?|hae)?"
_UNIT_REGEXES = {unit: re.compile(rf"(in)?({pattern}){_VERTICAL_DATUM}") for unit, pattern in _UNIT_PATTERNS.items()}
_ANGLE = re.compile(r"\b(lat|lon|lng|latitude|longitude|deg|degrees?)\b|°", re.IGNORECASE)
_HORIZONTAL, _VERTICAL = "horizontal|xy", "vertical|z|elevations?|heights?"
_ALL_AXES = (
    "coordinates?|coords?|x,? ?y,? ?z|points?|positions?|linear|length|distance|spatial|values|all"
    "|file|data|output|export|project|map"
)
# As in "units: feet", "vertical unit = m" and "coordinates are in mm".
_UNIT_COMMENT = re.compile(
    rf"\b(?:(?:(?P<all>{_ALL_AXES})|(?P<xy>{_HORIZONTAL})|(?P<z>{_VERTICAL})|(?P<other>\w+))[ _]?)?"
    r"(?:units?\"?(?P<assignment> ?[:=,;|\t])?(?: are| is)?| (?:are )?(?=in ))"
    r"[\s\"(\[]*(?P<unit>[^,;|()\[\]\t\"]+)",
    re.IGNORECASE,
)
_OTHER_QUANTITY = re.compile(r"range|accuracy|precision|tolerance", re.IGNORECASE)
_UNIT_SYNONYM = re.compile(r"\b(uom|units? of measure(ment)?|einheit(en)?)\b", re.IGNORECASE)
# As in "Coordinates (ft)", "CRS: Texas Central (ftUS)" and "feet".
_IMPLICIT_UNIT = re.compile(
    r"[#/%\s]*+(?:(?:coordinates?|coords?|xyz|(?:crs|srs|projection)\b[^(\[]*)\s*[(\[](?P<bracketed>[^)\]]*).*"
    r"|(?P<bare>[a-z][a-z .-]+))",
    re.IGNORECASE,
)
# A system of units, or a device model as in "Unit: VLP-16".
_NOT_A_LENGTH_UNIT = re.compile(r"^(metric|si)\b|\d", re.IGNORECASE)
_MAX_COMMENT_LENGTH = 500


def parse_unit(text: str) -> str | None:
    """Return the key in `UNIT_METRES` that `text` spells, or None."""
    word = re.sub(r"[\W_]", "", text.lower())
    return next((unit for unit, regex in _UNIT_REGEXES.items() if regex.fullmatch(word)), None)


def reject_angles(path: Path, texts: Sequence[str]) -> None:
    """Raise if any of the column names or units in `texts` is geographic."""
    if _ANGLE.search(" ".join(texts).replace("_", " ")):
        raise InputError(f"{path}: its coordinates are longitude and latitude; reproject it to metres")


def parse_unit_row(fields: Sequence[str], axis_indices: Sequence[int]) -> list[str]:
    """Return the unit text of x, y and z in a row below the header; empty if it has none."""
    fields = [field.strip("#/%-=_()[] ") for field in fields]
    texts = [fields[index] if index < len(fields) else "" for index in axis_indices]
    if all(map(parse_unit, texts)) or (texts[0] == texts[1] and any(texts)):
        return texts
    # Between spaces, a column without a unit shifts the fields after it.
    units = {parse_unit(field) for field in fields} - {None}
    return [" and ".join(sorted(map(str, units)))] * 3 if any(texts) and units else [""] * 3


def parse_unit_comment(line: str) -> list[list[str]]:
    """Return the unit text of x, y and z for each unit declaration in a comment or title line."""
    declarations = []
    line = _UNIT_SYNONYM.sub("units", line[:_MAX_COMMENT_LENGTH])
    if (match := _IMPLICIT_UNIT.fullmatch(line)) and parse_unit(text := match["bracketed"] or match["bare"] or ""):
        declarations.append([text] * 3)
    # A declaration may start inside the free text that ends the previous one.
    position = 0
    while match := _UNIT_COMMENT.search(line, position):
        position, words = match.start("unit"), match["unit"].split()
        prefixes = (" ".join(words[:word_count]) for word_count in range(min(len(words), 4), 0, -1))
        text = next((prefix for prefix in prefixes if prefix != "in" and parse_unit(prefix)), "")
        if match["other"]:
            if _OTHER_QUANTITY.fullmatch(match["other"]) or parse_unit(text) in (None, "m"):
                continue
            text = match[0]  # no unit, because "spacing in mm" may not apply to coordinates
        elif not text and match["assignment"] and match["unit"].strip()[:1].isalpha():
            text = "" if _NOT_A_LENGTH_UNIT.search(match["unit"].strip()) else match["unit"].strip()
        declarations.append([text * (not match["z"])] * 2 + [text * (not match["xy"])])
    return declarations


def resolve_units(path: Path, declarations: Sequence[Sequence[str]]) -> list[str] | None:
    """Return the units of x, y and z that all `declarations` agree on; None if there are none."""
    hint = f"pass --units with one of {', '.join(METRES_PER_UNIT)}"
    axis_units: list[str] = []
    for axis, name in enumerate("xyz"):
        texts = {declaration[axis] for declaration in declarations} - {""}
        if unknown_units := sorted(text for text in texts if parse_unit(text) is None):
            raise InputError(f"{path}: unknown unit {unknown_units[0]!r} for {name}; {hint}")
        units = sorted({str(parse_unit(text)) for text in texts})
        if units == ["ft", "us-ft"]:  # "feet" is also short for US survey feet
            units = ["us-ft"]
        if len(units) > 1:
            raise InputError(f"{path}: conflicting units {units} for {name}; {hint}")
        axis_units.append(units[0] if units else "")
    x_unit, y_unit, z_unit = axis_units
    if not (horizontal_unit := x_unit or y_unit) and z_unit not in ("", "m"):
        raise InputError(f"{path}: the header declares {z_unit} for z and no unit for x and y; add it, or {hint}")
    return [unit or horizontal_unit or "m" for unit in axis_units] if any(axis_units) else None
