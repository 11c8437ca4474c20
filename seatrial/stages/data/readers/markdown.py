"""Tables as Markdown, for the readers that find them."""


def markdown_table(rows: list[list[str]]) -> str:
    """The first row is the header. Short rows are filled, since a renderer drops what is wider."""
    width = max(map(len, rows))
    cells = [[" ".join(cell.split()).replace("|", r"\|") for cell in row] for row in rows]
    cells.insert(1, ["---"] * width)
    return "\n".join(f"| {' | '.join(row + [''] * (width - len(row)))} |" for row in cells)
