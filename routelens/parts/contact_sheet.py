"""A few faces before and after the swap, to check by eye."""

from collections.abc import Iterable
from typing import NamedTuple

import numpy as np
from PIL import Image, ImageDraw

TILE, GAP, HEADER = 160, 4, 24  # pixels
MARGIN = 0.25  # of the face's width, shown on each side of it


class SheetRow(NamedTuple):
    name: str
    before: np.ndarray
    face: list[int]  # x, y, width, height
    landmarks: list[list[int]]
    boxes: dict[str, list[int]]
    after: dict[str, np.ndarray]


def contact_sheet(rows: Iterable[SheetRow]) -> Image.Image:
    return titled_grid([_tiles(row) for row in rows], TILE)


def titled_grid(tiles: list[dict[str, Image.Image]], side: int) -> Image.Image:
    """Rows of square images, each under the heading that is its key."""
    titles = list(dict.fromkeys(title for row in tiles for title in row))
    step = side + GAP
    sheet = Image.new("RGB", (len(titles) * step + GAP, HEADER + len(tiles) * step), "white")
    for column, title in enumerate(titles):
        left = GAP + column * step
        middle = (left + side / 2, HEADER / 2)
        ImageDraw.Draw(sheet).text(middle, title.replace("_", " "), fill="black", anchor="mm", font_size=14)
        for index, row in enumerate(tiles):
            if title in row:
                sheet.paste(row[title], (left, HEADER + index * step))
    return sheet


def _tiles(row: SheetRow) -> dict[str, Image.Image]:
    x, y, width, height = row.face
    side = round(max(width, height) * (1 + 2 * MARGIN))
    left, top = x + (width - side) // 2, y + (height - side) // 2
    marked = "landmarks" if row.landmarks else "boxes"
    tiles = {
        title: Image.fromarray(image).crop((left, top, left + side, top + side)).resize((TILE, TILE))
        for title, image in {"before": row.before, marked: row.before, **row.after}.items()
    }
    name = row.name.encode(errors="replace").decode()[-22:].replace("\n", " ")
    ImageDraw.Draw(tiles["before"]).text((3, TILE - 3), name, anchor="ld", font_size=12, stroke_width=1, stroke_fill=0)
    draw = ImageDraw.Draw(tiles[marked])
    for point in (np.reshape(row.landmarks, (-1, 2)) + 0.5 - (left, top)) * TILE / side:
        draw.circle(point.round().tolist(), radius=1, fill="lime")
    for x, y, width, height in [] if row.landmarks else row.boxes.values():
        corners = (np.array([x, y, x + width, y + height]) - (left, top, left, top)) * TILE / side
        draw.rectangle(corners.round().tolist(), outline="lime")
    return tiles
