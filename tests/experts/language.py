"""A small saved Mixtral, and two texts for it."""

import pytest

PROSE = "The gate sends each token to two of its experts, <b>and</b> naïvely so.\n" * 2
PROSE += "=1+1 </span><script>self.ran=1</script>"
CODE = "def route(x):\n    return x @ weights\n" * 3


def byte_tokenizer():
    """A token for each byte, after <s>."""
    transformers, tokenizers = pytest.importorskip("transformers"), pytest.importorskip("tokenizers")
    alphabet = ["<s>", *sorted(tokenizers.pre_tokenizers.ByteLevel.alphabet())]
    made = tokenizers.Tokenizer(tokenizers.models.BPE({each: n for n, each in enumerate(alphabet)}, []))
    made.pre_tokenizer = tokenizers.pre_tokenizers.ByteLevel(add_prefix_space=False)
    made.decoder = tokenizers.decoders.ByteLevel()
    made.post_processor = tokenizers.processors.TemplateProcessing(single="<s> $A", special_tokens=[("<s>", 0)])
    return transformers.PreTrainedTokenizerFast(tokenizer_object=made, bos_token="<s>")


def save_model_and_texts(model, texts):
    tokenizer = byte_tokenizer()
    from foreign.families import build  # late: it needs transformers

    build("mixtral", vocab_size=len(tokenizer), max_position_embeddings=256).save_pretrained(model)
    tokenizer.save_pretrained(model)
    texts.mkdir()
    for name, text in [("prose.txt", PROSE), ("code.py", CODE)]:
        (texts / name).write_text(text, encoding="utf-8")
