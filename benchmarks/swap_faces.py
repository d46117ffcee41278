"""`swap-faces` beside Venkataraman et al.'s settings: speed, share of faces swapped, and how far the landmarks differ.

    python benchmarks/swap_faces.py one-core FACES     # images a second at three sizes, without controls
    python benchmarks/swap_faces.py command FACES      # the whole command on 3,000 faces, with controls
    python benchmarks/swap_faces.py landmarks FACES

FACES is a folder of portraits, which are resized to each size. The result is CSV on standard output.
"""

import os
import subprocess
import sys
import time
from itertools import cycle, islice
from pathlib import Path
from tempfile import TemporaryDirectory

import click
import cv2
import dlib
import numpy as np
import pandas as pd

from routelens.data.images import find_images, read_image
from routelens.parts.landmark_model import find_landmark_model
from routelens.parts.landmarks import FaceFinder
from routelens.parts.pairing import PARTS
from routelens.parts.photo import Photo, PhotoSwapper, Recipe

SIZES = [(128, 128), (200, 240), (400, 480)]
ROUNDS = 5


class AuthorsSettings:
    """The whole image, upsampled once, goes to the detector; every detection is swapped."""

    def __init__(self):
        self.detector = dlib.get_frontal_face_detector()
        self.predictor = dlib.shape_predictor(str(find_landmark_model()))
        self.random = np.random.default_rng(0)

    def landmarks(self, bgr):
        """The 68 points of each face, the largest face last."""
        grey = cv2.cvtColor(bgr, cv2.COLOR_BGR2GRAY)
        boxes = sorted(self.detector(grey, 1), key=lambda box: box.area())
        return [np.int32([(p.x, p.y) for p in self.predictor(grey, box).parts()]) for box in boxes]

    def swap_all(self, photos, out):
        out.mkdir(exist_ok=True)
        for photo in photos:
            self.swap(photo, out)

    def swap(self, photo, out):
        image = cv2.imread(str(photo))
        for points in self.landmarks(image):
            boxes = self.random.permutation([cv2.boundingRect(points[part]) for part in PARTS.values()])
            views = [image[y : y + height, x : x + width] for x, y, width, height in boxes]
            if all(view.size for view in views):
                patches = [cv2.resize(views[index ^ 1], view.shape[1::-1]) for index, view in enumerate(views)]
                for view, patch in zip(views, patches, strict=True):
                    view[...] = patch
                cv2.imwrite(str(out / photo.name), image)


def resized_copies(faces, size, count, scratch):
    folder = scratch / f"{size[0]}x{size[1]}"
    folder.mkdir()
    for index, name in enumerate(islice(cycle(find_images(faces)), count)):
        image = cv2.resize(cv2.imread(str(faces / name)), size, interpolation=cv2.INTER_CUBIC)
        cv2.imwrite(str(folder / f"{index}.jpg"), image)
    return folder, sorted(folder.iterdir())


def clocks():
    """Seconds on the wall, and CPU seconds of this process and of the children that have ended."""
    return np.array([time.perf_counter(), sum(os.times()[:4])])


def one_core(faces, scratch, count, _runs):
    """The two take turns on the same files. Loading the models is left out of both."""
    theirs = AuthorsSettings()
    for size in SIZES:
        folder, photos = resized_copies(faces, size, count or 300, scratch)
        ours = PhotoSwapper(folder, scratch / f"ours-{folder.name}", Recipe(controls=False), find_landmark_model())
        seconds = np.zeros((2, 2))
        for share in np.array_split(photos, ROUNDS):
            start = clocks()
            theirs.swap_all(share, scratch / f"theirs-{folder.name}")
            middle = clocks()
            for photo in share:
                ours.swap(Photo(photo.name), None)
            seconds += middle - start, clocks() - middle
        yield speeds(folder.name, len(photos), *seconds)


def command(faces, scratch, count, runs):
    """Ours is timed from the start of its process, and theirs from the loading of its models.

    Their one run is cut into shares, and a whole run of ours lies between each two.
    """
    folder, photos = resized_copies(faces, (200, 240), count or 3000, scratch)
    first, *shares = np.array_split(photos, runs + 1)
    start, ours = clocks(), []
    theirs = AuthorsSettings()
    theirs.swap_all(first, scratch / "theirs")
    for run, share in enumerate(shares):
        arguments = ["swap-faces", "--in", folder, "--out", scratch / f"ours-{run}"]
        before = clocks()
        subprocess.run([sys.executable, "-m", "routelens", *arguments], check=True, stdout=sys.stderr)
        ours.append(clocks() - before)
        theirs.swap_all(share, scratch / "theirs")
    their_seconds = clocks() - start - sum(ours)
    return [speeds(folder.name, len(photos), their_seconds, seconds) for seconds in ours]


def speeds(size, count, their_seconds, our_seconds):
    ratio, cpu_ratio = their_seconds / our_seconds
    return {
        "size": size,
        "faces": count,
        "theirs_per_second": count / their_seconds[0],
        "ours_per_second": count / our_seconds[0],
        "ratio": ratio,
        "cpu_ratio": cpu_ratio,
    }


def landmarks(faces, scratch, count, _runs):
    """Mean distance between the two sets of 68 points, in % of the distance between the eyes' centres."""
    theirs, ours = AuthorsSettings(), FaceFinder(find_landmark_model())
    sets = {"as given": [faces / name for name in find_images(faces)]}
    for size in SIZES[1:]:
        _, sets[f"{size[0]}x{size[1]}"] = resized_copies(faces, size, count or 300, scratch)
    for size, photos in sets.items():
        found = [(theirs.landmarks(cv2.imread(str(photo))), ours.find(read_image(photo))) for photo in photos]
        distances = [distance(each[-1], face.landmarks) for each, face in found if each and face]
        yield {
            "size": size,
            "faces": len(photos),
            "theirs_found": sum(bool(each) for each, _ in found),
            "ours_found": sum(bool(face) for _, face in found),
            "distance_percent": np.mean(distances),
        }


def distance(reference, points):
    eyes = reference[PARTS["left_eye"]].mean(0) - reference[PARTS["right_eye"]].mean(0)
    return 100 * np.linalg.norm(points - reference, axis=1).mean() / np.linalg.norm(eyes)


MEASURES = {"one-core": one_core, "command": command, "landmarks": landmarks}


@click.command(help=__doc__)
@click.argument("measure", type=click.Choice(list(MEASURES)))
@click.argument("faces", type=click.Path(exists=True, file_okay=False, path_type=Path))
@click.option("--count", type=int, help="Faces at each size.")
@click.option("--runs", default=3, show_default=True, help="Runs of the whole command.")
def main(measure, faces, count, runs):
    cv2.setNumThreads(1)
    with TemporaryDirectory() as scratch:
        table = pd.DataFrame(MEASURES[measure](faces, Path(scratch), count, runs))
    click.echo(table.to_csv(index=False, float_format="%.2f"), nl=False)


if __name__ == "__main__":
    main()
