"""requant runs embedders and rerankers as transformers does, and calibrates them on passages."""

import copy
import itertools
import json

import numpy as np
import pytest
import torch

import llama_cpp
import texts
from families import NETWORKS, convert
from networks import inputs_of, normal
from program import FAILED_JOB
from search_models import EMBEDDERS, QWEN3_RERANKER, RERANKERS, WIDTH, dense, pooling

MEAN = pooling("mean")
UP = normal("up", 96, WIDTH) / 8
DOWN = normal("down", WIDTH, 96) / 10


def passages(count, seed):
    """From one word to several times the sliding windows."""
    lines = (texts.text(index * 7 % 30, seed + index) for index in range(count))
    return [" ".join(line.split()) for line in lines]


PASSAGES = passages(14, seed=100)[1:]
RANKINGS = {query: PASSAGES[index::3] for index, query in enumerate(passages(4, seed=200)[1:])}


@pytest.fixture(autouse=True)
def text(requant):
    pairs = [f"{query}\t{it}" for query, documents in RANKINGS.items() for it in documents]
    files = {"text": PASSAGES, "pairs": pairs, "long": passages(120, seed=300)}
    for name, lines in files.items():
        (requant.folder / name).write_bytes("\n".join(lines).encode())


def damaged(original):
    """A copy whose matrices have about the error of three bits."""
    other = copy.copy(original)
    vars(other)["model"] = copy.deepcopy(original.model)
    for name, parameter in other.model.named_parameters():
        if parameter.ndim == 2:
            noise = normal(f"noise in {name}", *parameter.shape)
            parameter += 0.15 * parameter.std() * torch.from_numpy(noise).float()
    return other


def measure(requant, models, flags="--text text"):
    backend = "" if "--backend" in flags else "--backend cpu"
    (model,) = requant.json(f"compare {models} {flags} {backend}")["models"]
    assert "predictions" not in model
    return model.get("embeddings") or model["rankings"]


def unit(rows):
    return np.array(rows) / np.linalg.norm(rows, axis=1, keepdims=True)


def assert_has_cosines_of(found, source, other):
    source, other = unit(source), unit(other)
    cosines = (source * other).sum(1)
    nearest = [(it @ it.T - 2 * np.eye(len(it))).argmax(1) for it in (source, other)]
    assert found["passages"] == len(cosines)
    assert 1 - found["cosine"] == pytest.approx(1 - cosines.mean(), rel=2e-3)
    assert 1 - found["least_cosine"] == pytest.approx(1 - cosines.min(), rel=4e-3)
    assert 1 - found["cosine_p1"] == pytest.approx(1 - np.quantile(cosines, 0.01), rel=4e-3)
    error = cosines.std(ddof=1) / np.sqrt(len(cosines))
    assert found["cosine_standard_error"] == pytest.approx(error, rel=1e-2)
    assert found["same_neighbour"] == pytest.approx((nearest[0] == nearest[1]).mean())


def compare_embedders(requant, source, modules, pool, flags="--text text"):
    """The source runs from GGUF, with the tokenizer in that file, and the other from a folder."""
    other = damaged(source)
    source.save(requant.source, *modules)
    other.save(requant.output, *modules)
    convert(requant)
    (model,) = requant.json(f"compare in out {flags}")["models"]
    expected = [[pool(it.states(line)) for line in PASSAGES] for it in (source, other)]
    assert_has_cosines_of(model["embeddings"], *expected)
    requant.quantize(None, "F32", paths="out other.gguf")
    assert_has_cosines_of(measure(requant, "out.gguf other.gguf", flags), *expected)


@pytest.mark.parametrize("name", EMBEDDERS)
def test_an_embedder_runs_as_in_transformers_from_either_container(requant, name):
    compare_embedders(requant, EMBEDDERS[name], [MEAN], lambda states: states.mean(0))


@pytest.mark.parametrize(
    ("name", "modules", "pool"),
    [
        ("bert", [pooling("cls")], lambda states: states[0]),
        ("qwen3", [pooling("lasttoken")], lambda states: states[-1]),
        ("embedding_gemma", [MEAN, dense(UP), dense(DOWN)], lambda it: DOWN @ UP @ it.mean(0)),
    ],
)
def test_an_embedding_is_pooled_and_projected_as_the_modules_say(requant, name, modules, pool):
    compare_embedders(requant, EMBEDDERS[name], modules, pool)


@pytest.mark.usefixtures("adapter")
def test_a_gpu_runs_an_encoder_with_windows(requant):
    flags = "--text text --backend gpu"
    compare_embedders(requant, EMBEDDERS["modern_bert"], [MEAN], lambda it: it.mean(0), flags)


@pytest.mark.parametrize("name", ["qwen3_5", "lfm2", "granite4_h", "ministral3"])
def test_recurrences_and_positions_start_again_with_each_passage(requant, name):
    network = NETWORKS[name]
    expected = []
    for folder, it in [("in", network), ("out", damaged(network))]:
        it.save(requant.folder / folder)
        requant.quantize(None, "F32 --pooling mean", paths=f"{folder} {folder}.gguf")
        ids = [torch.tensor([texts.tokenizer(it.starts).encode(line).ids]) for line in PASSAGES]
        states = (it.model.base_model(row, use_cache=False).last_hidden_state[0] for row in ids)
        expected.append([it.mean(0).numpy() for it in states])
    # The folder does not say that it is an embedder, so it is run as the file is.
    assert_has_cosines_of(measure(requant, "in out.gguf"), *expected)


def assert_has_rankings_of(found, source, other):
    """`source` and `other` give the score of a query and a document."""
    scores = [
        np.array([[score(query, it) for score in (source, other)] for it in documents])
        for query, documents in RANKINGS.items()
    ]
    both = np.concatenate(scores)
    gaps = [a - b for of_query in scores for a, b in itertools.combinations(of_query, 2)]
    assert (found["queries"], found["pairs"]) == (len(RANKINGS), len(both))
    assert 1 - found["correlation"] == pytest.approx(1 - np.corrcoef(both.T)[0, 1], rel=1e-2)
    assert found["score_error"] == pytest.approx(np.sqrt((np.diff(both) ** 2).mean()), rel=5e-3)
    assert found["same_order"] == pytest.approx(np.mean([a * b > 0 for a, b in gaps]))
    assert found["top1"] == pytest.approx(np.mean([len({*it.argmax(0)}) == 1 for it in scores]))


@pytest.mark.parametrize("name", RERANKERS)
def test_a_reranker_scores_as_in_transformers(requant, name):
    source, other = RERANKERS[name], damaged(RERANKERS[name])
    source.save(requant.source)
    other.save(requant.output)
    requant.quantize(None, "F32", paths="out other.gguf")
    assert_has_rankings_of(
        measure(requant, "in other.gguf", "--text pairs"),
        lambda *pair: source.logits(*pair)[0],
        lambda *pair: other.logits(*pair)[0],
    )


def test_between_checkpoints_a_document_has_berts_second_token_type(requant):
    def scorer(reranker, folder):
        def score(*pair):
            encoded = reranker.tokenizer.encode(*pair)
            types = torch.tensor([encoded.type_ids])
            return reranker.model(torch.tensor([encoded.ids]), token_type_ids=types).logits.item()

        reranker.save(folder)
        return score

    source = scorer(RERANKERS["bert"], requant.source)
    other = scorer(damaged(RERANKERS["bert"]), requant.output)
    assert_has_rankings_of(measure(requant, "in out", "--text pairs"), source, other)


def test_a_language_model_that_reranks_reads_its_prompt(requant):
    source, other = QWEN3_RERANKER, damaged(QWEN3_RERANKER)
    source.save(requant.source)
    other.save(requant.output)
    requant.quantize(None, "F32 --pooling rank", paths="out other.gguf")
    prompt = llama_cpp.metadata(requant.folder / "other.gguf")["tokenizer.chat_template.rerank"]
    yes, no = map(source.tokenizer.token_to_id, ["yes", "no"])

    def scorer(reranker):
        def score(query, document):
            logits = reranker.logits(prompt.format(query=query, document=document))
            return logits[yes] - logits[no]

        return score

    found = measure(requant, "in other.gguf", "--text pairs")
    assert_has_rankings_of(found, scorer(source), scorer(other))
    message = requant.run("compare in other.gguf --text pairs --context 16", FAILED_JOB).stderr
    assert "no room for the text" in message


def test_an_imatrix_sums_over_passages_with_their_special_tokens(requant):
    encoder = EMBEDDERS["bert"]
    encoder.save(requant.source, MEAN)
    requant.json("calibrate in text -o imatrix.gguf --backend cpu")
    found = llama_cpp.imatrix(requant.folder / "imatrix.gguf")
    inputs = [inputs_of(encoder.model, [encoder.tokenizer.encode(it).ids]) for it in PASSAGES]
    names = {"attention.self.query": "attn_q", "output.dense": "ffn_down"}
    assert len(found) == 2 * 6
    for layer, (module, name) in itertools.product(range(2), names.items()):
        x = np.concatenate([it[f"encoder.layer.{layer}.{module}"] for it in inputs])
        mean_squares, count = found[f"blk.{layer}.{name}.weight"]
        assert count == len(x)
        # GELU has its tanh form here, as in llama.cpp, which shows in the smallest of them.
        np.testing.assert_allclose(mean_squares, (x**2).mean(0), rtol=5e-3, atol=2e-5)


def test_a_long_line_is_cut_into_passages(requant):
    encoder = EMBEDDERS["bert"]
    encoder.save(requant.source, MEAN)
    line = " ".join(PASSAGES)
    (requant.folder / "line").write_bytes(line.encode())
    words = len(encoder.tokenizer.encode(line, add_special_tokens=False).ids)
    assert measure(requant, "in in", "--text line --context 32")["passages"] == -(-words // 30)
    assert measure(requant, "in in", "--text line --context 32 --chunks 3")["passages"] == 3


def test_records_and_plain_lines_give_queries_and_documents(requant):
    RERANKERS["xlm_roberta"].save(requant.source)
    EMBEDDERS["bert"].save(requant.output, MEAN)
    first, *others = PASSAGES
    records = [
        {"query": first, "pos": others[:1], "neg": others[1:4]},
        {"query": others[4], "documents": [{"text": it} for it in others[5:8]]},
        {"anchor": others[8], "positive": others[9]},
        {"question": others[10], "answer": others[11]},
    ]
    (requant.folder / "data.jsonl").write_text("\n".join(map(json.dumps, records)))
    found = measure(requant, "in in", "--text data.jsonl")
    # The last two records have one document each, and make one ranking.
    assert (found["queries"], found["pairs"]) == (3, 9)
    assert measure(requant, "out out", "--text data.jsonl")["passages"] == len(PASSAGES)
    found = measure(requant, "in in")
    assert (found["queries"], found["pairs"]) == (2, len(PASSAGES))


@pytest.mark.parametrize("name", ["bert", "embedding_gemma"])
def test_calibration_brings_llama_cpps_embeddings_closer(requant, name):
    encoder = EMBEDDERS[name]
    has_dense = name == "embedding_gemma"
    encoder.save(requant.source, MEAN, *([dense(UP), dense(DOWN)] if has_dense else []))
    projection = DOWN @ UP if has_dense else np.eye(WIDTH)
    lines = PASSAGES[1:5]
    expected = unit([projection @ encoder.states(it).mean(0) for it in lines])

    def loss(flags):
        report = convert(requant, f"Q4_0 {flags}")
        found = unit([llama_cpp.embed(requant.folder, "out.gguf", it) for it in lines])
        return 1 - (found * expected).sum(1).mean(), report

    plain, _ = loss("")
    best, report = loss("--effort best --calibration long")
    assert best < 0.75 * plain
    assert not [it for it in report["warnings"] if "no statistics" in it or "not checked" in it]
    assert 1 - report["held_out"][0]["cosine"] < plain
    assert report["other_text"][0]["passages"] == report["uncalibrated"][0]["passages"] > 1


def test_a_reranker_is_calibrated_and_checked_as_a_checkpoint(requant):
    RERANKERS["bert"].save(requant.source)
    requant.quantize(None, "W4A16 --block-size 32", paths="in plain")
    summary = requant.run("in out W4A16_GPTQ --block-size 32 --effort best --calibration long")
    assert "score correlation 0." in summary.stderr
    plain, best = (measure(requant, f"in {it}", "--text pairs") for it in ("plain", "out"))
    assert best["score_error"] < plain["score_error"]


def test_a_size_target_predicts_the_cosine(requant):
    EMBEDDERS["bert"].save(requant.source, MEAN)
    size = convert(requant, "Q4_1")["outputs"][0]["bytes"]
    (output,) = convert(requant, f"auto --target-size {size} --calibration long")["outputs"]
    assert output["bytes"] <= size
    assert "predicted_kld" not in output
    found = measure(requant, "in out.gguf")["cosine"]
    assert 1 / 3 < (1 - output["predicted_cosine"]) / (1 - found) < 3


@pytest.mark.parametrize(
    ("model", "heading"),
    [(EMBEDDERS["bert"], "embedding cosine"), (RERANKERS["roberta"], "same top document")],
)
def test_every_report_tells_outputs_from_weights(requant, model, heading):
    model.save(requant.source)
    for name in ("Q4_0", "Q8_0"):
        convert(requant, name, f"{name}.gguf")
    command = "compare in Q4_0.gguf Q8_0.gguf --backend cpu"
    assert "| weight cosine |" in requant.run(f"{command} --markdown").stdout
    headings, _, best, *_ = requant.run(f"{command} --text text --markdown").stdout.splitlines()
    assert heading in headings
    assert best.startswith("| Q8")
    assert heading in requant.run(f"{command} --text text --html page.html").stdout
    assert f"<th>{heading}" in (requant.folder / "page.html").read_text(encoding="utf-8")


def test_what_cannot_be_measured_is_named(requant):
    EMBEDDERS["bert"].save(requant.source, MEAN)
    (requant.folder / "one").write_bytes(PASSAGES[3].encode())
    assert "at least 2 passages" in requant.run("compare in in --text one", FAILED_JOB).stderr
    convert(requant)
    convert(requant, "F32 --pooling cls", "cls.gguf")
    message = requant.run("compare out.gguf cls.gguf --text text", FAILED_JOB).stderr
    assert "pooling" in message

    EMBEDDERS["bert"].save(requant.output, pooling("max"))
    (warning,) = requant.json("compare out out --text text")["warnings"]
    assert "1_Pooling" in warning
