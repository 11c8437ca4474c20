"""Tables as Markdown, for the readers that find them."""

_MOST_CELLS_A_CELL = 50


def markdown_table(rows: list[list[str]]) -> str:
    """The first row is the header. Short rows are filled, since a renderer drops what is wider."""
    width = max(map(len, rows))
    cells = [[" ".join(cell.split()).replace("|", r"\|") for cell in row] for row in rows]
    # One wide row among many would make the text grow as their product.
    is_sparse = width * len(rows) > _MOST_CELLS_A_CELL * sum(map(len, rows))
    for row in cells[:1] if is_sparse else cells:
        row += [""] * (width - len(row))
    cells.insert(1, ["---"] * width)
    return "\n".join(f"| {' | '.join(row)} |" for row in cells)
