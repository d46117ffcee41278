"""`--model hf:NAME`: a Hugging Face model with its own preprocessing. No code from the hub or the folder is run."""

from collections.abc import Iterator
from contextlib import contextmanager
from functools import cached_property
from inspect import signature
from pathlib import Path
from textwrap import shorten
from typing import Any

import torch
from torch import Tensor

from routelens.capture.padding import DECODER_IDS, DECODER_MASK
from routelens.capture.wrappers import Adapted
from routelens.data.batch import MASK
from routelens.data.text import CONTEXT, FILE, Texts, load_text
from routelens.errors import InputError, unknown
from routelens.user_code import blaming

PREFIX = "hf:"
NO_CODE = {"trust_remote_code": False}
SAVE_TOKENIZER = "save one beside the model with tokenizer.save_pretrained"
ARGUMENTS = ("dtype", "revision")


class HuggingFaceModel(Adapted):
    """A Hugging Face model. It takes the batches of `texts`, or images from 0 to 1 of any size."""

    def __init__(self, source: str, arguments: dict[str, Any]) -> None:
        for name in arguments.keys() - ARGUMENTS:
            raise unknown(f"--model-arg of {PREFIX}{source}", name, ARGUMENTS)
        self.source = str(Path(source).expanduser()) if source.startswith("~") else source
        self.where = {"revision": str(arguments["revision"])} if "revision" in arguments else {}
        shown = ", ".join(f"{name}={value}" for name, value in arguments.items())
        module = self._model(arguments.get("dtype", "auto"))
        super().__init__(module, self._inputs, name=f"{PREFIX}{source}{f' ({shown})' if shown else ''}")
        self.config = module.config
        self.reads_text = module.main_input_name == "input_ids"
        self.takes_cache = "use_cache" in signature(module.forward).parameters

    def forward(self, images: Tensor | dict[str, Any]) -> Any:
        with blaming(f"{self.name} failed"):
            return super().forward(images)

    def texts(self, path: str, context: int | None) -> Texts:
        with self._loading("the tokenizer of ") as transformers:
            tokenizer = transformers.AutoTokenizer.from_pretrained(self.source, **self.where, **NO_CODE)
        if len(tokenizer) <= len(tokenizer.all_special_ids) + 1:  # transformers makes up an empty one
            raise InputError(f"{self.name} has no tokenizer; {SAVE_TOKENIZER}")
        settings = self.config.get_text_config()
        longest = min(getattr(settings, "max_position_embeddings", None) or 10**9, tokenizer.model_max_length)
        if context and context > longest:
            raise InputError(f"--context {context} is more than the {longest} tokens that {self.name} takes")
        texts = load_text(path, tokenizer, context or min(CONTEXT, longest))
        if (highest := max(tokens.max() for _, tokens in texts.passages)) >= settings.vocab_size:
            raise InputError(f"the tokenizer gives the token {highest}, but {self.name} has only {settings.vocab_size}")
        return texts

    @cached_property
    def image_processor(self) -> Any:
        with self._loading("the image processor of ") as transformers:
            return transformers.AutoImageProcessor.from_pretrained(self.source, **self.where, **NO_CODE)

    def _model(self, dtype: str) -> Any:
        with self._loading("") as transformers:
            config = transformers.AutoConfig.from_pretrained(self.source, **self.where, **NO_CODE)
            # A configuration may name kernels, which would be fetched from the hub.
            config._attn_implementation = config._experts_implementation = None
            named = getattr(transformers, (config.architectures or ["AutoModel"])[0], None)
            is_model = isinstance(named, type) and issubclass(named, transformers.PreTrainedModel)
            model, loaded = (named if is_model else transformers.AutoModel).from_pretrained(  # type: ignore[union-attr]
                self.source, config=config, dtype=dtype, output_loading_info=True, **self.where, **NO_CODE
            )
        if missing := sorted(loaded["missing_keys"]):  # transformers would leave them random
            raise InputError(f"{PREFIX}{self.source} lacks {len(missing)} of its weights, such as {missing[0]}")
        return model

    def _inputs(self, batch: Tensor | dict[str, Any]) -> dict[str, Any]:
        if isinstance(batch, Tensor):
            pixels = (255 * batch).round().byte().expand(-1, getattr(self.config, "num_channels", 3), -1, -1)
            made = self.image_processor(list(pixels.cpu()), input_data_format="channels_first", return_tensors="pt")
            return dict(made.to(batch.device, self.module.dtype))
        inputs = {name: value for name, value in batch.items() if name != FILE}
        if self.config.is_encoder_decoder:  # its decoder is made to repeat the text
            ids = inputs["input_ids"]
            start = torch.full_like(ids[:, :1], getattr(self.config, "decoder_start_token_id", None) or 0)
            inputs[DECODER_IDS] = torch.cat([start, ids[:, :-1]], 1)
            inputs[DECODER_MASK] = inputs[MASK]
        return inputs | ({"use_cache": False} if self.takes_cache else {})

    @contextmanager
    def _loading(self, part: str) -> Iterator[Any]:
        """Yields transformers, kept quiet. Whatever goes wrong in it becomes one line."""
        try:
            import transformers
        except ImportError:
            raise InputError('--model hf:NAME needs transformers: pip install "routelens[hf]"') from None
        transformers.logging.set_verbosity_error()
        transformers.logging.disable_progress_bar()
        try:
            yield transformers
        except Exception as error:
            why, folder = shorten(str(error), 300) or type(error).__name__, Path(self.source)
            if "trust_remote_code" in str(error):
                why = "it needs code of its own, which is never run; load it yourself, as --model FILE.py:function"
            elif "tokenizer" in part and folder.is_dir() and not any(folder.glob("tokenizer*")):
                why = f"its folder has none; {SAVE_TOKENIZER}"
            elif not part and not (folder / "config.json").exists():
                why = f"it is not a folder with a config.json, and it could not be fetched from the hub ({why})"
            raise InputError(f"cannot load {part}{PREFIX}{self.source}: {why}") from error
