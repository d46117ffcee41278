"""Drawn objects whose parts' boxes are known, so that these tests need neither photos nor dlib."""

import numpy as np
from PIL import Image

HEADER = "image,part,x,y,width,height"
# Each part has its own colour, and the two lamps share one.
PARTS = {
    "left lamp": ((40, 44, 14, 14), 0),
    "right lamp": ((74, 44, 14, 14), 0),
    "grille": ((57, 76, 14, 14), 1),
}


def draw_objects(folder, count=12, names=None):
    """Writes `things/`, `other/` and `boxes.csv`. Returns the rows of the CSV file."""
    random, rows = np.random.default_rng(0), []
    for name in names or [f"{n}.png" for n in range(count)]:
        pixels = random.integers(100, 156, (128, 128, 3), np.uint8)
        for part, ((x, y, width, height), channel) in PARTS.items():
            x, y = random.integers(-2, 3, 2) + np.array([x, y])
            pixels[y : y + height, x : x + width] //= 4
            pixels[y : y + height, x : x + width, channel] += 200
            rows.append(f"{name},{part},{x},{y},{width},{height}")
        for kind, image in {"things": pixels, "other": random.integers(100, 156, pixels.shape, np.uint8)}.items():
            (folder / kind / name).parent.mkdir(parents=True, exist_ok=True)
            Image.fromarray(image).save(folder / kind / name, compress_level=0)
    (folder / "boxes.csv").write_text("\n".join([HEADER, *rows]), encoding="utf-8")
    return rows
