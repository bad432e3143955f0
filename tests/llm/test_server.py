import contextlib
import copy
import http.client
import itertools
import json
import re
import threading
import time
from concurrent.futures import ThreadPoolExecutor

import openai
import pytest

import tensorweld as tw
from support.decoders import END, write_tokenizer
from tensorweld.cli import main
from tensorweld.llm.requests import Decoding
from tensorweld.llm.server.access import Access, listen
from tensorweld.llm.server.app import Service
from tensorweld.llm.server.bodies import ApiError
from tensorweld.llm.server.replies import tool_calls
from tensorweld.llm.text import Text

HI = [{"role": "user", "content": "hi"}]
LONG = {"model": "tiny", "temperature": 1, "logit_bias": {END: -100}}


@contextlib.contextmanager
def serving(model, key=None, most=16):
    listener, access = listen("127.0.0.1", 0, key)
    service = Service(model, "tiny", access, most)
    server, service.port = service.server(), listener.getsockname()[1]
    thread = threading.Thread(target=server.run, args=([listener],))
    thread.start()
    service.running = server
    url, direct = f"http://127.0.0.1:{service.port}/v1", openai.DefaultHttpxClient(trust_env=False)
    try:
        with openai.OpenAI(base_url=url, api_key="k", max_retries=0, http_client=direct) as client:
            service.client, service.chat = client, client.chat.completions.create
            yield service
    finally:
        server.should_exit = True
        thread.join()


@pytest.fixture(scope="module")
def service(model):
    with serving(model) as running:
        yield running


def send(service, body, path="/v1/chat/completions", **headers):
    connection = http.client.HTTPConnection("127.0.0.1", service.port)
    data = body if isinstance(body, bytes) else json.dumps(body)
    connection.request("POST", path, data, {"Content-Type": "application/json"} | headers)
    return connection


def post(*arguments, **headers):
    with contextlib.closing(send(*arguments, **headers)) as connection:
        response = connection.getresponse()
        return response.status, json.load(response)


def until(condition):
    deadline = time.monotonic() + 60
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.005)


def test_chat_gives_what_generate_does_whole_and_streamed(service, model):
    run = model.generate(HI, 12, 1.0, seed=3, logit_bias={END: -100})
    text, options = "".join(run), {"messages": HI, "max_tokens": 12, "seed": 3, **LONG}
    reply = service.chat(**options, n=2)
    first, second = reply.choices
    assert (first.message.content, first.finish_reason) == (text, "length")
    assert second.index == 1 and second.message.content != text
    assert (reply.usage.prompt_tokens, reply.usage.completion_tokens) == (len(run.prompt_ids), 24)
    *chunks, last = service.chat(**options, stream=True, stream_options={"include_usage": True})
    assert "".join(x.choices[0].delta.content or "" for x in chunks) == text
    assert chunks[0].choices[0].delta.role == "assistant" and len(chunks) > 3
    assert (chunks[-1].choices[0].finish_reason, last.usage.completion_tokens) == ("length", 12)
    stop = re.search(r"\d\.", text)
    (stopped,) = service.chat(**options, stop=stop[0]).choices
    assert (stopped.message.content, stopped.finish_reason) == (text[: stop.start()], "stop")


def test_completions_and_models(service, model):
    client, texts = service.client, ["".join(model.generate(x, 16, chat=False)) for x in "ab"]
    for prompt in ["a", "b"], [[97], [98]]:
        reply = client.completions.create(model="tiny", prompt=prompt, temperature=0)
        assert [choice.text for choice in reply.choices] == texts
    chunks = client.completions.create(model="tiny", prompt="a", temperature=0, stream=True)
    assert "".join(chunk.choices[0].text for chunk in chunks) == texts[0]
    assert [x.id for x in client.models.list()] == [client.models.retrieve("tiny").id] == ["tiny"]
    with pytest.raises(openai.NotFoundError):
        client.models.retrieve("other")


@pytest.mark.parametrize(
    ("body", "status", "message"),
    [
        (b"{", 400, "not valid JSON"),
        (b"[" * 100_000, 400, "not valid JSON"),
        (b"[]", 400, "JSON object"),
        (b" " * (2**20 + 1), 413, "past the limit"),
        ({}, 400, "messages: Field required"),
        ({"messages": [{"role": "user"}]}, 400, "message 0"),
        ({"messages": [{"role": "user", "content": [{"type": "image_url"}]}]}, 400, "content"),
        ({"messages": [{"role": "user", "content": "\ud800"}]}, 400, "(?i)unicode"),
        ({"messages": [{"role": "user", "content": "a" * 200}]}, 400, "past the context of 160"),
        ({"messages": HI, "max_tokens": 150, "stream": True}, 400, "past the context of 160"),
        ({"messages": HI, "temperature": "1"}, 400, "temperature"),
        ({"messages": HI, "min_p": 7}, 400, "min_p"),
        ({"messages": HI, "logit_bias": {"600": 1}}, 400, "past the vocabulary"),
        ({"messages": HI, "logprobs": True}, 400, "logprobs = true is not implemented"),
        ({"messages": HI, "mirostat": 1}, 400, "mirostat: not implemented"),
        ({"messages": HI, "tool_choice": "required"}, 400, "tool_choice"),
    ],
    ids=lambda x: str(x)[:30],
)
def test_a_bad_request_gets_the_apis_error(service, body, status, message):
    found, reply = post(service, body)
    assert (found, reply["error"]["type"]) == (status, "invalid_request_error")
    assert re.search(message, reply["error"]["message"]) and not service.sequences


def test_a_web_page_cannot_use_it(service):
    body = {"messages": HI, "max_tokens": 1}
    for host in "localhost:1", "[::1]":
        assert post(service, body, Host=host)[0] == 200
    for host in "example.test", "localhost.example.test", "example.test@localhost", "[":
        assert post(service, body, Host=host)[0] == 403
    assert post(service, body, **{"Content-Type": "text/plain"})[0] == 415
    assert post(service, body, "/v1/embeddings")[1]["error"]["code"] == "unknown_url"


def test_another_address_needs_a_key(folder, capsys, monkeypatch):
    monkeypatch.delenv("TENSORWELD_API_KEY", raising=False)
    monkeypatch.setattr("socket.create_server", None)  # It must be refused before it listens.
    with pytest.raises(SystemExit, match="2"):
        main(["serve", str(folder), "--host", "0.0.0.0"])
    assert "needs an API key" in capsys.readouterr().err
    Access("k", None).check({"host": "example.test", "authorization": "Bearer k"})
    for given in "", "Bearer", "Bearer é", "Basic k", "Bearer kk":
        with pytest.raises(ApiError, match="API key"):
            Access("k", None).check({"authorization": given})


@pytest.mark.parametrize("stream", [True, False])
def test_a_client_that_leaves_frees_its_place_in_the_queue(stream, model, monkeypatch):
    gate, advance, seen = threading.Event(), Decoding.advance, []
    monkeypatch.setattr(
        Decoding, "advance", lambda *xs: (seen.append(xs[0]), gate.wait(60), advance(*xs))
    )
    with serving(model, "k", most=1) as service:
        assert post(service, {"messages": HI})[0] == 401
        body = {"messages": HI, "stream": stream, "ignore_eos": True}
        connection = send(service, body, Authorization="Bearer k")
        until(lambda: seen)
        with pytest.raises(openai.RateLimitError):
            service.chat(messages=HI, **LONG)
        connection.close()
        until(lambda: seen[0].is_done)
        gate.set()
        until(lambda: not service.sequences)
        assert len(seen) == 1 and not seen[0].pages
        assert service.chat(messages=HI, max_tokens=2, **LONG).usage.completion_tokens == 2


def test_a_reply_that_the_servers_end_cuts_short_is_an_error(model, monkeypatch):
    def stop_the_server(request, *_):
        service.running.should_exit = True
        until(lambda: request.is_done)

    monkeypatch.setattr(Decoding, "advance", stop_the_server)
    with serving(model) as service, pytest.raises(openai.APIError, match="cut short"):
        list(service.chat(messages=HI, stream=True, **LONG))


def test_clients_are_answered_rightly_while_others_leave(service, model):
    def ask(n):
        turn = [{"role": "user", "content": str(n)}]
        with service.chat(messages=turn, max_tokens=20, seed=n, stream=True, **LONG) as chunks:
            kept = itertools.islice(chunks, 3 if n % 4 == 0 else None)
            return "".join(x.choices[0].delta.content or "" for x in kept)

    with ThreadPoolExecutor(6) as pool:
        found = list(pool.map(ask, range(24)))
    for n, text in enumerate(found):
        expected = "".join(model.generate(str(n), 20, 1.0, seed=n, logit_bias={END: -100}))
        assert text and text == expected[: len(text) if n % 4 == 0 else None]
    until(lambda: not service.sequences)


def test_tools_reach_the_template_and_calls_come_back(model, tmp_path, monkeypatch):
    write_tokenizer(tmp_path)
    template = (
        "{{ tools[0].function.name }}{{ messages[0].tool_calls[0].function.arguments.x }}{{ y }}"
    )
    (tmp_path / "chat_template.jinja").write_text(template)
    model, prompts = copy.copy(model), []
    model._text = Text(tmp_path)
    said = [*b'Hm <tool_call>{"name": "f", "arguments": {"x": 2}}</tool_call>', END]
    monkeypatch.setattr(
        tw.llm.sampling.Sampler,
        "__call__",
        lambda _, logits, tokens: prompts.append(bytes(tokens[:3])) or said[len(tokens) - 3],
    )
    call = {"id": "c", "type": "function", "function": {"name": "f", "arguments": '{"x": 1}'}}
    options = {
        "model": "tiny",
        "messages": [{"role": "assistant", "content": None, "tool_calls": [call]}],
        "tools": [{"type": "function", "function": {"name": "f"}}],
        "extra_body": {"chat_template_kwargs": {"y": "!"}},
    }
    with serving(model) as service, service.client.chat.completions.stream(**options) as stream:
        for reply in stream.get_final_completion(), service.chat(**options):
            (choice,) = reply.choices
            (made,) = choice.message.tool_calls
            assert (choice.message.content, choice.finish_reason) == ("Hm", "tool_calls")
            assert (made.function.name, made.function.arguments) == ("f", '{"x": 2}')
    assert set(prompts) == {b"f1!"}


def test_only_json_that_names_a_tool_is_a_call():
    assert tool_calls('{"name": "f", "parameters": {}}', {"f"})[1][0]["function"]["name"] == "f"
    for text in '{"name": "g", "arguments": {}}', "[]", "3", "<tool_call>{</tool_call>", "plain":
        assert tool_calls(text, {"f"}) == (text, [])
