"""The load times as an SVG picture."""

from html import escape

from loads import Summary

LEFT, WIDTH, BAR, GAP = 210, 400, 12, 12
OURS, LIMIT, PEER = "#1f6fd0", "#9aa3ad", "#e08a2e"


def draw(summaries: dict[str, Summary]) -> str:
    """Each row has a scale of its own, on which its slowest bar fills the width."""
    parts, top = [], 34
    for name, summary in summaries.items():
        bars = [("Shardwright", summary.ours, OURS), ("bare loop", summary.limit, LIMIT)]
        bars += [(peer, seconds, PEER) for peer, seconds in list(summary.peers.items())[:1]]
        longest = max(seconds for _, seconds, _ in bars)
        parts.append(
            f'<text x="{LEFT - 10}" y="{top + BAR - 2}" text-anchor="end">{escape(name)}</text>'
        )
        for label, seconds, colour in bars:
            width = max(WIDTH * seconds / longest, 1)
            place = f'x="{LEFT}" y="{top}" width="{width:.0f}" height="{BAR - 1}"'
            beside = f'x="{LEFT + width + 5:.0f}" y="{top + BAR - 2}"'
            parts.append(f'<rect {place} fill="{colour}"/>')
            parts.append(f"<text {beside}>{seconds:.2f} s {escape(label)}</text>")
            top += BAR
        top += GAP
    return "\n".join(
        [
            f'<svg xmlns="http://www.w3.org/2000/svg" width="{LEFT + WIDTH + 150}" height="{top}" '
            'font-family="sans-serif" font-size="11">',
            '<rect width="100%" height="100%" fill="white"/>',
            f'<text x="{LEFT}" y="18" font-weight="bold">Loads on 2 ranks, and the fastest peer; '
            "each row has its own scale</text>",
            *parts,
            "</svg>\n",
        ]
    )
