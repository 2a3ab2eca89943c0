"""The figures that compare, as an SVG with a panel of bars for each."""

from html import escape

from .rows import Row, quantity

COLUMNS, PANEL_WIDTH, PANEL_HEIGHT, MARGIN, HEADER = 2, 460, 132, 20, 34
LABEL_WIDTH, BAR_WIDTH, BAR_HEIGHT, BAR_PITCH = 180, 245, 16, 22
COLOURS = {"floor": "#8c8c8c", "kube-proxy": "#009e73", "original": "#e69f00", "ours": "#0072b2"}
CLOUD_COLOUR, INK = "#c4c4c4", "#1f2328"


def text(x: float, y: float, words: str, attributes: str = "") -> str:
    return f'<text x="{x:.1f}" y="{y:.1f}" {attributes}>{escape(words)}</text>'


def target_mark(x: float, y: float) -> str:
    return f'<rect x="{x - 1:.1f}" y="{y - 3}" width="2" height="{BAR_HEIGHT + 6}" fill="{INK}"/>'


def panel(row: Row, left: int, top: int) -> list[str]:
    bars = [*([row.alone] if row.alone else []), *row.values.items()]
    scale = BAR_WIDTH / max(row.limit or 0, *(value for _, value in bars))
    shapes, x = [text(left, top + 14, row.figure, 'font-size="14" font-weight="bold"')], left + LABEL_WIDTH
    for number, (name, value) in enumerate(bars):
        y, width = top + 26 + number * BAR_PITCH, max(value * scale, 1)
        colour = COLOURS.get(name, CLOUD_COLOUR)
        shapes.append(text(left, y + 13, name))
        shapes.append(text(x - 8, y + 13, quantity(value, row.unit), 'text-anchor="end"'))
        shapes.append(f'<rect x="{x}" y="{y}" width="{width:.1f}" height="{BAR_HEIGHT}" fill="{colour}"/>')
        if name == "ours" and row.limit is not None:
            shapes.append(target_mark(x + row.limit * scale, y))
    return shapes


def plot(rows: list[Row]) -> str:
    compared = [row for row in rows if row.unit and row.target and not row.is_rate]
    width = 2 * MARGIN + COLUMNS * PANEL_WIDTH
    height = MARGIN + HEADER + -(-len(compared) // COLUMNS) * PANEL_HEIGHT
    shapes = [
        f'<svg xmlns="http://www.w3.org/2000/svg" width="{width}" height="{height}" viewBox="0 0 {width} {height}"'
        f' font-family="Helvetica, Arial, sans-serif" font-size="13" fill="{INK}">',
        "<title>Kuryr beside the floor and the original</title>",
        f'<rect width="{width}" height="{height}" fill="white"/>',
        text(MARGIN, MARGIN + 10, "Shorter is better. Each panel has its own scale. The black mark is the target."),
    ]
    for number, row in enumerate(compared):
        line, column = divmod(number, COLUMNS)
        shapes += panel(row, MARGIN + column * PANEL_WIDTH, MARGIN + HEADER + line * PANEL_HEIGHT)
    return "\n".join([*shapes, "</svg>", ""])
