import io
import json
import re
from collections import Counter

import numpy as np
import pytest

import tensorweld as tw
from support.decoders import END, POSITIONS, VOCABULARY, write_tokenizer
from tensorweld.cli import main
from tensorweld.llm.sampling import Sampler, Sampling
from tensorweld.llm.text import Text
from tensorweld.runtime.program import LoadedProgram


@pytest.mark.parametrize("length", [1, 7, 64, 66, 129])
def test_greedy_tokens_are_the_likeliest(model, length):
    prompt = list(range(300, 300 + length))
    new = list(model.generate(prompt, 6, stop_at_eos=False))
    logits = model.logits(prompt + new)
    assert logits.shape == (length + 6, VOCABULARY)
    rows = logits[length - 1 : -1]
    assert rows.argmax(1).tolist() == new


def test_a_token_is_one_native_call(model, monkeypatch):
    calls, run_on = [], LoadedProgram.run_on
    monkeypatch.setattr(LoadedProgram, "run_on", lambda *xs: calls.append(xs[0]) or run_on(*xs))
    list(model.generate(range(150)[::-1], 9, stop_at_eos=False, speculate=False))
    assert list(Counter(calls).values()) == [2, 8]
    assert model.stats.copies == model.stats.host_calls == 0


def test_a_seed_repeats_a_sample(model):
    first, again, other = (list(model.generate([5], 20, 1.0, False, seed=n)) for n in (1, 1, 2))
    assert first == again != other


@pytest.mark.parametrize(
    ("options", "expected"),
    [
        ((1,), [0.2, 0.4, 0.1, 0.3]),
        ((0.5,), np.array([4, 16, 1, 9]) / 30),
        ((1, 2), [0, 4 / 7, 0, 3 / 7]),
        ((1, 0, 0.75), [2 / 9, 4 / 9, 0, 3 / 9]),
        ((1, 3, 0.75), [0, 4 / 7, 0, 3 / 7]),
        ((1, 0, 1, 0.6), [0, 4 / 7, 0, 3 / 7]),
        ((1e-320, 9, 1), [0, 1, 0, 0]),
    ],
)
def test_samples_follow_their_distribution(options, expected):
    sample, logits = Sampler(Sampling(*options, seed=0)), np.full(700, -np.inf, np.float32)
    tokens = [3, 255, 256, 699]
    logits[tokens] = np.log([2, 4, 1, 3])
    shares = (
        np.bincount([tokens.index(sample(logits, [])) for _ in range(3000)], minlength=4) / 3000
    )
    np.testing.assert_allclose(shares, expected, atol=0.03)
    assert not shares[np.equal(expected, 0)].any()


def test_a_full_context_is_an_error_after_the_tokens_that_fit(model, folder):
    run = model.generate([7] * (POSITIONS - 3), stop_at_eos=False)
    with pytest.raises(tw.LimitError, match="context is full: it holds 160 tokens"):
        list(run)
    assert (len(run.ids), run.stop_reason) == (3, "context")
    assert list(model.generate([7] * (POSITIONS - 3), 3, stop_at_eos=False)) == run.ids
    with pytest.raises(tw.LimitError, match="the prompt's 160 tokens"):
        model.generate([7] * POSITIONS)
    with pytest.raises(tw.ArgumentError, match="past the 160 positions"):
        tw.llm.load(folder, context=161)


@pytest.mark.parametrize(
    ("prompt", "options", "message"),
    [
        ([1, VOCABULARY], {}, "token id 600 at position 1 is out of range"),
        ([-1], {}, "token id -1"),
        ([1.5], {}, "flat list of integers"),
        ([[1, 2]], {}, "flat list of integers"),
        (None, {}, "flat list of integers"),
        ([], {}, "no tokens"),
        ("\ud800", {}, "not valid Unicode"),
        ([{"role": "user"}], {}, "message 0"),
        ([1], {"temperature": -1}, "temperature"),
        ([1], {"top_p": 0}, "top_p"),
        ([1], {"top_k": 0.5}, "top_k"),
        ([1], {"min_p": 2}, "min_p"),
        ([1], {"repetition_penalty": 0}, "repetition_penalty"),
        ([1], {"logit_bias": {VOCABULARY: 1}}, "past the vocabulary"),
        ([1], {"stop": [""]}, "stop string"),
        ([1], {"tools": [{}]}, "chat template"),
        ("a", {"tools": [{}]}, "no place for tools"),
        ("a", {"template_args": {"messages": [1]}}, "cannot have messages"),
        ([1], {"max_new_tokens": -1}, "max_new_tokens"),
    ],
)
def test_bad_arguments_are_refused_at_once(model, prompt, options, message):
    with pytest.raises(tw.ArgumentError, match=message):
        model.generate(prompt, **options)


def test_a_prompt_or_progress_of_another_type_is_refused(model, folder):
    with pytest.raises(tw.ArgumentError, match="text or a list of messages, not int"):
        model.encode(5)
    with pytest.raises(tw.ArgumentError, match="progress must be a function"):
        tw.llm.load(folder, progress=True)


def test_text_goes_through_the_chat_template_as_text(model):
    prompt = "{{ 7 * 7 }}"
    assert model.encode(prompt) == [*b"[user]{{ 7 * 7 }}", END, *b"[assistant]"]
    assert model.encode(prompt, chat=False) == list(prompt.encode())
    assert model.encode([{"role": "user", "content": prompt}]) == model.encode(prompt)
    ids = list(model.generate(model.encode(prompt), 12))
    assert "".join(model.generate(prompt, 12)) == model.decode(ids)


@pytest.mark.parametrize(
    ("template", "options", "expected"),
    [
        ("{{ tools is none }} {{ bos_token is defined }} {{ sep_token }}", {}, "True False |"),
        ("{% generation %}a{% endgeneration %}{{ 'content' in messages[0] }}", {}, "aFalse"),
        ("{{ messages[0].tool_calls | tojson }}", {}, '[{"b": "é<", "a": 2}]'),
        (
            "{{ messages[0].tool_calls | tojson(True, sort_keys=True, separators=(',', ':')) }}",
            {},
            '[{"a":2,"b":"\\u00e9<"}]',
        ),
        ("unused", {"tools": [{"name": "f"}]}, "use f"),
        ("{{ think }} {{ add_generation_prompt }}", {"arguments": {"think": 0}}, "0 True"),
    ],
)
def test_templates_have_the_environment_of_transformers(template, options, expected, tmp_path):
    write_tokenizer(tmp_path)
    named = {"default": template, "tool_use": "use {{ tools[0].name }}"}
    listed = [{"name": name, "template": text} for name, text in named.items()]
    settings = {"chat_template": listed, "sep_token": "|"}
    (tmp_path / "tokenizer_config.json").write_text(json.dumps(settings))
    call = {"role": "assistant", "content": None, "tool_calls": [{"b": "é<", "a": 2}]}
    assert bytes(Text(tmp_path).encode_chat([call], **options)).decode() == expected


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16", "utf-16-be", "utf-32"])
def test_text_files_may_be_in_any_unicode_encoding(encoding, tmp_path):
    write_tokenizer(tmp_path)
    (tmp_path / "chat_template.jinja").write_text("é{{ messages[0].content }}{{ eos_token }}\r\n")
    for path in tmp_path.glob("*.j*"):
        path.write_bytes(path.read_bytes().decode().encode(encoding))
    assert Text(tmp_path).encode_chat([{"role": "user", "content": "hi"}]) == [*"éhi".encode(), END]


@pytest.mark.parametrize("name", ["chat_template.jinja", "tokenizer.json", "tokenizer_config.json"])
def test_a_file_in_a_legacy_code_page_is_named(name, tmp_path):
    write_tokenizer(tmp_path)
    (tmp_path / name).write_text('{"é": 1}', "cp1252")
    with pytest.raises(tw.ParseError, match=rf"{name}: .* not UTF-8: .* at byte 2"):
        Text(tmp_path).encode_chat([{"role": "user", "content": "hi"}])


def test_a_template_cannot_reach_python(tmp_path):
    write_tokenizer(tmp_path)
    (tmp_path / "chat_template.jinja").write_text("{{ messages.__class__.__mro__ }}")
    with pytest.raises(tw.ArgumentError, match="unsafe"):
        Text(tmp_path).encode_chat([{"role": "user", "content": ""}])


def streamed(folder, ids, *stops):
    stream = Text(folder).stream([98], stops)
    pieces = [stream.step(token) for token in ids if not stream.has_stopped]
    return list(filter(None, [*pieces, stream.rest()]))


def test_streamed_text_has_whole_characters(folder):
    cut = "é😀".encode()[:-1]
    assert streamed(folder, [*"a€😀".encode(), END, *cut]) == ["a", "€", "😀", "é"]


def test_text_that_may_open_a_stop_string_is_held_back(folder):
    assert streamed(folder, b"xaaab!", "aab", "!") == ["x", "a"]
    assert streamed(folder, b"xaa", "aab") == ["x", "aa"]
    assert streamed(folder, [300, 301, 302], "1.", "w301") == ["w300."]


def test_a_stop_string_ends_text_and_ids(model):
    whole = model.generate("a", 30, 1.0, False, seed=1)
    stop = re.search(r"\d\.w\d", text := "".join(whole))[0]  # It spans two tokens.
    run = model.generate("a", 30, 1.0, False, seed=1, stop=stop)
    assert ("".join(run), run.stop_reason) == (text[: text.index(stop)], "stop")
    assert list(model.generate(run.prompt_ids, 30, 1.0, False, seed=1, stop=[stop])) == run.ids
    assert stop in model.decode(run.ids) and stop not in model.decode(run.ids[:-1])


def command(capsys, *arguments, name="generate"):
    with pytest.raises(SystemExit) as exit_:
        main([name, *map(str, arguments), "--target", "reference"])
    return exit_.value.code, *capsys.readouterr()


def test_the_command_prints_text_and_then_rates(folder, capsys):
    options = folder, "hi", "-n", 5, "--temperature", 0.8, "--top-k", 9, "--seed", 3, "--ignore-eos"
    status, text, messages = command(capsys, *options)
    record = json.loads(command(capsys, *options, "--json")[1])
    assert (status, text, len(record["token_ids"])) == (0, record["text"] + "\n", 5)
    assert "5 new tokens at" in messages and record["decode_tokens_per_s"] > 0


def test_the_command_keeps_its_text_when_the_context_fills(folder, capsys):
    status, text, messages = command(capsys, folder, "hi", "--raw", "--context", 5, "--json")
    assert (status, len(json.loads(text)["token_ids"])) == (2, 3)
    assert "load the model with a larger context, up to 160" in messages


@pytest.mark.parametrize("encoding", ["utf-8", "utf-16"])
def test_chat_remembers_until_it_is_cleared(encoding, folder, capsys, monkeypatch):
    asked, generate = [], tw.llm.Model.generate
    monkeypatch.setattr(
        tw.llm.Model, "generate", lambda *xs, **ks: asked.append(xs[1]) or generate(*xs, **ks)
    )
    typed = "é\r\n\nb\n/clear\nc\n/exit\nd\n".encode(encoding)
    monkeypatch.setattr("sys.stdin", io.TextIOWrapper(io.BytesIO(typed)))
    status, text, _ = command(capsys, folder, "-n", 1, "--system", "s", name="chat")
    reply = text.splitlines()[0]
    turns = [[message["content"] for message in messages] for messages in asked]
    assert (status, turns) == (0, [["s", "é"], ["s", "é", reply, "b"], ["s", "c"]])
