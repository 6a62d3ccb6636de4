"""Markdown tables, which are printed and saved row by row."""

import math
from pathlib import Path
from statistics import median

RESULTS = Path("results")


class Table:
    def __init__(self, name, *header):
        RESULTS.mkdir(exist_ok=True)
        self._path = RESULTS / f"{name}.md"
        self._path.write_text("")
        self.add(*header)
        self.add(*["---"] * len(header))

    def add(self, *cells):
        line = "| " + " | ".join(map(str, cells)) + " |"
        print(line, flush=True)
        with self._path.open("a", encoding="utf-8") as file:
            print(line, file=file)


def spread(values, form=".1f"):
    """The median, and in brackets the range. A dash is a goal that was not reached."""
    middle, low, high = (
        f"{x:{form}}" if math.isfinite(x) else "–"
        for x in (median(values), min(values), max(values))
    )
    return middle if low == high else f"{middle} ({low} to {high})"
