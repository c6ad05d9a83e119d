"""Texts as people have them. Chats give transformers' tokens, and plain texts llama-imatrix's."""

import gzip
import json
import math

import numpy as np
import pytest
import transformers

import llama_cpp
import texts
from checkpoints import edit_json
from networks import Network, inputs_of
from program import WRONG_USAGE

NETWORK = Network(layers=1, hidden=32, intermediate=32)
CONTEXT, CHUNKS = 64, 4
FLAGS = f"--context {CONTEXT} --chunks {CHUNKS} --backend cpu"
LINES = [texts.text(8, seed) for seed in range(40)]
PAIRS = list(zip(LINES[::2], LINES[1::2], strict=True))

TEMPLATE = """{{ bos_token }}{% if tools %}{{ tools | tojson }}{% endif %}
{% for message in messages %}{{ message.role }}: {{ message.content }}
{% if 'tool_calls' in message %}{{ message.tool_calls[0].function | tojson }}{% endif %}
{{ eos_token }}{% endfor %}"""


def turn(role, content, **more):
    return {"role": role, "content": content, **more}


def exchange(question, answer):
    return [turn("user", question), turn("assistant", answer)]


def jsonl(records):
    return "".join(json.dumps(record) + "\n" for record in records)


@pytest.fixture(autouse=True)
def model(requant):
    NETWORK.save(requant.source)
    edit_json(requant.source / "tokenizer_config.json", bos_token="<s>", eos_token="</s>")
    (requant.source / "chat_template.jinja").write_text(TEMPLATE)


def by_transformers(requant, chats, tools=None):
    tokenizer = transformers.AutoTokenizer.from_pretrained(requant.source)
    encoded = tokenizer.apply_chat_template(chats, tools=tools, return_dict=True)
    return [token for ids in encoded["input_ids"] for token in ids]


def as_text(text):
    """With a BOS, and no other control token."""
    tokenizer = texts.tokenizer(starts=True)
    tokenizer.encode_special_tokens = True
    return tokenizer.encode(text).ids


def assert_gives(requant, content, ids, flags="", name="data", source="in"):
    """By each column of the imatrix, which a single wrong token upsets. Returns the warnings."""
    (requant.folder / name).write_bytes(content if isinstance(content, bytes) else content.encode())
    report = requant.json(f"calibrate {source} {name} -o ours.gguf {FLAGS} {flags}")
    chunks = np.reshape(ids[: CONTEXT * CHUNKS], (CHUNKS, CONTEXT))
    chunks[:, 0] = texts.START
    inputs = inputs_of(NETWORK.model, chunks.tolist())["model.layers.0.mlp.up_proj"]
    found, _ = llama_cpp.imatrix(requant.folder / "ours.gguf")["blk.0.ffn_up.weight"]
    np.testing.assert_allclose(found, np.square(inputs).mean(0), rtol=1e-3)
    return report["warnings"]


def refuse(requant, content, name="data"):
    (requant.folder / name).write_bytes(content if isinstance(content, bytes) else content.encode())
    return requant.refuse(FLAGS, paths=f"calibrate in {name} -o ours.gguf")


SHAPES = {
    "openai": lambda question, answer: {"id": 1, "messages": exchange(question, answer)},
    "bare": exchange,
    "parts": lambda question, answer: {
        "messages": [
            turn(
                "user", [{"type": "image_url", "image_url": {}}, {"type": "text", "text": question}]
            ),
            turn("assistant", answer, tool_calls=None),
        ]
    },
    "sharegpt": lambda question, answer: {
        "conversations": [{"from": "human", "value": question}, {"from": "gpt", "value": answer}]
    },
    "alpaca": lambda question, answer: {"instruction": question, "input": "", "output": answer},
    "pandas": lambda question, answer: {"query": question, "input": math.nan, "output": answer},
    "input and output": lambda question, answer: {"input": question, "output": answer},
    "trl": lambda question, answer: {
        "prompt": [turn("user", question)],
        "completion": [turn("assistant", answer)],
    },
    "plain prompt": lambda question, answer: {
        "prompt": question,
        "chosen": [turn("assistant", answer)],
    },
    "repeated prompt": lambda question, answer: {
        "prompt": question,
        "chosen": exchange(question, answer),
    },
}


@pytest.mark.parametrize("shape", SHAPES)
def test_chats_go_through_the_template(requant, shape):
    ids = by_transformers(requant, [exchange(*pair) for pair in PAIRS])
    records = [SHAPES[shape](*pair) for pair in PAIRS]
    assert not assert_gives(requant, jsonl(records), ids)
    assert not assert_gives(requant, json.dumps(records, indent=2).encode("utf-16"), ids)


def test_so_they_do_for_a_gguf_file_and_in_a_comparison(requant):
    chats = [exchange(*pair) for pair in PAIRS]
    requant.quantize(None, "F32 --pre-tokenizer gpt-2", paths="in in.gguf")
    assert_gives(requant, jsonl(chats), by_transformers(requant, chats), source="in.gguf")

    requant.quantize(None, "Q4_0", paths="in.gguf out.gguf")
    tokenizer = transformers.AutoTokenizer.from_pretrained(requant.source)
    rendered = "".join(tokenizer.apply_chat_template(chats, tokenize=False))
    (requant.folder / "rendered").write_bytes(rendered.removeprefix("<s>").encode())
    of_chats, of_parsed, of_text = (
        requant.json(f"compare in.gguf out.gguf --text {text} {FLAGS}")["models"][0]["predictions"]
        for text in ("data", "rendered --parse-special", "rendered")
    )
    assert of_chats == of_parsed != of_text


def test_tools_and_their_calls(requant):
    tool = {"description": "it's <b> & \\u003c", "name": "find"}
    call = {"arguments": {"word": "café"}, "name": "find"}
    encoded = call | {"arguments": json.dumps(call["arguments"])}

    def chat(function):
        asks = turn("assistant", "", tool_calls=[{"type": "function", "function": function}])
        return [turn("system", "be"), turn("user", "hi"), asks, turn("tool", "7")]

    ids = by_transformers(requant, [chat(call)] * 4, [tool])
    assert_gives(requant, jsonl([{"messages": chat(encoded), "tools": [tool]}] * 4), ids)
    turns = {"human": "hi", "function_call": json.dumps(call), "observation": "7"}
    conversations = [{"from": role, "value": value} for role, value in turns.items()]
    record = {"conversations": conversations, "system": "be", "tools": json.dumps([tool])}
    assert_gives(requant, jsonl([record] * 4), ids)


def test_a_control_token_inside_a_record_is_text_unless_it_is_parsed(requant):
    chats = [[turn("user", f"</s>{line}<s> a")] for line in LINES]
    assert_gives(requant, jsonl(chats), by_transformers(requant, chats), "--parse-special")
    end = texts.SPECIALS.index("</s>")
    ids = [token for (it,) in chats for token in [*as_text(f"user: {it['content']}\n"), end]]
    assert_gives(requant, jsonl(chats), ids)


def test_parse_special_is_that_of_llama_imatrix(requant):
    NETWORK.save_gguf(requant.folder / "in.gguf")
    (requant.folder / "text").write_bytes("</s> <unk><s>".join(LINES).encode())
    peer = f"--chunks {CHUNKS} -c {CONTEXT} -b {CONTEXT} -t 1 --no-ppl {llama_cpp.EXACT}"
    results = []
    for flag in ("", "--parse-special"):
        llama_cpp.run(
            requant.folder, f"llama-imatrix -m in.gguf -f text -o peer.gguf {peer} {flag}"
        )
        requant.run(f"calibrate in.gguf text -o ours.gguf {FLAGS} {flag}")
        ours, theirs = (
            llama_cpp.imatrix(requant.folder / name)["blk.0.ffn_up.weight"][0]
            for name in ("ours.gguf", "peer.gguf")
        )
        np.testing.assert_allclose(ours, theirs, rtol=2e-3)
        results.append(theirs)
    assert not np.allclose(*results, rtol=1e-2)
    assert "--calibration" in requant.refuse("Q8_0 --parse-special", WRONG_USAGE)


def test_a_template_that_refuses_a_system_message_gets_it_from_the_user(requant):
    guard = "{% if messages[0].role == 'system' %}{{ raise_exception('no system') }}{% endif %}"
    (requant.source / "chat_template.jinja").write_text(guard + TEMPLATE)
    ids = by_transformers(requant, [exchange(f"be\n\n{q}\nthis", a) for q, a in PAIRS])
    records = [{"system": "be", "instruction": q, "input": "this", "output": a} for q, a in PAIRS]
    assert not assert_gives(requant, jsonl(records), ids)


def test_of_a_chat_that_is_too_long_for_the_bounds_of_a_template_the_start_is_used(requant):
    quadratic = "{% for it in messages %}{{ messages[loop.index0].content }}</s>{% endfor %}"
    (requant.source / "chat_template.jinja").write_text("<s>" + quadratic)
    chat = [message for pair in PAIRS * 10 for message in exchange(*pair)]
    assert not assert_gives(requant, jsonl([chat]), by_transformers(requant, [chat]))


@pytest.mark.parametrize(
    ("template", "cause"),
    [(None, "no chat template"), ("{{ raise_exception('never') }}", "never"), ("hi", "leaves out")],
)
def test_with_no_template_that_works_a_chat_is_plain_text(requant, template, cause):
    path = requant.source / "chat_template.jinja"
    path.write_text(template) if template else path.unlink()
    chats = jsonl(exchange(*pair) for pair in PAIRS)
    (warning,) = assert_gives(requant, chats, as_text("\n\n".join(LINES)))
    assert cause in warning


def test_an_empty_cell_of_a_table_is_an_empty_text(requant):
    records = [{"instruction": None, "input": None, "output": line} for line in LINES]
    ids = by_transformers(requant, [exchange("", line) for line in LINES])
    assert_gives(requant, jsonl(records), ids)


def test_text_records_are_joined_by_blank_lines(requant):
    ids = as_text("\n\n".join(LINES))
    records = [{"text": line, "url": "x"} for line in LINES]
    assert not assert_gives(requant, jsonl([{"text": None}, {"text": ""}, *records]), ids)
    assert not assert_gives(requant, json.dumps(LINES), ids)


@pytest.mark.parametrize(
    "start", ["{{Infobox}}", '{"text": "a"} is JSON.', '{"a": 1}\n', "[1] See", '["a", "b"] is']
)
def test_a_text_that_starts_like_json_is_text(requant, start):
    text = start + "\n".join(LINES)
    assert_gives(requant, text, as_text(text))


def test_only_the_start_of_a_large_file_is_read(requant):
    chats = [exchange(*pair) for pair in PAIRS]
    content = json.dumps(chats * 20)[:-1].encode() + b"\xff" * 1_000_000
    assert not assert_gives(requant, content, by_transformers(requant, chats))


@pytest.mark.parametrize(("stray", "read_as"), [(b"\xe9", "\ufffd"), (b"\0", "\0")])
def test_a_stray_byte_is_survived(requant, stray, read_as):
    rest = "\n".join(LINES)
    warnings = assert_gives(
        requant, b"caf" + stray + b" " + rest.encode(), as_text(f"caf{read_as} {rest}")
    )
    assert len(warnings) == (stray != b"\0")


def test_a_bad_record_is_named_with_its_line(requant):
    good = json.dumps({"text": "a"})
    for record, cause in [
        ('{"title": "a", "body": "b"}', "`title`, `body`"),
        ('{"messages": [{"role": "user", "content": "a"}, {"text": "b"}]}', "message 2"),
        ('{"messages": [{"role": "user", "content": [{"type": "odd"}]}]}', "odd"),
        ('{"question": "a", "answer": 2}', "`answer` (no string)"),
        ("{'text': 'a'}", "not JSON"),
        ('{"text": ["a', "ends inside"),
    ]:
        message = refuse(requant, f"{good}\n{good}\n{record}")
        assert "line 3" in message and cause in message
    assert "line 1" in refuse(requant, f'{{"text": nil}}\n{good}\n{good}')
    assert "line 2" in refuse(requant, '[\n{"text": "a",}]', "data.json")


def test_a_file_that_is_no_text_is_named_for_what_it_is(requant):
    text = "\n".join(LINES)
    for content, cause in [
        (gzip.compress(text.encode()), "gzip"),
        (b"PAR1\x15\x04\x15\x00" + text.encode(), "Parquet"),
        ((requant.source / "model.safetensors").read_bytes(), "safetensors"),
        (NETWORK.save_gguf(requant.folder / "in.gguf").read_bytes(), "GGUF"),
        (text.encode("utf-16-le"), "UTF-8"),
        (("Привет, мир. " * 99).encode("cp1251"), "UTF-8"),
        (f"version https://git-lfs.github.com/spec/v1\noid sha256:{'1f' * 32}\n", "Git LFS"),
    ]:
        assert cause in refuse(requant, content)
