"""Text files, cut into passages for a language model."""

import re
from dataclasses import dataclass
from itertools import pairwise
from pathlib import Path
from typing import Any

import numpy as np
import torch

from routelens.errors import InputError

FILE = "file"  # the key of a batch that names each passage's file
CONTEXT = 256
PIECE = 2**15  # characters; a tokenizer needs a hundred times the memory of the text that it is given


@dataclass(frozen=True, repr=False, eq=False)
class Texts(torch.utils.data.Dataset):
    """Its items are dicts of `input_ids`, `attention_mask` and `file`. A file's last passage is padded."""

    passages: list[tuple[str, np.ndarray]]  # the file's name, and the tokens
    length: int  # of the longest
    tokenizer: Any
    description: str

    def __len__(self) -> int:
        return len(self.passages)

    def __getitem__(self, row: int) -> dict[str, Any]:
        file, tokens = self.passages[row]
        ids = torch.full([self.length], self.tokenizer.pad_token_id or 0)
        ids[: len(tokens)] = torch.from_numpy(tokens)
        return {"input_ids": ids, "attention_mask": (torch.arange(self.length) < len(tokens)).long(), FILE: file}

    def __repr__(self) -> str:
        return f"<Texts: {len(self):,} passages of {self.description}>"

    @property
    def files(self) -> list[str]:
        return list(dict.fromkeys(file for file, _ in self.passages))


def load_text(path: str | Path, tokenizer: Any, context: int = CONTEXT) -> Texts:
    """Load text for a language model, cut into passages.

    - `path`: a UTF-8 text file, or a folder of them.
    - `tokenizer`: a Hugging Face tokenizer. Each passage gets the special tokens that it puts around a text.
    - `context`: the most tokens in a passage.

    Returns a torch `Dataset` of dicts with the keys `input_ids`, `attention_mask` and `file`.
    """
    path = Path(path).expanduser()
    before, after = _special_tokens(tokenizer)
    if (room := context - len(before) - len(after)) < 1:
        raise InputError(f"a context of {context} tokens leaves no room for text")
    passages = []
    for name, file in _files(path).items():
        tokens = _tokens(_read(file), tokenizer)
        for start in range(0, len(tokens), room):
            passages.append((name, np.array([*before, *tokens[start : start + room].tolist(), *after], np.int32)))
    if not passages:
        raise InputError(f"there is no text in {path}")
    return Texts(passages, max(len(tokens) for _, tokens in passages), tokenizer, path.resolve().name)


def _files(path: Path) -> dict[str, Path]:
    """The files to read, by name. Hidden files, and those that Windows leaves in folders, are left out."""
    if not path.exists():
        raise InputError(f"there is no text file or folder {path}")
    if not path.is_dir():
        return {path.name: path}
    names = sorted(each.relative_to(path).as_posix() for each in path.rglob("*") if each.is_file())
    return {name: path / name for name in names if not re.search(r"(^|/)(\.|Thumbs\.db$|desktop\.ini$)", name)}


def _read(file: Path) -> str:
    try:
        if "\0" not in (text := file.read_text(encoding="utf-8-sig")):
            return text
    except UnicodeDecodeError:
        pass
    raise InputError(f"{file} is not text in UTF-8; save it as UTF-8, or leave it out")


def _tokens(text: str, tokenizer: Any) -> np.ndarray:
    """Tokenize `text`. A long one is given in pieces that end between words, so that no token is cut in two."""
    cuts, gap = [0], re.compile(r"(?<=\w) (?=\w)")
    while cuts[-1] + 2 * PIECE < len(text):
        found = gap.search(text, cuts[-1] + PIECE, cuts[-1] + 2 * PIECE)
        cuts.append(found.start() if found else cuts[-1] + PIECE)
    pieces = (text[start:end] for start, end in pairwise([*cuts, len(text)]))
    return np.concatenate(
        [np.array(tokenizer.encode(x, add_special_tokens=False, verbose=False), np.int32) for x in pieces]
    )


def _special_tokens(tokenizer: Any) -> tuple[list[int], list[int]]:
    """Those that go before a text, and those that go after it."""
    plain, whole = tokenizer.encode("a", add_special_tokens=False), tokenizer.encode("a")
    start = whole.index(plain[0]) if plain else len(whole)
    return whole[:start], whole[start + len(plain) :]
