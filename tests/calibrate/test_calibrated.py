"""Checkpoints that need data: GPTQ, AWQ and static activations, with transformers as the judge."""

import numpy as np
import pytest
from safetensors.numpy import load_file, save_file

import collect_stats
import texts
from checkpoints import edit_json, read, read_json
from judge import load_and_run
from networks import Network, output_error
from program import WRONG_USAGE, Requant, visible

SIZES = {"hidden": 128, "intermediate": 256, "outliers": True}
NETWORK = Network(settings={"attention_bias": True}, starts=False, **SIZES)
TEXT = texts.text(600, seed=1)
LAYER = "model.layers.1"
DOWN = f"{LAYER}.mlp.down_proj"
DATA = {"text": "--calibration text", "stats": "--stats stats", "imatrix": "--imatrix imatrix"}


@pytest.fixture(scope="module")
def prepared(tmp_path_factory):
    """The model, and each kind of data from the same chunks."""
    requant = Requant(tmp_path_factory.mktemp("calibrated"))
    NETWORK.save(requant.source)
    (requant.folder / "text").write_bytes(TEXT.encode())
    requant.run("calibrate in text -o imatrix --backend cpu")
    with pytest.MonkeyPatch.context() as patch:
        patch.chdir(requant.folder)
        chunks = len(texts.chunks(TEXT, NETWORK.starts))
        patch.setattr("sys.argv", ["", "in", "text", "stats", "--moments", f"--chunks={chunks}"])
        collect_stats.main()
    return requant.folder


@pytest.fixture
def requant(tmp_path, prepared):
    (tmp_path / "in").mkdir()
    for name, data in visible(prepared).items():
        (tmp_path / name).write_bytes(data)
    return Requant(tmp_path)


@pytest.fixture(scope="module")
def source(prepared):
    return load_and_run(prepared / "in")


@pytest.fixture(scope="module")
def inputs():
    return NETWORK.inputs(TEXT)


def judged(requant, arguments):
    requant.quantize(None, arguments)
    return load_and_run(requant.output)


def scheme(requant):
    config = read_json(requant.output / "config.json")["quantization_config"]
    (group,) = config["config_groups"].values()
    return group


def test_the_example_collects_what_the_layout_defines(prepared, inputs):
    stats = load_file(prepared / "stats")
    for module, x in inputs.items():
        expected = {
            "mean_square": np.square(x).mean(0),
            "moments": x.T @ x / len(x),
            "min": x.min(0),
            "max": x.max(0),
            "count": [len(x)],
        }
        for name, values in expected.items():
            found = stats[f"{module}.{name}"]
            np.testing.assert_allclose(found, np.float32(values), 1e-3, 1e-3, strict=True)


@pytest.mark.parametrize(
    ("name", "flags", "data"),
    [
        ("W4A16", "", "text"),
        ("W4A16", "--block-size 32 --asymmetric", "stats"),
        ("W4A16", "--per-channel", "text"),
        ("W8A16", "", "stats"),
        ("W8A16", "--per-channel --asymmetric", "text"),
    ],
)
def test_gptq_errs_less_than_rounding_in_every_layer(requant, source, inputs, name, flags, data):
    plain, plain_scheme = judged(requant, f"{name} {flags}"), scheme(requant)
    ours = judged(requant, f"{name}_GPTQ {flags} {DATA[data]}")
    assert scheme(requant) == plain_scheme
    for module, x in inputs.items():
        exact, *both = (it.weights[f"{module}.weight"].values() for it in (source, ours, plain))
        with_feedback, without = (output_error(it, exact, x) for it in both)
        assert with_feedback < 0.9 * without, module
    assert ours.error_against(source) < plain.error_against(source)


@pytest.mark.parametrize(
    ("name", "flags", "data"),
    [
        ("W4A16", "", "text"),
        ("W4A16", "--block-size 32 --asymmetric", "stats"),
        ("W4A16", "", "imatrix"),
        ("W4A8", "", "text"),
    ],
)
def test_awq_is_nearer_to_the_source_than_rounding(requant, source, name, flags, data):
    plain, plain_scheme = judged(requant, f"{name} {flags}"), scheme(requant)
    ours = judged(requant, f"{name}_AWQ {flags} {DATA[data]}")
    assert scheme(requant) == plain_scheme
    assert ours.error_against(source) < 0.8 * plain.error_against(source)


@pytest.mark.parametrize(
    "network",
    [
        Network(dtype="bfloat16", **SIZES),
        Network("qwen3", {"head_dim": 64}, dtype="float16", **SIZES),
    ],
    ids=["llama in bf16", "qwen3 in f16"],
)
def test_so_it_is_in_sixteen_bits(requant, network):
    source = load_and_run(network.save(requant.source))
    plain, ours = judged(requant, "W4A16"), judged(requant, "W4A16_AWQ --calibration text")
    assert ours.error_against(source) < 0.8 * plain.error_against(source)


@pytest.mark.parametrize("method", ["AWQ", "GPTQ"])
def test_rows_that_end_in_half_a_block_gain_too(requant, method):
    source = load_and_run(Network(hidden=48, intermediate=80, outliers=True).save(requant.source))
    plain = judged(requant, "W4A16 --block-size 16")
    ours = judged(requant, f"W4A16_{method} --block-size 16 --calibration text")
    assert ours.error_against(source) < 0.9 * plain.error_against(source)


@pytest.mark.parametrize("name", ["W4A16_AWQ", "W8A8"])
def test_scales_are_folded_so_that_excluded_layers_compute_the_same(requant, source, name):
    requant.quantize(None, f"{name} --calibration text --exclude '([qkv]|gate|up)_proj'")
    stored = read(requant.output)

    def growth(name):
        return stored[f"{LAYER}.{name}"].values() / source.weights[f"{LAYER}.{name}"].values()

    values, up = growth("self_attn.v_proj.weight"), growth("mlp.up_proj.weight")
    np.testing.assert_allclose(up / up[:, :1], 1, rtol=1e-5)
    np.testing.assert_allclose(values / growth("self_attn.v_proj.bias")[:, None], 1, rtol=1e-5)

    # The rows of a producer are divided by what the columns of its consumer are multiplied by.
    decoded = load_and_run(requant.output).weights
    for consumer, rows in [
        ("self_attn.o_proj", values[:, 0].reshape(2, -1).repeat(2, 0).ravel()),
        ("mlp.down_proj", up[:, 0]),
    ]:
        assert rows.max() > 1.5 * rows.min()
        ours, exact = (
            it[f"{LAYER}.{consumer}.weight"].values() for it in (decoded, source.weights)
        )
        assert np.linalg.norm(ours - exact / rows) < 0.25 * np.linalg.norm(ours)


@pytest.mark.parametrize(
    ("name", "data", "strategy", "top", "within"),
    [
        ("W8A8", "text", "channel", 127.5, 0.05),
        ("W8A8_PER_CHANNEL", "stats", "channel", 127.5, 0.05),
        ("W8A8_PER_TENSOR", "text", "tensor", 127.5, 0.15),
        ("FP8", "stats", "tensor", 448, 0.1),
    ],
)
def test_a_static_scale_just_covers_the_inputs(
    requant, source, inputs, name, data, strategy, top, within
):
    ours = judged(requant, f"{name} {DATA[data]}")
    assert ours.error_against(source) < within
    weights, activations = (scheme(requant)[it] for it in ("weights", "input_activations"))
    assert weights["strategy"] == strategy
    assert (activations["strategy"], activations["dynamic"]) == ("tensor", False)
    stored = read(requant.output)
    for norm, consumer in [("input", "self_attn.k_proj"), ("post_attention", "mlp.gate_proj")]:
        new, old = (
            it[f"{LAYER}.{norm}_layernorm.weight"].values() for it in (stored, source.weights)
        )
        peak = np.abs(inputs[f"{LAYER}.{consumer}"] * new / old).max()
        scale = stored[f"{LAYER}.{consumer}.input_scale"].values()
        np.testing.assert_allclose(scale, [peak / top], rtol=1e-3)


def test_smoothing_evens_out_inputs_and_weights(requant, source, inputs):
    """SmoothQuant's scale is sqrt(max |x| / max |w|), here up to a common factor."""
    requant.quantize(None, "W8A8 --calibration text")
    name = f"{LAYER}.input_layernorm.weight"
    scales = source.weights[name].values() / read(requant.output)[name].values()
    weights = [source.weights[f"{LAYER}.self_attn.{it}_proj.weight"].values() for it in "qkv"]
    x, w = (np.abs(it).max(0) for it in (inputs[f"{LAYER}.self_attn.q_proj"], weights[0]))
    w = np.maximum(w, np.abs(weights[1]).max(0))
    # v_proj is a producer too, and its rows are divided first.
    bias = f"{LAYER}.self_attn.v_proj.bias"
    rows = read(requant.output)[bias].values() / source.weights[bias].values()
    ratios = scales / np.sqrt(x / np.maximum(w, np.abs(weights[2] * rows[:, None]).max(0)))
    np.testing.assert_allclose(ratios, ratios.mean(), rtol=1e-3)


@pytest.mark.parametrize("name", ["W4A16_GPTQ", "W4A16_AWQ", "W8A8"])
def test_threads_do_not_change_the_bytes(requant, name):
    for count in (1, 5):
        requant.quantize(None, f"{name} --calibration text --threads {count}", f"in on{count}")
    assert read(requant.folder / "on1") == read(requant.folder / "on5")


def test_gptq_serves_an_unknown_architecture_and_awq_does_not(requant):
    requant.quantize(None, "W4A16_GPTQ --stats stats", "in known")
    edit_json(requant.source / "config.json", model_type="newfangled")
    assert "Llama" in requant.refuse("W4A16_AWQ --stats stats")
    assert "newfangled" in requant.refuse("W4A16_GPTQ --calibration text")
    requant.quantize(None, "W4A16_GPTQ --stats stats")
    assert read(requant.output) == read(requant.folder / "known")


@pytest.mark.parametrize(
    "arguments",
    [
        "W4A16 --calibration text",
        "W8A8_DYNAMIC --stats stats",
        "nf4 --calibration text",
        "W4A16_GPTQ --imatrix imatrix",
        "FP8 --imatrix imatrix",
        "W4A16_AWQ --calibration text --stats stats",
    ],
)
def test_data_of_no_use_is_refused(requant, arguments):
    assert "calibration" in requant.refuse(arguments, WRONG_USAGE)


def with_value(index, value):
    def change(values):
        values[index] = value
        return values

    return change


@pytest.mark.parametrize(
    ("name", "part", "change"),
    [
        ("W4A16_AWQ", "mean_square", None),
        ("W4A16_AWQ", "mean_square", lambda it: it[1:]),
        ("W4A16_AWQ", "mean_square", with_value(3, np.nan)),
        ("W4A16_AWQ", "mean_square", with_value(3, -1)),
        ("W4A16_GPTQ", "moments", None),
        ("W4A16_GPTQ", "moments", lambda it: it[1:]),
        ("W4A16_GPTQ", "moments", with_value((7, 3), np.nan)),
        ("W4A16_GPTQ", "moments", with_value(([7, 3], [3, 7]), 1e4)),
        ("W4A16_GPTQ", "moments", np.negative),
        ("W4A16_GPTQ", "count", np.negative),
        ("W8A8", "max", None),
        ("W8A8", "max", lambda it: np.stack([it, it])),
        ("W8A8", "max", with_value(3, np.inf)),
        ("W8A8", "min", with_value(3, 1e4)),
    ],
)
def test_unsound_statistics_are_refused_by_module(requant, name, part, change):
    stats = load_file(requant.folder / "stats")
    values = stats.pop(f"{DOWN}.{part}")
    stats |= {f"{DOWN}.{part}": change(values.copy())} if change else {}
    save_file(stats, requant.folder / "stats", {"requant.stats": "1"})
    assert DOWN in requant.refuse(f"{name} --stats stats")
    requant.quantize(None, f"{name} --stats stats --exclude {DOWN}")


@pytest.mark.parametrize(
    ("metadata", "word"), [(None, "requant.stats"), ({"requant.stats": "2"}, "version")]
)
def test_statistics_need_their_version(requant, metadata, word):
    save_file(load_file(requant.folder / "stats"), requant.folder / "stats", metadata)
    assert word in requant.refuse("W4A16_AWQ --stats stats")


def test_an_imatrix_is_not_taken_for_statistics(requant):
    assert "--imatrix" in requant.refuse("W4A16_AWQ --stats imatrix")
