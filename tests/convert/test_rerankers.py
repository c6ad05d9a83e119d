"""A reranker becomes the GGUF model with which llama-server gives the scores of transformers."""

import json

import numpy as np
import pytest

import llama_cpp
import texts
from checkpoints import edit_json, read, write
from families import assert_predicts_as, convert, refuse
from search_models import CLASSIFIER, EMBEDDERS, QWEN3_RERANKER, RERANKERS

QUERY = texts.text(5, seed=3)
DOCUMENTS = [texts.text(words, seed=words) for words in (4, 12, 20)]
QWEN3_PROMPT = (
    "<|im_start|>system\nJudge whether the Document meets the requirements based on the Query and"
    ' the Instruct provided. Note that the answer can only be "yes" or "no".<|im_end|>\n'
    "<|im_start|>user\n<Instruct>: Given a web search query, retrieve relevant passages that answer"
    " the query\n<Query>: {query}\n<Document>: {document}<|im_end|>\n"
    "<|im_start|>assistant\n<think>\n\n</think>\n\n"
)
CHATML = "{% for it in messages %}<|im_start|>{{ it.role }}\n{{ it.content }}<|im_end|>{% endfor %}"
YES, NO = (QWEN3_RERANKER.tokenizer.token_to_id(it) for it in ("yes", "no"))


def scores(requant):
    return llama_cpp.rerank(requant.folder, "out.gguf", QUERY, DOCUMENTS)


def assert_scores_are(found, expected):
    assert np.ptp(expected) > 0.03, "the documents would not be told apart"
    np.testing.assert_allclose(found, expected, atol=0.003)


def assert_log_odds_are(requant, reranker, prompt, weights):
    """`weights` says how much each logit adds to the log-odds that a document fits."""
    logits = [reranker.logits(prompt.format(query=QUERY, document=it)) for it in DOCUMENTS]
    expected = [sum(weight * it[id] for id, weight in weights.items()) for it in logits]
    found = scores(requant)
    assert_scores_are(np.log(found / (1 - found)), expected)


@pytest.mark.parametrize("name", RERANKERS)
def test_llama_server_scores_as_transformers_does(requant, name):
    reranker = RERANKERS[name]
    reranker.save(requant.source)
    warnings = convert(requant)["warnings"]
    assert ["the type 0" in it for it in warnings] == ([True] if name == "bert" else [])
    assert_scores_are(scores(requant), [reranker.logits(QUERY, it)[0] for it in DOCUMENTS])


@pytest.mark.parametrize(
    ("labels", "first"), [(["LABEL_0", "LABEL_1"], 1), (["agrees", "neutral", "differs"], 0)]
)
def test_of_several_labels_the_server_gives_the_positive_or_the_first(requant, labels, first):
    classifier = EMBEDDERS["xlm_roberta"].changed(CLASSIFIER, id2label=dict(enumerate(labels)))
    classifier.save(requant.source)
    (warning,) = convert(requant)["warnings"]
    assert f"'{labels[first]}'" in warning
    stored = llama_cpp.metadata(requant.folder / "out.gguf")["bert.classifier.output_labels"]
    assert (stored[0], sorted(stored)) == (labels[first], sorted(labels))
    assert_scores_are(scores(requant), [classifier.logits(QUERY, it)[first] for it in DOCUMENTS])


@pytest.mark.parametrize(
    ("card", "is_tied"),
    [
        ("---\npipeline_tag: text-ranking\n---\n# Qwen3-Reranker-0.6B\n", True),
        ("---\nbase_model: Qwen/Qwen3-Reranker-8B\n---\n# Tuned\n", False),
    ],
)
def test_qwen3_reranker_and_its_fine_tunes_are_told_by_their_card(requant, card, is_tied):
    reranker = QWEN3_RERANKER.changed(tie_word_embeddings=is_tied)
    if is_tied:
        reranker.model.lm_head.weight /= 8
    folder = reranker.save(requant.source)
    (folder / "README.md").write_text(card)
    (folder / "chat_template.jinja").write_text(CHATML)
    assert convert(requant)["warnings"] == []
    assert_log_odds_are(requant, reranker, QWEN3_PROMPT, {YES: 1, NO: -1})
    assert "output.weight" not in llama_cpp.formats(requant.folder / "out.gguf")


def test_the_user_says_what_the_folder_does_not(requant):
    card = QWEN3_RERANKER.save(requant.source) / "README.md"
    card.write_text("---\npipeline_tag: text-ranking\n---\n")
    (warning,) = convert(requant)["warnings"]
    assert "--pooling rank" in warning
    assert convert(requant, "F32 --pooling rank")["warnings"] == []
    assert_log_odds_are(requant, QWEN3_RERANKER, QWEN3_PROMPT, {YES: 1, NO: -1})
    (compared,) = requant.json("compare in out.gguf")["models"]
    assert compared["skipped"] == []

    card.write_text("# Qwen3-Reranker\n")
    assert convert(requant, "F32 --pooling none")["warnings"] == []
    assert_predicts_as(requant, QWEN3_RERANKER.model)


@pytest.mark.parametrize("no", [41, None])
def test_a_cross_encoder_names_its_own_answers_and_prompt(requant, no):
    module = "LogitScore", {"true_token_id": 40, "false_token_id": no}
    folder = QWEN3_RERANKER.save(requant.source, module)
    content = "{{ messages | selectattr('role', 'eq', '%s') | map(attribute='content') | first }}"
    template = "|".join(content % role for role in ("system", "query", "document")) + "<|im_end|>"
    (folder / "chat_template.jinja").write_text(template)
    prompts = {"prompts": {"law": "Find the ruling"}, "default_prompt_name": "law"}
    (folder / "config_sentence_transformers.json").write_text(json.dumps(prompts))
    assert convert(requant)["warnings"] == []
    prompt = "Find the ruling|{query}|{document}<|im_end|>"
    assert_log_odds_are(requant, QWEN3_RERANKER, prompt, {40: 1} | ({no: -1} if no else {}))


@pytest.mark.parametrize("weights", [{0: 1}, {0: -1, 1: 1}])
def test_a_qwen3_classifier_gives_the_chance_that_a_document_fits(requant, weights):
    classifier = QWEN3_RERANKER.changed(CLASSIFIER, num_labels=len(weights))
    folder = classifier.save(requant.source)
    assert "rerank.jinja" in " ".join(convert(requant)["warnings"])

    prompt = "Q: {query} D: {document}<|im_end|>"
    (folder / "additional_chat_templates").mkdir()
    (folder / "additional_chat_templates" / "rerank.jinja").write_text(prompt)
    assert "rerank.jinja" not in " ".join(convert(requant)["warnings"])
    assert_log_odds_are(requant, classifier, prompt, weights)


def test_what_cannot_rerank_is_refused_by_name(requant):
    folder = RERANKERS["modern_bert"].save(requant.source)
    edit_json(folder / "config.json", classifier_pooling="cls")
    assert "classifier_pooling" in refuse(requant)

    RERANKERS["bert"].save(folder)
    write(folder / "model.safetensors", {k: v for k, v in read(folder).items() if "pool" not in k})
    assert "pooler.dense.weight" in refuse(requant)

    EMBEDDERS["bert"].changed("AutoModelForTokenClassification").save(folder)
    assert "'classifier." in refuse(requant)

    EMBEDDERS["nomic_bert"].save(folder)
    assert "reranks only with" in refuse(requant, "Q8_0 --pooling rank")

    EMBEDDERS["qwen3"].changed("AutoModelForCausalLM").save(folder)
    assert "'yes'" in refuse(requant, "Q8_0 --pooling rank")

    QWEN3_RERANKER.save(folder, ("LogitScore", {"true_token_id": 10**6}))
    assert "1000000" in refuse(requant)
