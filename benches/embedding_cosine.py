#!/usr/bin/env python3
"""Prints the size of quantized sentence-embedding models, and their agreement with the source.

Agreement is the cosine between the two models' mean-pooled embeddings of a sentence. The result is
a Markdown table on standard output. Needs the packages in tests/requirements.txt.

    requant model.onnx int4.onnx int4 --ops all
    benches/embedding_cosine.py model.onnx int4.onnx --tokenizer Xenova/all-MiniLM-L6-v2
"""

import argparse
from pathlib import Path

import numpy as np
import onnxruntime
from numpy.typing import NDArray
from tokenizers import Encoding, Tokenizer

# Model-written, and varied in subject, length and register.
SENTENCES = [
    "The ferry leaves at dawn unless the fog is too thick.",
    "How do I reset the password on my router?",
    "Simmer the lentils with cumin and a bay leaf for twenty minutes.",
    "Quarterly revenue fell by 4.2 percent as demand for laptops weakened.",
    "She tuned the cello twice before the audience had found their seats.",
    "Mitochondria turn nutrients into the energy that a cell can use.",
    "cheap flights lisbon to oslo in march",
    "The tenant shall give written notice no later than thirty days before leaving.",
    "A late header from the substitute sent the match into extra time.",
    "I waited an hour and the soup was still cold. Never again!",
    "Every bounded sequence of real numbers has a convergent subsequence.",
    "The function returns an error if the file is missing or cannot be read.",
    "Thanks so much, see you on Thursday.",
    "Glaciers carved these valleys long before anyone farmed them.",
    "Take one tablet twice a day with food, and do not drive if you feel dizzy.",
    "The council voted to replace the parking lot with a public garden.",
    "Why do cats knead blankets?",
    "Merchants carried silk, paper and new ideas across the desert for centuries.",
    "Heavy rain is expected along the coast, easing by the afternoon.",
    "Loosen the two bolts, slide the wheel out and check the tube for thorns.",
    "My grandmother kept her letters in a biscuit tin under the stairs.",
    "The telescope found water vapour in the atmosphere of a distant planet.",
    "Out of stock.",
    "Although the first trial seemed promising, a larger study that followed nine thousand "
    "patients over six years found no difference between the treatment and a placebo.",
]


def embed(model: Path, encodings: list[Encoding]) -> NDArray[np.float64]:
    """Unit vectors, one sentence at a time: dynamic quantization depends on the whole batch."""
    session = onnxruntime.InferenceSession(model, providers=["CPUExecutionProvider"])
    embeddings = []
    for encoding in encodings:
        known = {
            "input_ids": encoding.ids,
            "attention_mask": encoding.attention_mask,
            "token_type_ids": encoding.type_ids,
        }
        feeds = {each.name: np.array([known[each.name]], np.int64) for each in session.get_inputs()}
        tokens = session.run(None, feeds)[0][0]
        embedding = tokens.mean(axis=0, dtype=np.float64)
        embeddings.append(embedding / np.linalg.norm(embedding))
    return np.array(embeddings)


def megabytes(model: Path) -> float:
    files = [model, model.with_name(f"{model.name}.data")]
    return sum(file.stat().st_size for file in files if file.exists()) / 1e6


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("source", type=Path)
    parser.add_argument("quantized", type=Path, nargs="+")
    parser.add_argument("--tokenizer", required=True, metavar="NAME", help="on Hugging Face")
    arguments = parser.parse_args()

    tokenizer = Tokenizer.from_pretrained(arguments.tokenizer)
    tokenizer.padding = None
    encodings = tokenizer.compile().encode_batch(SENTENCES)
    exact = embed(arguments.source, encodings)

    print("| Model | MB | Mean cosine | Least cosine |\n| --- | --- | --- | --- |")
    print(f"| {arguments.source.name} | {megabytes(arguments.source):.1f} | | |")
    for model in arguments.quantized:
        cosines = (embed(model, encodings) * exact).sum(axis=1)
        agreement = f"{cosines.mean():.5f} | {cosines.min():.5f}"
        print(f"| {model.name} | {megabytes(model):.1f} | {agreement} |")


if __name__ == "__main__":
    main()
