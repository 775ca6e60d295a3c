"""A bar chart as SVG. It has a background of its own, to be legible on light and dark pages."""

from html import escape

from scripts.benchmarks.report import figure

WIDTH, LEFT, LONGEST, TOP, ROW = 720, 160, 480, 52, 30


def bars(title, values, highlight):
    height, best = TOP + ROW * len(values) + 12, max(values.values())
    lines = [
        f'<svg xmlns="http://www.w3.org/2000/svg" width="{WIDTH}" height="{height}" '
        f'viewBox="0 0 {WIDTH} {height}" role="img" font-family="system-ui, sans-serif" '
        'font-size="14" fill="#1f2328">',
        f"<title>{escape(title)}</title>",
        f'<rect width="{WIDTH}" height="{height}" rx="8" fill="#fff"/>',
        f'<text x="16" y="30" font-weight="600">{escape(title)}</text>',
    ]
    for place, name in enumerate(sorted(values, key=values.get, reverse=True)):
        y, length = TOP + ROW * place, max(1, round(LONGEST * values[name] / best))
        colour = "#2563eb" if name == highlight else "#9ca3af"
        lines += [
            f'<text x="{LEFT - 10}" y="{y + 15}" text-anchor="end">{escape(name)}</text>',
            f'<rect x="{LEFT}" y="{y}" width="{length}" height="20" rx="2" fill="{colour}"/>',
            f'<text x="{LEFT + length + 8}" y="{y + 15}">{figure(values[name])}</text>',
        ]
    return "\n".join([*lines, "</svg>", ""])
