#!/usr/bin/env python3
"""Draws docs/speed.svg from the tables in docs/benchmarks.md that start with "Job"."""

import html
from pathlib import Path

DOCS = Path(__file__).resolve().parent.parent / "docs"
LABELS, BARS, MARGIN, ROW = 330, 380, 60, 24


def ratios() -> list[tuple[str, float]]:
    found, column = [], None
    for line in (DOCS / "benchmarks.md").read_text(encoding="utf-8").splitlines():
        cells = [cell.strip() for cell in line.strip("|").split("|")]
        if not line.startswith("|"):
            column = None
        elif cells[0] == "Job":
            column = cells.index("Times faster")
        elif column and not cells[0].startswith("-"):
            found.append((cells[0].replace("`", ""), float(cells[column])))
    return found


def main() -> None:
    rows = ratios()
    unit = BARS / max(ratio for _, ratio in rows)
    width, height = LABELS + BARS + MARGIN, ROW * (len(rows) + 2)
    parts = [
        f'<svg xmlns="http://www.w3.org/2000/svg" width="{width}" height="{height}"'
        ' font-family="sans-serif" font-size="13">',
        '<rect width="100%" height="100%" fill="white"/>',
        f'<text x="{LABELS}" y="20" font-weight="bold">Times faster than the replaced tool</text>',
    ]
    for index, (job, ratio) in enumerate(rows):
        top, end = ROW * (index + 1.5), LABELS + round(ratio * unit)
        parts += [
            f'<text x="{LABELS - 8}" y="{top + 13}" text-anchor="end">{html.escape(job)}</text>',
            f'<rect x="{LABELS}" y="{top}" width="{end - LABELS}" height="17" fill="#3572b0"/>',
            f'<text x="{end + 6}" y="{top + 13}">{ratio}</text>',
        ]
    (DOCS / "speed.svg").write_text("\n".join([*parts, "</svg>\n"]), encoding="utf-8")


if __name__ == "__main__":
    main()
