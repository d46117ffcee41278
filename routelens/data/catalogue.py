"""The data sets that have names: where each comes from, and how its paper augments it."""

from dataclasses import dataclass, field, replace
from typing import Any


@dataclass(frozen=True)
class Source:
    folder: str
    url: str = ""
    checksums: dict[str, str] = field(default_factory=dict)  # of the files under `url`
    defaults: dict[str, Any] = field(default_factory=dict)  # training settings
    shape: tuple[int, int, int] = (1, 28, 28)
    canvas: int = 0  # the side to which its images are padded


def _idx_files(*md5s: str) -> dict[str, str]:
    names = [f"{split}-{kind}-ubyte.gz" for split in ("train", "t10k") for kind in ("images-idx3", "labels-idx1")]
    return {name: f"md5:{md5}" for name, md5 in zip(names, md5s, strict=True)}


MNIST = Source(
    "mnist",
    "https://ossci-datasets.s3.amazonaws.com/mnist/",
    _idx_files(
        "f68b3c2dcbeaaa9fbdd348bbdeb94873",
        "d53e105ee54ea40749a09fcbcd1e9432",
        "9fb629c4189551a2d022fa330f9573f3",
        "ec29112dd5afa0611ce80d1b7f02629c",
    ),
    {"shift": 2},
)
NORB_TRAIN, NORB_TEST = (
    "smallnorb-5x46789x9x18x6x2x96x96-training",
    "smallnorb-5x01235x9x18x6x2x96x96-testing",
)

SOURCES = {
    "sample": Source("sample"),
    "mnist": MNIST,
    "mnist-rotated": replace(MNIST, defaults={"rotate": 30.0, "test_rotate": 30.0}),
    "mnist-translated": replace(MNIST, defaults={"size": 36, "fit": "window", "test_shift": 4}, canvas=36),
    "fashion-mnist": Source(
        "fashion-mnist",
        "http://fashion-mnist.s3-website.eu-central-1.amazonaws.com/",
        _idx_files(
            "8d4fb7e6c68d591d4c3dfef9ec88bf0d",
            "25c81989df183df01b3e8a0aad5dffbe",
            "bef4ecab320f06d8554ea6380940ec79",
            "bb300cfdad3c16e7a12a480ee83cd310",
        ),
        {"flip": True},
    ),
    "cifar10": Source(
        "cifar10",
        "https://www.cs.toronto.edu/~kriz/",
        {"cifar-10-binary.tar.gz": "md5:c32a1d4ab5d03f1284b67883e8d87530"},
        {"flip": True, "shift": 4},
        (3, 32, 32),
    ),
    "smallnorb": Source(
        "smallnorb",
        "https://cs.nyu.edu/~ylclab/data/norb-v1.0-small/",
        {
            f"{NORB_TRAIN}-dat.mat.gz": "sha256:5ffd6272a07d32695ee1082a26a41a93a37aab8c28da047f8c34ed348d214873",
            f"{NORB_TRAIN}-cat.mat.gz": "sha256:2784e542c1922060691090952b6cd6278879a216c90f81476f0f00256d42cdaa",
            f"{NORB_TEST}-dat.mat.gz": "sha256:cf7104eed3e51174d2f65b66d1e5878b9da233b886f161b0d88f4510ba2c7474",
            f"{NORB_TEST}-cat.mat.gz": "sha256:ecaf6d5bb8c3bc5eab9cf0258f6d2198dd474e016e374836fc097f2e5ff509ff",
        },
        {"size": 32, "fit": "window", "shift": 8, "jitter": True},
        (1, 48, 48),
    ),
}
