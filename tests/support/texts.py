"""A seeded text, and vocabularies on which every rule for cutting it gives other tokens."""

import functools
import json
import random

from tokenizers import Tokenizer, models, pre_tokenizers, processors, trainers

from checkpoints import Json

CHUNK_LEN = 512
VOCABULARY = 768
SPECIALS = ["<unk>", "<s>", "</s>"]
START = SPECIALS.index("<s>")

WORDS = """the of and to in that it's was we'll for they're on don't with I'M as she'd at you've
    WE'LL from weight scale Block rounding error layer matrix McDonald iPhone NASA camelCase 7 42
    365 2024 1234567 3.14 x86 a+b=c $5 (note) "quoted" path/to/file -- ... café naïve Über straße
    мир Привет 量子化 模型 🙂 ½ «ainsi» `code` snake_case"""
GAPS = [" "] * 14 + [", ", ". ", ".\n", "\n\n", "?\n/", ":  ", "\t", " \n  ", "-"]


def text(words: int, seed: int = 0) -> str:
    draw, known = random.Random(seed).random, WORDS.split()
    pairs = (
        (known[int(draw() ** 1.5 * len(known))], GAPS[int(draw() * len(GAPS))])
        for _ in range(words)
    )
    return "".join(word + gap for word, gap in pairs) + "end"


def trained(tokenizer: Tokenizer, sample: str, specials: list[str], alphabet: list[str]) -> Json:
    """On text that is not cut into words, so that merges cross every kind of boundary."""
    trainer = trainers.BpeTrainer(
        vocab_size=VOCABULARY,
        special_tokens=specials,
        initial_alphabet=alphabet,
        max_token_length=6,
        show_progress=False,
    )
    pieces = [sample[start : start + 100] for start in range(0, len(sample), 100)]
    tokenizer.train_from_iterator(pieces, trainer)
    model: Json = json.loads(tokenizer.to_str())["model"]
    assert len(model["vocab"]) == VOCABULARY
    return model


@functools.cache
def byte_pairs() -> tuple[list[str], list[tuple[str, str]]]:
    """Tokens and merges. Some tokens have no merge, and only Llama 3's kind of rule finds them."""
    tokenizer = Tokenizer(models.BPE())
    tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)
    model = trained(tokenizer, text(3000), SPECIALS, pre_tokenizers.ByteLevel.alphabet())
    merges = [(a, b) for index, (a, b) in enumerate(model["merges"]) if index % 10 != 9]
    return sorted(model["vocab"], key=model["vocab"].get), merges


@functools.cache
def sentence_pieces() -> list[str]:
    """The best first. A few characters are missing, and fall back on their bytes."""
    sample = text(3000).translate(str.maketrans(" ", "▁", "\n\t🙂量ß"))
    specials = SPECIALS + [f"<0x{byte:02X}>" for byte in range(256)]
    vocabulary = trained(Tokenizer(models.BPE()), sample, specials, [])["vocab"]
    return sorted(vocabulary, key=vocabulary.get)


def tokenizer(starts: bool) -> Tokenizer:
    """GPT-2's rule over the byte pairs."""
    tokens, merges = byte_pairs()
    result = Tokenizer(models.BPE({token: id for id, token in enumerate(tokens)}, merges))
    result.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    result.add_special_tokens(SPECIALS)
    if starts:
        result.post_processor = processors.TemplateProcessing(
            single="<s> $A", special_tokens=[("<s>", START)]
        )
    return result


def chunks(content: str, starts: bool = True) -> list[list[int]]:
    """As llama-imatrix cuts them, except that it has no use for a short text."""
    ids = tokenizer(starts).encode(content).ids
    size = min(CHUNK_LEN, len(ids))
    whole = [ids[first : first + size] for first in range(0, len(ids) - size + 1, size)]
    return [[START, *chunk[1:]] for chunk in whole] if starts else whole
