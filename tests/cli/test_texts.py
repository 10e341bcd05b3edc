"""The files of `--text`."""

import json
from pathlib import Path

import pytest
import writers

from nuq_observers.adapters.hf.text import batches_of
from nuq_observers.cli import arguments, texts

MESSAGES = [{"role": "user", "content": "Why é?"}, {"role": "assistant", "content": "So."}]
PARTS = [own | {"content": [{"type": "text", "text": own["content"]}]} for own in MESSAGES]
GOOD = b'{"text": "One."}\n\n'


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def windows(*names, tokenizer=None, tokens=4096, **options):
    tokenizer, pieces = tokenizer or writers.tokenizer(), texts.read(list(map(Path, names)), 64)
    batches = batches_of(tokenizer, pieces, tokens, 64, **options)
    return sorted(tokenizer.decode(row) for batch in batches for row in batch["input_ids"])


@pytest.mark.parametrize("encoding, end", [("utf-8", "\n"), ("utf-8-sig", "\r\n")])
def test_several_files_of_both_kinds(encoding, end):
    records = {"text": "A\u2028b"}, {"text": ""}, {"messages": MESSAGES}, {"messages": PARTS}
    lines = "\n \n".join(json.dumps(record, ensure_ascii=False) for record in records)
    Path("a.JSONL").write_text(lines, encoding, newline=end)
    Path("b.txt").write_text('{"text":\n"plain"}\n', encoding, newline=end)
    chat = "<s>user: Why é?</s><s>assistant: So.</s>"
    assert windows("a.JSONL", "b.txt") == ["<s>A\u2028b", chat, chat, '<s>{"text":\n"plain"}\n']


def test_windows_come_from_all_of_long_files_and_evaluation_prefers_others():
    for name in "abcd":
        Path(name).write_text("".join(f"{name}{number:05} " for number in range(30_000)))
    found = windows(*"abcd", tokens=1024)
    assert all(3 <= sum(name in window for window in found) <= 5 for name in "abcd")
    assert set(found).isdisjoint(windows(*"abcd", tokens=1024, others=True))


@pytest.mark.parametrize(
    "line, cause",
    [
        (b'{"text": "cut', "is not JSON"),
        (b'["text"]', "must be an object"),
        (b'{"text": null}', "must be an object"),
        (b'{"messages": [{"from": "human", "value": "Hi"}]}', '"role"'),
        (b'{"messages": [{"role": "user", "content": [{"type": "image"}]}]}', "not text"),
        (b'{"text": "\\ud83d"}', "half of a character"),
        (b'{"text": "caf\xe9"}', "not UTF-8"),
    ],
)
def test_a_bad_line_is_named(line, cause):
    Path("a.jsonl").write_bytes(GOOD + line + b"\n" + GOOD)
    with pytest.raises(ValueError, match=f"a.jsonl, line 3.*{cause}"):
        list(texts.read([Path("a.jsonl")], 64))


def test_bad_bytes_far_into_a_plain_file_are_named():
    Path("a.txt").write_bytes(b"Words.\r\n" * 5000 + b"caf\xe9")
    with pytest.raises(ValueError, match="a.txt, line 5001 is not UTF-8"):
        list(texts.read([Path("a.txt")], 64))


@pytest.mark.parametrize("template", [None, "{{ raise_exception('Roles must alternate') }}"])
def test_a_conversation_that_the_model_cannot_take_is_named(template):
    Path("a.jsonl").write_bytes(GOOD + json.dumps({"messages": MESSAGES}).encode())
    (tokenizer := writers.tokenizer()).chat_template = template
    with pytest.raises(
        ValueError, match="line 3 is a conv.*" + ("alternate" if template else "no")
    ):
        windows("a.jsonl", tokenizer=tokenizer)


def test_the_model_may_follow_the_text():
    for line, count in (("m q --text a b --text c", 3), ("--text a m q", 1), ("m --text a q", 1)):
        options = arguments.parse(["evaluate", *line.split()])
        assert (options.model, options.quantized, len(options.text)) == ("m", Path("q"), count)
