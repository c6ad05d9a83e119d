"""A model in Mistral's own format is the model that transformers has."""

import dataclasses

import pytest
import torch
import transformers
from safetensors.torch import load_file, save_file
from transformers.image_utils import OPENAI_CLIP_MEAN, OPENAI_CLIP_STD

import llama_cpp
import mistral
from checkpoints import edit_json, read_json
from families import NETWORKS, TEXT, assert_predicts_as, changed, convert, refuse
from mistral import WEIGHTS, save_native, save_tekken
from towers import TOWERS
from vocabularies import PLAIN, keys, tokenize, trained_pieces

MISTRAL = changed("mistral", rope_theta=500.0, rms_norm_eps=0.1)
ORIGINAL_CONTEXT = {"original_max_position_embeddings": 64}
MINISTRAL3 = {
    "yarn": {"factor": 8, "beta": 4, "alpha": 1, "apply_scale": False} | ORIGINAL_CONTEXT,
    "llama_4_scaling": {"beta": 0.3} | ORIGINAL_CONTEXT,
}
MODELS = {
    "ministral3": (NETWORKS["ministral3"], MINISTRAL3),
    "mistral": (MISTRAL, {}),
    "tied": (changed("mistral", tie_word_embeddings=True), {"tied_embeddings": True}),
    "mixtral": (NETWORKS["mixtral"], {"moe": {"num_experts": 6, "num_experts_per_tok": 2}}),
}


def save(requant, network=MISTRAL, **params):
    """In Mistral's format as `in`, and in transformers' as `twin`."""
    twin = network.save(requant.folder / "twin")
    save_tekken(twin)
    return save_native(twin, requant.source, **params)


def described(path):
    """The tensors of a GGUF file, and the keys that do not come from a folder's name."""
    found = llama_cpp.metadata(path).items()
    own = {key: value for key, value in found if not key.startswith(("general.", "GGUF."))}
    return own, llama_cpp.stored(path)


def logits(model):
    with torch.no_grad():
        return model(torch.tensor([mistral.encode(TEXT)[:200]])).logits


@pytest.mark.parametrize("name", MODELS)
def test_both_formats_give_the_same_gguf_file_and_the_same_checkpoint(requant, name):
    network, params = MODELS[name]
    save(requant, network, **params)
    convert(requant)
    assert_predicts_as(requant, network.model)
    requant.quantize(None, "F32", paths="twin twin.gguf")
    assert described(requant.folder / "out.gguf") == described(requant.folder / "twin.gguf")

    assert not requant.quantize(None, "F16")["warnings"]
    names = sorted(path.name for path in requant.output.glob("[!.]*"))
    assert names == ["config.json", "model.safetensors", "tekken.json"]
    loaded = transformers.AutoModelForCausalLM.from_pretrained(requant.output, dtype="float32")
    requant.quantize(None, "F16", paths="twin twin16")
    twin = type(network.model).from_pretrained(requant.folder / "twin16", dtype="float32")
    torch.testing.assert_close(logits(loaded), logits(twin), rtol=1e-4, atol=1e-4)


def test_both_formats_give_the_same_mmproj(requant):
    # Mistral's format states no mean or deviation of pixels, and has those of OpenAI's CLIP.
    clip = {"image_mean": OPENAI_CLIP_MEAN, "image_std": OPENAI_CLIP_STD}
    network = dataclasses.replace(TOWERS["mistral3"], processor=clip)
    encoder = network.vision | {
        "num_channels": 3,
        "rope_theta": 1e4,
        "adapter_bias": False,
        "mm_projector_id": "patch_merge",
        "spatial_merge_size": 2,
        "add_pre_mm_projector_layer_norm": True,
    }
    save(requant, network, vision_encoder=encoder, tied_embeddings=True)
    convert(requant)
    requant.quantize(None, "F32", paths="twin twin.gguf")
    found, expected = (requant.folder / f"mmproj-{it}-F32.gguf" for it in ("out", "twin"))
    assert described(found) == described(expected)


def test_shards_and_the_file_by_its_name(requant):
    tensors = load_file(save(requant) / WEIGHTS)
    requant.quantize(None, "F32", paths=f"in/{WEIGHTS} whole.gguf")
    (requant.source / WEIGHTS).unlink()
    shards = [f"consolidated-0000{number}-of-00002.safetensors" for number in (1, 2)]
    shard_of = {name: shards[name.startswith("layers.1")] for name in tensors}
    for shard in shards:
        own = {name: it for name, it in tensors.items() if shard_of[name] == shard}
        save_file(own, requant.source / shard)
    (index := requant.source / f"{WEIGHTS}.index.json").write_text("{}")
    edit_json(index, weight_map=shard_of)
    convert(requant)
    whole, sharded = (llama_cpp.stored(requant.folder / it) for it in ("whole.gguf", "out.gguf"))
    assert sorted(whole) == sorted(sharded)
    requant.quantize(None, "F16")
    loaded = transformers.AutoModelForCausalLM.from_pretrained(requant.output)
    expected = {name: it.half().float() for name, it in MISTRAL.model.state_dict().items()}
    torch.testing.assert_close(loaded.float().state_dict(), expected, rtol=0, atol=0)


def test_fp8_is_decoded_before_its_rows_are_reordered(requant):
    path = save(requant) / WEIGHTS
    floats, coded = (
        load_file(path),
        {"layers.0.attention.k_fake_quantizer.qscale_act": torch.ones(())},
    )
    for name, weight in floats.items():
        if name.startswith("layers") and weight.dim() == 2:
            scale = weight.abs().max() / 448
            coded[name] = (weight / scale).to(torch.float8_e4m3fn)
            coded[name.replace(".weight", ".qscale_weight")] = scale
            coded[name.replace(".weight", ".qscale_act")] = torch.ones(())
            floats[name] = coded[name].float() * scale
    save_file(floats, path)
    convert(requant, output="floats.gguf")
    save_file(floats | coded, path)
    edit_json(requant.source / "params.json", quantization={"qformat_weight": "fp8_e4m3"})
    convert(requant)
    assert described(requant.folder / "out.gguf") == described(requant.folder / "floats.gguf")


def test_windows_that_differ_by_layer_reach_transformers(requant):
    save(requant, sliding_window=[None, 40])
    requant.quantize(None, "F16")
    config = read_json(requant.output / "config.json")
    assert config["sliding_window"] == 40
    assert config["layer_types"] == ["full_attention", "sliding_attention"]


def test_a_folder_with_both_formats_is_read_as_transformers(requant):
    save_native(MISTRAL.save(requant.folder / "twin"), requant.source, n_layers=7)
    MISTRAL.save(requant.source)
    convert(requant)
    assert_predicts_as(requant, MISTRAL.model)


@pytest.mark.parametrize(
    ("params", "cause"),
    [
        ({"kv_lora_rank": 512}, "MLA (kv_lora_rank)"),
        ({"multimodal": {"whisper_model_args": {}}}, "an audio encoder"),
        ({"quantization": {"qformat_weight": "int3"}}, "weights in 'int3'"),
        ({"head_dim": 7}, "no matrix of heads with 7 rows"),
        ({"dim": None}, "params.json is not that of a Mistral model"),
    ],
)
def test_what_has_no_equivalent_is_refused_but_can_be_inspected(requant, params, cause):
    save(requant, **params)
    assert cause in refuse(requant)
    assert cause in requant.refuse("W8A8")
    assert "tok_embeddings.weight" in requant.run("inspect in --json").stdout


def test_tekken_gives_the_tokens_of_its_definition(requant):
    save_tekken(MISTRAL.save(requant.source))
    (warning,) = convert(requant)["warnings"]
    assert "no chat template" in warning
    assert tokenize(requant, PLAIN) == mistral.encode(PLAIN)
    assert tokenize(requant, "[INST][TOOL_CONTENT]<SPECIAL_20></s>") == [1, 3, 19, 20, 2]
    found = keys(requant)
    assert (found["pre"], found["eos_token_id"], found["padding_token_id"]) == ("tekken", 2, 11)


def test_a_later_tekken_lists_its_special_tokens(requant):
    names = ["<unk>", "<s>", "</s>", "[THINK]"]
    listed = [{"rank": id, "token_str": it, "is_control": True} for id, it in enumerate(names)]
    save_tekken(MISTRAL.save(requant.source), special_tokens=listed)
    (requant.source / "chat_template.jinja").write_text("{{ messages[0].content }}")
    assert not convert(requant)["warnings"]
    assert tokenize(requant, "[THINK]<SPECIAL_4>") == [1, 3, 4]


@pytest.mark.parametrize(
    ("change", "cause"),
    [
        (lambda it: it["config"].update(pattern=r"\w+"), "--pre-tokenizer"),
        (lambda it: it["config"].update(default_vocab_size=9999), "default_vocab_size (9999)"),
        (lambda it: it["config"].update(default_num_special_tokens=2**40), "the limit is"),
        (lambda it: it["vocab"][300].update(token_bytes="?"), "rank 300"),
        (lambda it: it["vocab"].pop(5), "rank 6 in the place of 5"),
        (lambda it: it.update(vocab=None), "not a valid Tekken tokenizer"),
    ],
)
def test_a_damaged_tekken_is_refused(requant, change, cause):
    path = save(requant) / "tekken.json"
    change(document := read_json(path))
    edit_json(path, **document)
    message = refuse(requant)
    assert "tekken.json" in message and cause in message


def test_sentencepiece_has_a_version_in_its_name(requant):
    (save(requant) / "tekken.json").unlink()
    (requant.source / "tokenizer.model.v3").write_bytes(trained_pieces())
    convert(requant)
    assert keys(requant)["model"] == "llama"
    assert_predicts_as(requant, MISTRAL.model)
