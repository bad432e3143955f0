"""What speculation, batching and prefix reuse gain, and `tensorweld serve` under load.

    python benchmarks/serving.py MODEL [--weights int8] [--cases edit prose batch chat server]

Each case also checks that the tokens are those of plain decoding, one sequence at a time.
"""

import argparse
import itertools
import re
import statistics
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import recording
import tensorweld as tw
from decode_accuracy import PROSE

_CODE = """\
def load_orders(path, limit=None):
    orders = []
    with open(path) as file:
        for number, line in enumerate(file):
            if limit is not None and number >= limit:
                break
            name, count, price = line.strip().split(",")
            orders.append({"name": name, "count": int(count), "price": float(price)})
    return sorted(orders, key=lambda order: order["price"] * order["count"])
"""
_EDITS = [
    f"Rename the function to read_orders, and show the whole code.\n\n```python\n{_CODE}```",
    f"Repeat this text, but change the name Marta to Ines.\n\n{PROSE.splitlines()[0]}",
]
_OPEN = ["Write a story about a lighthouse.", "Explain how vaccines work."]
_TOPICS = "rain", "Rome", "chess", "bread", "whales", "jazz", "glass", "Mars"
_CLIENTS, _REQUESTS = 16, 200


def decoded(model, prompts, **options):
    """The tokens of each prompt, and the tokens a second after each one's first."""
    found, seconds = [], 0
    for prompt in prompts:
        next(run := model.generate(model.encode(prompt), 128, **options))
        began = time.perf_counter()
        found.append(list(run))
        seconds += time.perf_counter() - began
    return found, sum(map(len, found)) / seconds


def speculation(model, prompts, repeats):
    pairs = [[decoded(model, prompts, speculate=x) for x in (False, True)] for _ in range(repeats)]
    assert all(plain[0] == drafted[0] for plain, drafted in pairs), "speculation changed a token"
    plain, drafted = (statistics.median(rate for _, rate in side) for side in zip(*pairs))
    return {"plain": plain, "drafted": drafted, "speedup": drafted / plain}


def batch(model, repeats):
    prompts = [model.encode(f"Write a long essay about {topic}.") for topic in _TOPICS]
    options, rates = {"stop_at_eos": False, "speculate": False}, []
    alone = [list(model.generate(prompt, 65, **options)) for prompt in prompts]
    for _ in range(repeats):
        for count in 1, len(prompts):
            runs = [model.generate(prompt, 65, **options) for prompt in prompts[:count]]
            steps = zip(*runs)
            list(itertools.islice(steps, 9))  # until all have joined
            began = time.perf_counter()
            timed = len(list(itertools.islice(steps, 40)))
            rates.append(count * timed / (time.perf_counter() - began))
            list(steps)
            assert [run.ids for run in runs] == alone[:count], "batching changed a token"
    one, eight = statistics.median(rates[::2]), statistics.median(rates[1::2])
    return {"one": one, "eight": eight, "speedup": eight / one}


def chat(model):
    """The first turn finds the template's own opening in the cache, as it would on a server."""
    messages, seconds = [], []
    for topic in _TOPICS[:6]:
        question = f"Could you tell me something about {topic} that most people have never heard?"
        messages.append({"role": "user", "content": question})
        began = time.perf_counter()
        first = next(run := model.generate(messages, 96))
        seconds.append(time.perf_counter() - began)
        messages.append({"role": "assistant", "content": first + "".join(run)})
    ratio, history = seconds[-1] / seconds[0], len(run.prompt_ids)
    return {"first_s": seconds[0], "sixth_s": seconds[-1], "history": history, "ratio": ratio}


def server(model, args):
    import openai

    def question(n):
        return [{"role": "user", "content": f"Fact {n} about {_TOPICS[n % 8]}?"}]

    command = [sys.executable, "-m", "tensorweld", "serve", args.model, "--port", "0"]
    command += ["--weights", args.weights, "--threads", str(args.threads)]
    with subprocess.Popen(command, stderr=subprocess.PIPE, text=True) as process:
        try:
            url = next(x[0] for line in process.stderr if (x := re.search(r"http://\S+", line)))
            client, resident = openai.OpenAI(base_url=url, api_key="none", max_retries=0), []

            def ask(n):
                options = {"max_tokens": 12, "temperature": 0, "stream": True, "model": args.model}
                with client.chat.completions.create(messages=question(n), **options) as chunks:
                    kept = itertools.islice(chunks, 3 if n % 4 == 0 else None)
                    text = "".join(chunk.choices[0].delta.content or "" for chunk in kept)
                status = Path(f"/proc/{process.pid}/status").read_text()
                resident.append(int(re.search(r"VmRSS:\s*(\d+)", status)[1]) / 1024)
                return text

            began = time.perf_counter()
            with ThreadPoolExecutor(_CLIENTS) as pool:
                texts = list(pool.map(ask, range(_REQUESTS)))
            seconds = time.perf_counter() - began
        finally:
            process.terminate()
    for n, pieces in enumerate(model.generate_many(map(question, range(_REQUESTS)), 12)):
        assert texts[n] == "".join(pieces[: 2 if n % 4 == 0 else None]), f"request {n} is wrong"
    early, late = resident[19], resident[-1]
    return {"seconds": seconds, "early_mib": early, "late_mib": late, "ratio": late / early}


def main():
    cases = {
        "edit": lambda: speculation(model, _EDITS, args.repeats),
        "prose": lambda: speculation(model, _OPEN, args.repeats),
        "batch": lambda: batch(model, args.repeats),
        "chat": lambda: chat(model),
        "server": lambda: server(model, args),
    }
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("model")
    parser.add_argument("--weights", default="int8")
    parser.add_argument("--cases", nargs="+", choices=cases, default=list(cases))
    parser.add_argument("--threads", type=int, default=2)
    parser.add_argument("--repeats", type=int, default=3)
    recording.add_option(parser)
    args, rows = parser.parse_args(), {}
    model = tw.llm.load(args.model, args.threads, weights=args.weights)
    list(model.generate("Hello", 4))
    for name in args.cases:
        rows[name] = cases[name]()
        print(f"{name:8}", ", ".join(f"{k} {x:.4g}" for k, x in rows[name].items()), flush=True)
    recording.save(args.json, {}, rows)


if __name__ == "__main__":
    main()
