"""A folder calibrates and compares with the tokens that its GGUF file gives."""

import json

import numpy as np
import pytest

import llama_cpp
import mistral
import texts
from checkpoints import edit_json
from families import TEXT, convert
from networks import Network
from vocabularies import trained_pieces

LLAMA = Network()


def only_pieces(folder):
    (folder / "tokenizer.json").unlink()
    (folder / "tokenizer.model").write_bytes(trained_pieces())


def only_pairs(folder):
    (folder / "tokenizer.json").unlink()
    texts.tokenizer(starts=False).model.save(str(folder))
    edit_json(folder / "tokenizer_config.json", tokenizer_class="GPT2Tokenizer")


def mislabelled_tekken(folder):
    """As Mistral Small 3's, whose tokenizer.json has the wrong rule."""
    gpt4 = (
        r"(?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{L}\p{N}]?\p{L}+|\p{N}{1,3}"
        r"| ?[^\s\p{L}\p{N}]+[\r\n]*|\s*[\r\n]+|\s+(?!\S)|\s+"
    )
    split = {"type": "Split", "pattern": {"Regex": gpt4}, "behavior": "Isolated", "invert": False}
    level = {"type": "ByteLevel", "add_prefix_space": False, "trim_offsets": False}
    steps = {"type": "Sequence", "pretokenizers": [split, level | {"use_regex": False}]}
    edit_json(folder / "tokenizer.json", pre_tokenizer=steps)
    edit_json(folder / "tokenizer_config.json", fix_mistral_regex=True)


@pytest.mark.parametrize(
    "change", [only_pieces, only_pairs, mistral.save_tekken, mislabelled_tekken]
)
def test_the_imatrix_is_llama_imatrixs_and_the_file_agrees(requant, change):
    change(LLAMA.save(requant.source))
    (requant.folder / "text").write_text(TEXT)
    convert(requant)
    llama_cpp.measure(requant.folder, "out.gguf", "text", "theirs.gguf", chunks=2)
    expected = llama_cpp.imatrix(requant.folder / "theirs.gguf")
    for model in ("in", "out.gguf --tokenizer in"):
        requant.run(f"calibrate {model} text -o ours.gguf --chunks 2 --backend cpu")
        found = llama_cpp.imatrix(requant.folder / "ours.gguf")
        assert set(found) == set(expected)
        for name, (mean_squares, _) in expected.items():
            np.testing.assert_allclose(found[name][0], mean_squares, rtol=1e-3, err_msg=name)
    (result,) = requant.json("compare in out.gguf --text text --chunks 1 --backend cpu")["models"]
    assert result["predictions"]["kld"] < 1e-6


def test_a_chat_gets_the_bos_and_eos_that_only_the_vocabulary_names(requant):
    mistral.save_tekken(LLAMA.save(requant.source))
    template = (
        "{{ bos_token }}{% for it in messages %}[INST]{{ it.content + eos_token }}{% endfor %}"
    )
    (requant.source / "chat_template.jinja").write_text(template)
    chats = [{"messages": [{"role": "user", "content": texts.text(30, seed)}]} for seed in range(9)]
    (requant.folder / "chats.jsonl").write_text("\n".join(map(json.dumps, chats)))
    convert(requant)
    for model in ("in", "out.gguf"):
        requant.run(f"calibrate {model} chats.jsonl -o {model}.imatrix --backend cpu")
    of_folder, of_file = (
        llama_cpp.imatrix(requant.folder / f"{it}.imatrix") for it in ("in", "out.gguf")
    )
    name = "blk.0.attn_q.weight"
    np.testing.assert_allclose(of_folder[name][0], of_file[name][0], rtol=1e-5)
