"""Redraw the manual's figures: ``python docs/figures/make_figures.py [PAGE ...]``.

Each image is the last figure that the examples above it on its page draw.
"""

import contextlib
import re
import sys
import tempfile
from pathlib import Path

import matplotlib.pyplot as plt

ROOT = Path(__file__).resolve().parents[2]
EXAMPLE_OR_IMAGE = re.compile(r"```python\n(.*?)```|!\[[^\]]*\]\((.*?)\)", re.S)


def draw_figures(page):
    """Run the examples of `page` in order, and save the current figure at each image."""
    namespace = {}
    for example, image_path in EXAMPLE_OR_IMAGE.findall(page.read_text(encoding="utf-8")):
        if example:
            exec(example, namespace)
        else:
            plt.savefig(page.parent / image_path, dpi=80, bbox_inches="tight")
    plt.close("all")


if __name__ == "__main__":
    pages = [Path(argument).resolve() for argument in sys.argv[1:]]
    with tempfile.TemporaryDirectory() as directory, contextlib.chdir(directory):
        for page in pages or [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]:
            draw_figures(page)
