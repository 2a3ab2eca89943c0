"""The results as Markdown."""

from .results import PEERS, Result, Results
from .rows import ROWS, TIMES, Row, quantity, rows


def origin(result: Result) -> str:
    rounds = min(map(len, result["rounds"].values()))
    return f"{rounds} round{'s' * (rounds != 1)} on {result['date']}. {result['setup']}"


def value(row: Row, peer: str) -> str:
    spread = row.spread(peer)
    return quantity(row.values[peer], row.unit) + ("" if spread is None else f" ({spread:.0%})")


def cells(row: Row) -> list[str]:
    values = [value(row, peer) if peer in row.values else "" for peer in PEERS]
    ratios = ", ".join(f"{ratio:.{2 if ratio >= 0.1 else 3}f} {TIMES} {name}" for name, ratio in row.ratios.items())
    is_fixed = row.target[2:] == f"{row.limit} {row.unit}"
    bound = f" = {quantity(row.limit, row.unit)}" if row.unit and row.limit is not None and not is_fixed else ""
    return [row.figure, *values, ratios, row.target + bound, {True: "yes", False: "**no**", None: ""}[row.met]]


def table(results: Results) -> str:
    all_rows = rows(results)
    origins = list(dict.fromkeys(origin(row.result) for row in all_rows))
    lines = ["| Figure | Floor | kube-proxy | Original | Ours | Ratio | Target | Met | Run |"]
    lines += ["|---|--:|--:|--:|--:|---|---|---|---|"]
    lines += [f"| {' | '.join(cells(row))} | {origins.index(origin(row.result)) + 1} |" for row in all_rows]
    lines += ["", *(f"- Run {number}: {text}" for number, text in enumerate(origins, 1))]
    restless = [
        f"`{name}` ({peer})"
        for name, result in results.items()
        for peer, rounds in result["rounds"].items()
        if any(figures["unsettled_starts"] for figures in rounds)
    ]
    if restless:
        lines.append(f"- The processors did not calm down before some part of: {', '.join(restless)}.")
    if missing := [f"`{name}`" for name in ROWS if name not in results]:
        lines.append(f"- Not measured: {', '.join(missing)}.")
    return "\n".join(lines)
