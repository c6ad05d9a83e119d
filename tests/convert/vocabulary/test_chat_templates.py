"""Chat templates come along from wherever transformers keeps them, unless they are broken."""

import json

import texts
from checkpoints import LFS_POINTER
from families import refuse
from vocabularies import (
    by_transformers,
    convert,
    keys,
    save,
)


def test_chat_templates_come_from_every_place_that_transformers_saves_them(requant, folder):
    def templates():
        convert(requant)
        found = keys(requant)
        named = {it: found[f"chat_template.{it}"] for it in found.get("chat_templates", [])}
        return named | {"default": found["chat_template"]}

    save(folder, texts.tokenizer(starts=False))
    (folder / "chat_template.json").write_text(json.dumps({"chat_template": "{{ a }}"}))
    assert templates() == {"default": "{{ a }}"}

    listed = [{"name": name, "template": f"{{{{ {name} }}}}"} for name in ("default", "rag")]
    save(folder, chat_template=listed)
    assert templates() == by_transformers(folder).chat_template

    save(folder, chat_template={"default": "{% generation %}a{% endgeneration %}", "rag": "b"})
    assert templates() == by_transformers(folder).chat_template

    save(folder, chat_template="{{ old }}")
    (folder / "chat_template.jinja").write_bytes(b"{{ a }}\r\n{{ b }}\r{{ c }}")
    (folder / "additional_chat_templates").mkdir()
    (folder / "additional_chat_templates" / "tool_use.jinja").write_text("{{ tools }}")
    assert templates() == by_transformers(folder).chat_template


def test_a_broken_chat_template_is_refused_in_any_container(requant, folder):
    def assert_refused(name, cause):
        for message in (refuse(requant), requant.refuse("NO_QUANT")):
            assert f"{name}: " in message and cause in message

    whole = "{% for it in messages %}{{ it.role + ': ' }}{% endfor %}"
    save(folder, texts.tokenizer(starts=False))
    for value, cause in [
        (whole[:-3], "cut short"),
        ({"default": whole, "rag": whole[:-12]}, "is cut short"),
        (7, "neither a text"),
        ([{"template": whole}], "neither a text"),
    ]:
        save(folder, chat_template=value)
        assert_refused("tokenizer_config.json", cause)
    save(folder)
    for content, cause in [
        (LFS_POINTER, "Git LFS"),
        (b"", "empty"),
        (b"<!DOCTYPE html>", "web page"),
        (whole[:40].encode(), "cut short"),
        (b"{# A comment", "cut short"),
    ]:
        (folder / "chat_template.jinja").write_bytes(content)
        assert_refused("chat_template.jinja", cause)


def test_a_template_that_only_transformers_takes_is_refused_only_for_gguf(requant, folder):
    for value, cause in [
        ("{% if messages: %}a{% endif %}", "not Jinja"),
        ({"a-b": "a", "a.b": "b"}, "'a_b'"),
        ({str(name): "a" for name in range(65)}, "65 chat templates"),
    ]:
        save(folder, texts.tokenizer(starts=False), chat_template=value)
        assert cause in refuse(requant)
        requant.quantize(None, "NO_QUANT")


def test_a_template_that_fails_on_the_built_in_chats_is_reported(requant, folder):
    save(folder, texts.tokenizer(starts=False), chat_template="{{ raise_exception('No chats') }}")
    job = "calibrate in -o out.imatrix --chunks 1 --context 16 --backend cpu"
    (warning,) = requant.json(job)["warnings"]
    assert "No chats" in warning
