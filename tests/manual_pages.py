"""Parsers for the pages and tables of the manual."""

import re
from pathlib import Path

ROOT = Path(__file__).parents[1]


def read_page(name):
    return (ROOT / "docs" / name).read_text(encoding="utf-8")


def strip_code_blocks(text):
    return re.sub(r"```.*?```", "", text, flags=re.S)


def read_anchors(path):
    """Return the anchor that GitHub gives each heading of the Markdown file at `path`."""
    headings = re.findall(r"^#+ (.*)", strip_code_blocks(path.read_text(encoding="utf-8")), re.M)
    return {re.sub(r"[^\w -]", "", heading).lower().replace(" ", "-") for heading in headings}


def read_table(text, first_heading):
    table = re.search(rf"^\| {first_heading} .*?(?=\n\n)", text, re.M | re.S).group()
    header, _, *rows = (line.strip("| ").split(" | ") for line in table.splitlines())
    return header, rows


def read_verb_table():
    (_, *models), rows = read_table(read_page("models.md"), "Verb")
    return [
        (verb, model.strip("`"), cell)
        for verbs, *cells in rows
        for verb in re.findall(r"`(\w+)`", verbs)
        for model, cell in zip(models, cells, strict=True)
    ]
