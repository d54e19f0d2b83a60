"""Detection of invalid text labels: numbers stored as text, and variant spellings."""

import re
import unicodedata
from collections import defaultdict
from collections.abc import Sequence

from jaxreg.data.columns import format_truncated_list
from jaxreg.data.settings import MAX_PARAMETERS

# These patterns match NFKC text in which "¤" stands for any currency symbol.
_CURRENCY = r"(?:[A-Z]{0,3}¤|USD|EUR|GBP|CHF|JPY|CNY|INR|CAD|AUD|SEK|NOK|DKK|BRL|Rs\.?|kr\.?)"
_DIGITS = r"(?:\d+(?:[.,'’_ ]\d+)*\.?|[.,]\d+)(?:[eE][-+−]?\d+)?"
_NUMBER = rf"[-+−–(]?\s?(?:{_CURRENCY}\s?)?[-+−–(]?{_DIGITS}(?:[/⁄]\d+)?"
_AMOUNT = re.compile(rf"(?:[<>≤≥~≈±]=?\s?)?{_NUMBER}(?:\s?±\s?{_DIGITS})?\)?(?P<unit>.*)")
_KNOWN_UNIT = re.compile(
    r"\s\D\S{0,7}"  # Any short word after a space.
    rf"|\s?(?:[%‰°]\w?|{_CURRENCY}|[kKM]|bn|[pnμumcdkMG]?(?:g|m|s|[lL]|M|mol|Hz|Pa|V|W|J)|[kKMGT]B"
    r"|min|h|hrs?|d|days?|wks?|mo|y|yrs?|lbs?|oz|ft|in)[23]?(?:/\w+)*"
)
_ORDINAL = re.compile(r"\d+(?:(?:st|nd|rd|th|er|re|e|ère|ème|o)\b(?![-+]\d)|\. \D).*", re.I)
_RANGE = re.compile(
    # The lookahead excludes an exponent, as in "1e-3".
    rf"{_NUMBER}(?!\.?[eE][-−]\d)[^\d\s]{{0,3}}\s?(?:[-–—~]|to\b|\.\.)\s?<?{_NUMBER}(?:\D.*)?"
    rf"|{_NUMBER}(?:\s?\+|-|\s(?:\w+\s)?(?:or|and|&)\s|\splus)\D*"
    r"|\[.*,.*[\])]|\(.*,.*\]|\(.*, .*\)"
)
_MONTH = r"(?:jan|feb|mar|apr|may|jun|jul|aug|sep|oct|nov|dec)(?:[uciyelto][a-z]*|ruary)?\.?"
_DATE = re.compile(
    r"\d{1,4}([-/.])\d{1,2}\1\d{1,4}(?:[ T].*)?"
    r"|[12]\d{3}[-/M](?:0?[1-9]|1[0-2])|(?:0?[1-9]|1[0-2])[-/](?:19|20)\d\d"
    r"|[12]\d{3}[-/ ]?(?:Q[1-4]|W\d\d)|Q[1-4][-/ ]?[12]\d{3}"
    r"|\d{1,2}:\d\d(?::\d\d(?:\.\d+)?)?(?:\s?[ap]m)?"
    rf"|(?:\d{{1,4}}[-/. ]*)?{_MONTH}[-/, ]*\d{{1,4}}(?:,? \d{{4}})?(?:[ T]\d.*)?"
    rf"|\d+[-/, ]+{_MONTH}",
    re.IGNORECASE,
)
_SEASON = re.compile(r"([12]\d{3})[-/](\d\d)")
_SPACE_NOT_BETWEEN_DIGITS = re.compile(r"(?<!\d) | (?!\d)")


def normalize_text(text: str) -> str:
    """Return `text` in NFKC form, with single spaces and no control or formatting characters."""
    if not (text.isascii() and text.isprintable()):
        text = "".join(
            char
            for char in unicodedata.normalize("NFKC", text)
            if char.isspace() or unicodedata.category(char) not in ("Cc", "Cf")
        )
    return " ".join(text.split())


def check_distinct_labels(
    labels: Sequence[object], subject: str, allow_variants: bool = False
) -> None:
    """Raise if `labels` differ only in spaces, Unicode form or type. Case is significant.

    With `allow_variants`, raise only for labels with the same text, such as 1 and "1".
    """
    variants: defaultdict[str, list[object]] = defaultdict(list)
    for label in labels:
        key = str(label)
        if not allow_variants and not (key.isascii() and key.isalnum()):
            # "1 11" and "11 1" are different composite keys.
            key = _SPACE_NOT_BETWEEN_DIGITS.sub("", normalize_text(key))
        variants[key].append(label)
    if len(variants) < len(labels):
        duplicates = [ascii(label) for group in variants.values() if group[1:] for label in group]
        raise ValueError(
            f"{subject} has levels that differ only in spaces, Unicode form or type: "
            f"{format_truncated_list(duplicates)}. Clean it, for example with "
            "`.astype(str).str.normalize('NFKC').str.split().str.join(' ')`."
        )


def find_numeric_text(labels: Sequence[object]) -> list[object]:
    """Return examples if `labels` look like numbers or dates, and otherwise an empty list."""
    labels = labels[:: len(labels) // MAX_PARAMETERS + 1]
    texts = [_normalize_amount(str(label)) for label in labels]
    units = [_get_unit(text) for text in texts]
    # An unknown suffix is a unit if no value has another one: "5ppm" is an amount, "1A" and "1B"
    # are codes.
    suffixes = [unit.strip() for unit in units if unit]
    has_one_unit = len(suffixes) > 1 and len(set(suffixes)) == 1
    is_amount = [
        unit is not None and (has_one_unit or not unit or bool(_KNOWN_UNIT.fullmatch(unit)))
        for unit in units
    ]
    # The ends of a set of ranges, such as "<25" and ">35", are not numbers by themselves.
    has_exact_amount = any(
        flag and text[0] not in "<>≤≥" for flag, text in zip(is_amount, texts, strict=True)
    )
    if not has_exact_amount or 2 * sum(is_amount) < min(len(labels), 10):
        return []
    amounts = [label for label, flag in zip(labels, is_amount, strict=True) if flag]
    other_labels = [label for label, flag in zip(labels, is_amount, strict=True) if not flag]
    return other_labels[:2] + amounts[:3]


def _normalize_amount(text: str) -> str:
    characters = normalize_text(text.replace("ª", "o"))[:80]
    return "".join("¤" if unicodedata.category(char) == "Sc" else char for char in characters)


def _get_unit(text: str) -> str | None:
    """Return what follows a leading number, "" for a date, or None for any other text."""
    season = _SEASON.fullmatch(text)
    if season and (int(season[1]) + 1) % 100 == int(season[2]):
        return None  # Such as "2010-11", a range of two years.
    if _DATE.fullmatch(text):
        return ""
    if _ORDINAL.fullmatch(text) or _RANGE.fullmatch(text):
        return None
    amount = _AMOUNT.fullmatch(text)
    return amount["unit"] if amount else None
