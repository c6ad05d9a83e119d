"""Each step of the ladder gives a better model, with mlx-lm as the judge on other text."""

import pytest

import mlx_judge
import texts
from checkpoints import read_json
from program import WRONG_USAGE, contents

CALIBRATION = "--calibration text --chunks 8"
UNSEEN = texts.text(600, seed=7)


def prepare(requant, name):
    source = mlx_judge.network(name, outliers=True)
    source.save(requant.source)
    (requant.folder / "text").write_text(texts.text(4000, seed=3))
    return source


def kld(requant, source, arguments):
    requant.quantize(None, arguments)
    return mlx_judge.kld(requant.output, source, UNSEEN)


def test_each_step_is_better_than_the_default(requant):
    source = prepare(requant, "llama")
    requant.run("calibrate in text -o imatrix.gguf --chunks 8 --backend cpu")
    plain = kld(requant, source, "mlx-4bit")
    with_imatrix = kld(requant, source, "mlx-4bit --imatrix imatrix.gguf")
    gptq = kld(requant, source, f"mlx-4bit {CALIBRATION}")
    best = kld(requant, source, f"mlx-4bit {CALIBRATION} --effort best")
    assert with_imatrix < 0.8 * plain
    assert best < gptq < with_imatrix

    (requant.folder / "unseen").write_text(UNSEEN)
    (compared,) = requant.json("compare in out --text unseen --chunks 1")["models"]
    assert compared["predictions"]["kld"] == pytest.approx(best, rel=0.01)

    plain = kld(requant, source, "NVFP4 --layout mlx")
    assert kld(requant, source, "NVFP4 --layout mlx --imatrix imatrix.gguf") < 0.9 * plain


@pytest.mark.parametrize("name", ["qwen3_moe", "gemma4_moe", "deepseek_v3", "gpt_oss", "granite4"])
def test_the_best_effort_reaches_stacks_and_split_tensors(requant, name):
    source = prepare(requant, name)
    high = kld(requant, source, "mlx-3bit --effort high")
    assert kld(requant, source, f"mlx-3bit {CALIBRATION} --effort best") < 0.9 * high


@pytest.mark.parametrize("name", ["llama", "qwen3_moe"])
def test_a_size_target_gives_each_module_a_width(requant, name):
    source = prepare(requant, name)
    fixed = kld(requant, source, f"mlx-4bit {CALIBRATION}")
    size = sum(map(len, contents(requant.output).values()))
    target = f"auto --layout mlx --target-size {size} {CALIBRATION}"
    assert kld(requant, source, target) < 1.1 * fixed
    settings = read_json(requant.output / "config.json")["quantization"]
    assert len({own["bits"] for own in settings.values() if isinstance(own, dict)}) > 1

    (output,) = requant.quantize(None, f"mlx-auto --target-size {size - 9000}")["outputs"]
    assert 0.95 * size < output["bytes"] + 9000 <= size
    assert "no mix meets" in requant.refuse("mlx-auto --target-bpw 2", WRONG_USAGE)
