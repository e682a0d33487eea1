"""The summary as an SVG picture."""

import statistics
from html import escape

from summary import Comparison

LEFT, WIDTH, RIGHT, BAR, GAP = 310, 330, 230, 12, 11
OURS, LIMIT, PEER = "#1f6fd0", "#9aa3ad", "#e08a2e"


def draw_row(row: Comparison, top: int) -> list[str]:
    """On a scale of its own, on which the slowest bar fills the width."""
    ours, peer = statistics.median(row.ours), row.fastest_peer
    bars = [("Shardwright", ours, OURS)]
    bars += [(*peer, PEER)] if peer else []
    bars += [("bare loop", statistics.median(row.limit), LIMIT)] if row.limit else []
    longest = max(*(seconds for _, seconds, _ in bars), 1e-9)
    job = escape(row.job.replace("`", "").replace("*", ""))
    parts = [f'<text x="{LEFT - 10}" y="{top + BAR - 2}" text-anchor="end">{job}</text>']
    if peer and ours > 0:
        place = f'x="{LEFT - 10}" y="{top + 2 * BAR}" text-anchor="end"'
        parts.append(f'<text {place} font-weight="bold">{peer[1] / ours:.1f}\u00d7 as fast</text>')
    for label, seconds, colour in bars:
        width = max(WIDTH * seconds / longest, 1)
        place = f'x="{LEFT}" y="{top}" width="{width:.0f}" height="{BAR - 1}"'
        beside = f'x="{LEFT + width + 5:.0f}" y="{top + BAR - 2}"'
        parts.append(f'<rect {place} fill="{colour}"/>')
        parts.append(f"<text {beside}>{seconds:.2f} s {escape(label)}</text>")
        top += BAR
    return parts


def draw(rows: list[Comparison]) -> str:
    tops = range(34, 34 + (len(rows) + 1) * (3 * BAR + GAP), 3 * BAR + GAP)
    return "\n".join(
        [
            f'<svg xmlns="http://www.w3.org/2000/svg" width="{LEFT + WIDTH + RIGHT}" '
            f'height="{tops[-1]}" font-family="sans-serif" font-size="11">',
            '<rect width="100%" height="100%" fill="white"/>',
            f'<text x="{LEFT}" y="18" font-weight="bold">Seconds on 2 ranks; shorter is better. '
            "Each job has its own scale</text>",
            *(part for row, top in zip(rows, tops, strict=False) for part in draw_row(row, top)),
            "</svg>\n",
        ]
    )
