"""Every output loads in the programs that its summary names, whatever the model and the flags."""

import re
import shlex

import pytest

import sweep
import tiny
from checkpoints import Model, Tensor, edit_json, heavy_tailed, read, read_json
from judge import load_and_run
from program import quantized_modules

# One of each kind and of each quirk. sweep.py takes all of them.
SPREAD = """llama gpt2 falcon biogpt phimoe llama4 gpt_oss granitemoe qwen3_5_moe deepseek_v32 mamba
    jamba bert modernbert nomic_bert t5 whisper wav2vec2 vit clip gemma3 qwen2_5_vl blip-2"""
MIXTURE = Model(layers=2, hidden=256, experts=3, intermediate=256)


def loaders(report):
    return report["outputs"][0]["loaders"]


def remedy(message):
    return re.search(r"--[\w-]+ ('[^']*'|experts\S*)", message)[0]


@pytest.mark.parametrize("model_type", SPREAD.split())
def test_an_output_loads_or_its_remedy_does(requant, model_type):
    source = sweep.save(requant, model_type)
    outcomes = [sweep.outcome(requant, source, name) for name in sweep.TYPES]
    assert "loads" in outcomes


@pytest.mark.parametrize("type_name", ["FP8_DYNAMIC", "nf4"])
@pytest.mark.parametrize(
    ("model_type", "flags"),
    [
        ("gemma3", r"--exclude 'model\.layers\.0\.'"),
        ("llava", r"--include 'layers\.1\.(self_attn|mlp)'"),
        ("llava", r"--include 'vision.*self_attn|language.*mlp'"),
        ("vit", r"--exclude 'intermediate|layer\.1\.attention'"),
        ("bert", r"--include 'output\.dense|transform\.dense'"),
        ("whisper", r"--exclude 'decoder\.layers\.1'"),
        ("llama4", "--exclude experts"),
        ("qwen2_moe", "--exclude shared_expert"),
        ("gpt2", "--exclude mlp"),
        ("jamba", "--include _proj"),
        ("blip-2", r"--include 'qformer.*dense|language_model.*fc'"),
    ],
)
def test_so_it_does_with_some_modules_kept(requant, model_type, flags, type_name):
    type_name = "nf4" if model_type == "gpt2" else type_name
    source = sweep.save(requant, model_type)
    assert sweep.outcome(requant, source, f"{type_name} {flags}") == "loads"


def test_what_publishers_keep_float_stays_float(requant):
    quantized = ["linear_attn.in_proj_qkv", "linear_attn.in_proj_z", "mlp.up_proj"]
    kept = ["eh_proj", "self_attn.indexer.wk", "mlp.gate", "mamba.in_proj", "mamba.x_proj"]
    names = [f"model.layers.0.{it}" for it in quantized + kept]
    names += [f"{it}.layers.0.mlp.up_proj" for it in ("mtp", "model.visual", "audio_tower")]
    weights = {f"{it}.weight": Tensor.of(heavy_tailed(it, 128, 128), "BF16") for it in names}
    Model().save(requant.source, weights)
    assert quantized_modules(requant.quantize(None, "W4A16")) == names[:3]


def test_a_type_of_model_that_no_test_has_loaded_gets_a_warning(requant):
    assert requant.quantize(Model(), "W4A16")["warnings"] == []
    edit_json(requant.source / "config.json", model_type="novel")
    report = requant.quantize(None, "W4A16")
    (warning,) = report["warnings"]
    assert "'novel'" in warning
    assert loaders(report) == []


@pytest.mark.parametrize(
    ("arguments", "expected"),
    [
        ("W4A16", ["transformers", "vLLM"]),
        ("W4A4_DYNAMIC", ["transformers"]),
        ("nf4", ["transformers"]),
        ("W8A16 --layout ascend", ["MindIE-SD"]),
    ],
)
def test_the_summary_and_the_list_of_types_name_the_loaders(requant, arguments, expected):
    assert loaders(requant.quantize(Model(), arguments)) == expected
    assert f"loads in {' and '.join(expected)}\n" in requant.run(f"in out {arguments}").stderr
    meanings = requant.json(f"types {arguments.split()[0]}")["types"]
    assert set(expected) <= {loader for it in meanings for loader in it["loaders"]}


# Modules that vLLM runs as one


@pytest.mark.parametrize(
    "flags",
    [
        "--exclude v_proj",
        r"--exclude 'layers\.1\.self_attn\.k'",
        "--tensor-type v_proj=W8A16",
        r"--tensor-type 'layers\.0.*k_proj=FP8_DYNAMIC'",
        "--include 'q_proj|down_proj|gate_proj|up_proj'",
        r"--exclude 'experts\.1\.'",
        r"--tensor-type 'layers\.1.*down_proj=W8A16'",
    ],
)
def test_a_flag_that_splits_a_fused_layer_is_refused_with_one_that_mends_it(requant, flags):
    MIXTURE.save(requant.source)
    flag, pattern = shlex.split(remedy(requant.refuse(f"W4A16 {flags}")))
    report = requant.quantize(None, f"W4A16 {flag} '{pattern}' {flags}")
    formats = {}
    for tensor in report["outputs"][0]["tensors"]:
        group = re.sub(r"[qkv]_proj.*|(?<=experts).*", "", tensor["name"])
        formats.setdefault(group, set()).add(tensor["to"])
    assert {len(it) for it in formats.values()} == {1}
    is_one_layer = "layers" in flags
    first, second = (formats[f"model.layers.{it}.self_attn."] for it in "01")
    assert (first != second) == (is_one_layer and "down" not in flags)


@pytest.mark.parametrize("type_name", ["mixed_fp4", "mixed_fp8"])
def test_a_mixed_type_chooses_for_a_whole_group(requant, type_name):
    tensors, attention = Model().tensors(), "model.layers.0.self_attn"
    ranks = heavy_tailed("even", 64, 128).argsort()
    tensors[f"{attention}.k_proj.weight"] = Tensor.of((ranks - 63.5) / 1024, "BF16")
    levels = [6, -0.5, 1, -1.5, 2, -3, 4, 0] * 16
    tensors[f"{attention}.v_proj.weight"] = Tensor.of((ranks * 0 + levels) / 64, "BF16")
    Model().save(requant.source, tensors)
    planned = requant.quantize(None, type_name)["outputs"][0]["tensors"]
    assert len({it["to"] for it in planned if re.search("[qkv]_proj", it["name"])}) == 1


@pytest.mark.parametrize(("type_name", "top"), [("mixed_fp4", 6), ("mixed_fp8", 7)])
def test_vllm_is_not_named_if_layers_that_it_renames_differ_in_format(requant, type_name, top):
    ranks = heavy_tailed("even", 64, 128).argsort()
    for_integers = Tensor.of((ranks - 63.5) / 1024, "BF16")
    for_floats = Tensor.of((ranks * 0 + [top, -0.5, 1, -1.5, 2, -3, 4, 0] * 16) / 64, "BF16")
    names = [f"encoder.layer.{layer}.output.dense.weight" for layer in range(2)]
    for second, is_named in ((for_integers, True), (for_floats, False)):
        Model().save(requant.source, dict(zip(names, (for_integers, second), strict=True)))
        (requant.source / "config.json").write_text('{"model_type": "bert"}')
        assert ("vLLM" in loaders(requant.quantize(None, type_name))) == is_named


@pytest.mark.parametrize("names", ["query key value", "wq wk wv", "in_proj_qkv in_proj_z", "w1 w3"])
def test_a_fused_layer_has_one_nvfp4_scale(requant, names):
    modules = [f"layers.0.block.{name}" for name in [*names.split(), "o_proj"]]
    values = {it: heavy_tailed(it, 32, 32) * 3**index for index, it in enumerate(modules)}
    Model().save(requant.source, {f"{it}.weight": Tensor.of(values[it], "BF16") for it in values})
    requant.quantize(None, "NVFP4")
    *fused, alone = (read(requant.output)[f"{it}.weight_global_scale"] for it in modules)
    assert len(set(fused)) == 1
    assert alone not in fused


# Experts


@pytest.mark.parametrize("arguments", ["FP8_BLOCK", "NVFP4", "W8A8_DYNAMIC", "W4A16_ASYM"])
def test_experts_that_only_vllm_reads_get_a_warning(requant, arguments):
    report = requant.quantize(MIXTURE, arguments)
    assert loaders(report) == ["vLLM"]
    assert "model.layers.1.mlp.experts.2.up_proj" in quantized_modules(report)
    (warning,) = report["warnings"]
    assert "transformers" in loaders(requant.quantize(None, f"{arguments} {remedy(warning)}"))
    assert load_and_run(requant.output).error_against(load_and_run(requant.source)) < 0.3


def test_experts_that_nothing_reads_are_refused(requant):
    MIXTURE.save(requant.source)
    assert "no program" in requant.refuse("W4A4_DYNAMIC")


@pytest.mark.parametrize("model_type", ["qwen3_5_moe_text", "mixtral"])
def test_fused_experts_give_the_tensors_of_separate_ones(requant, model_type):
    model = tiny.build(model_type)
    model.save_pretrained(requant.folder / "separate")
    model.save_pretrained(requant.source, save_original_format=False)
    assert any(len(it.shape) == 3 for name, it in read(requant.source).items() if "exp" in name)
    requant.quantize(None, "W4A16", paths="separate expected")
    requant.quantize(None, "W4A16")
    assert read(requant.output) == read(requant.folder / "expected")
    sweep.assert_loads(requant.output, model, 0.15)


@pytest.mark.parametrize(
    ("model_type", "type_name"), [("llama4", "W8A16"), ("granitemoe", "W8A16"), ("gpt2", "nf4")]
)
def test_compare_follows_split_and_transposed_weights(requant, model_type, type_name):
    tiny.build(model_type).save_pretrained(requant.source)
    modules = quantized_modules(requant.quantize(None, type_name))
    (result,) = requant.json("compare in out")["models"]
    errors = {it["name"]: it["relative_rms"] for it in result["tensors"]}
    assert not result["skipped"]
    assert all(0 < errors[f"{it}.weight"] < 0.15 for it in modules)


def test_fused_experts_may_be_excluded_by_their_own_names(requant):
    tiny.build("llama4_text").save_pretrained(requant.source)
    report = requant.quantize(None, r"W8A16 --exclude 'gate_up_proj|experts\.down_proj'")
    assert not [it for it in quantized_modules(report) if ".experts." in it]


def test_what_transformers_has_no_way_round_is_refused(requant):
    tiny.build("t5").save_pretrained(requant.source)
    assert "choose FP8_DYNAMIC" in requant.refuse("W8A16")
    assert sweep.outcome(requant, sweep.save(requant, "t5"), "W8A8") == "loads"
    tiny.build("granitemoe").save_pretrained(requant.folder / "fused")
    requant.quantize(None, "FP8_DYNAMIC", paths="fused apart")
    assert "original weights" in requant.refuse("nf4", paths="apart out")
    assert loaders(requant.quantize(None, "W8A16 --exclude experts", "apart out")) == ["vLLM"]


# Sources in FP8


@pytest.mark.parametrize("first", ["FP8_BLOCK", "FP8_DYNAMIC"])
def test_an_fp8_source_is_quantized_from_its_values(requant, first):
    Model().save(requant.folder / "floats")
    requant.quantize(None, first, paths="floats in")
    Model().save(requant.folder / "decoded", load_and_run(requant.source).weights)
    requant.quantize(None, "W4A16", paths="decoded expected")
    requant.quantize(None, "W4A16")
    expected = requant.folder / "expected"
    assert read(requant.output) == read(expected)
    assert read_json(requant.output / "config.json") == read_json(expected / "config.json")


def test_nf4_from_fp8_needs_whole_blocks_in_each_row(requant):
    """bitsandbytes' blocks run on into the next row, which only a stored matrix can follow."""
    Model(intermediate=96).save(requant.folder / "floats")
    requant.quantize(None, "FP8_DYNAMIC", paths="floats in")
    requant.quantize(None, f"nf4 {remedy(requant.refuse('nf4'))}")
    assert load_and_run(requant.output).error_against(load_and_run(requant.source)) < 0.3
