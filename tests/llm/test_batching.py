"""Whatever shares a step, comes from the cache or is drafted, a sequence has the same tokens."""

import copy
import random
import threading
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import tensorweld as tw
from support.contrib import integers
from support.decoders import VOCABULARY, decoded_logits, divergence, oracle_logits
from tensorweld.llm.drafting import Drafter, StepCosts
from tensorweld.llm.engine import Phase
from tensorweld.llm.pages import PagePool
from tensorweld.llm.scheduler import Scheduler

IDS = integers(0, VOCABULARY, 150, dtype=int).tolist()
SAMPLED = {"temperature": 1.0, "stop_at_eos": False, "seed": 5}


@pytest.fixture
def fresh(model):
    """Gives the model with an empty cache, and with `steps`: the spans of each so far."""

    def make(retained=160, **limits):
        made, engine = copy.copy(model), copy.copy(model._engine)
        engine.limits = engine.limits._replace(**limits)
        engine.settings = engine.settings._replace(retained=retained)
        engine.run = lambda spans: made.steps.append(spans) or model._engine.run(spans)
        made._engine, made._scheduler, made.steps = engine, Scheduler(engine), []
        made._scheduler._costs.observe = lambda *_: None  # so that drafts do not depend on times
        return made

    yield make
    model._scheduler = Scheduler(model._engine)  # Its pages have been overwritten.


def test_logits_have_the_same_bits_in_any_step(fresh):
    model = fresh()
    logits = model.logits(IDS)
    assert divergence(logits, oracle_logits(IDS, "float")) < 0.002
    for prompt in 1, 67:
        np.testing.assert_array_equal(decoded_logits(model, IDS, prompt), logits[prompt - 1 :])
    assert model.stats.kernels <= 7 * 2 + 3
    assert model._engine.program(Phase.PREFILL).stats.kernels <= 8 * 2 + 5


def test_original_weights_are_exact_in_any_step(folder):
    model = tw.llm.load(folder, weights="original")
    logits = model.logits(IDS[:70])
    np.testing.assert_allclose(logits, oracle_logits(IDS[:70], "float"), atol=1e-4)
    np.testing.assert_array_equal(decoded_logits(model, IDS[:70], 1), logits)


def test_many_prompts_share_their_steps(fresh):
    prompts = [IDS[at : at + 3 * at + 1] for at in range(8)]
    alone = [list(fresh().generate(prompt, 40, **SAMPLED)) for prompt in prompts]
    model = fresh()
    assert model.generate_many(prompts, 40, **SAMPLED) == alone
    assert [len(spans) for spans in model.steps] == [8] * 40
    assert model.generate_many(["a", [1]], 3) == [list(model.generate(x, 3)) for x in ("a", [1])]
    with pytest.raises(tw.ArgumentError, match="prompts must be a list"):
        model.generate_many("abc")


def test_threads_share_their_steps(fresh):
    prompts = [IDS[at : at + 9] for at in range(4)]
    alone = [list(fresh().generate(prompt, 16, **SAMPLED)) for prompt in prompts]
    model, barrier = fresh(), threading.Barrier(4)

    def read(prompt):
        return [(barrier.wait(), x)[1] for x in model.generate(prompt, 16, **SAMPLED)]

    with ThreadPoolExecutor(4) as pool:
        assert list(pool.map(read, prompts)) == alone
    assert len(model.steps) <= 16 + 3


def test_a_prompt_joins_while_another_decodes_and_a_dropped_one_leaves(fresh):
    model = fresh()
    next(first := model.generate([1], 30, **SAMPLED))
    next(second := model.generate(IDS[:140], 9, **SAMPLED))
    del first
    next(second)
    counts = [[len(span.ids) for span in spans] for spans in model.steps]
    assert counts == [[1], [1, 127], [1, 13], [1]]
    assert len(model._scheduler._requests) == 1


def test_a_prompt_reuses_the_longest_cached_prefix(fresh):
    model = fresh()
    reply = list(model.generate(IDS[:70], 10, **SAMPLED))
    cases = [(IDS[:70] + reply + [7], 79), (IDS[:50], 32), (IDS[:75], 64), (IDS[1:40], 0)]
    found = []
    for prompt, reused in cases:
        found.append(list(run := model.generate(prompt, 5, **SAMPLED)))
        assert run.reused_tokens == reused == model.steps[-5][0].start
    assert found == [list(fresh().generate(prompt, 5, **SAMPLED)) for prompt, _ in cases]


@pytest.mark.parametrize("retained", [0, 96])
def test_the_cache_keeps_to_its_bound(retained, fresh):
    model = fresh(retained)
    for first in range(12):
        list(model.generate(IDS[first : first + 60], 2, **SAMPLED))
    assert model._scheduler.pool.touched == max(2, retained // 32)


@pytest.mark.parametrize("seed", range(3))
def test_sequences_that_overfill_the_cache_are_preempted_and_resumed(seed, fresh):
    rng = random.Random(seed)
    prompts = [IDS[: rng.choice([0, 33, 70])] + IDS[n : n + rng.randint(1, 30)] for n in range(7)]
    options = {"stop_at_eos": False, "seed": 1, "temperature": seed % 2}
    alone = fresh().generate_many(prompts, 45, **options)
    model = fresh(pages=5)
    assert model.generate_many(prompts, 45, **options) == alone
    runs = {at: model.generate(prompt, 45, **options) for at, prompt in enumerate(prompts)}
    while runs:
        run = runs[at := rng.choice(list(runs))]
        if next(run, None) is None or rng.random() < 0.01:
            assert run.ids == alone[at][: 45 if run.stop_reason else len(run.ids)]
            del runs[at], run
    list(model.generate([1], 1))
    assert model._scheduler.pool.available == model._scheduler.pool.touched == 5


def test_equal_pages_of_two_sequences_are_both_followed(model):
    pool, tokens = PagePool(model._engine.limits._replace(page_tokens=2), 99), [1, 2, 3, 4, 5, 6]
    for length in 2, 6, 4:
        path = []
        for _ in range(length // 2):
            pool.extend(path)
        pool.publish(path, tokens, length)
    assert pool.match(tokens)[1] == 6


def test_a_step_that_fails_harms_only_the_sequence_at_fault(fresh):
    model = fresh()
    expected, run = list(model.generate([1], 9, **SAMPLED)), model._engine.run
    model._engine.run = lambda spans: 1 / 0 if any(x.ids == [2, 2] for x in spans) else run(spans)
    next(good := model.generate([1], 9, **SAMPLED))
    with pytest.raises(ZeroDivisionError):
        next(model.generate([2, 2]))
    assert list(good) == expected[1:]


@pytest.mark.parametrize("options", [{}, {"temperature": 0.3, "top_k": 3, "seed": 1}])
def test_speculation_saves_steps_and_changes_no_token(options, fresh):
    options = {"stop_at_eos": False, "logit_bias": {7: 7.0}, **options}
    plain, drafting = fresh(), fresh()
    expected = list(plain.generate(IDS[:20], 100, speculate=False, **options))
    assert list(drafting.generate(IDS[:20], 100, **options)) == expected
    assert len(drafting.steps) < 50 and len(plain.steps) == 100


def test_drafts_that_fail_are_taken_back_and_then_given_up(fresh):
    prompt = [x for n in range(20) for x in (1, 2, 3, 100 + n)]
    options = SAMPLED | {"logit_bias": dict.fromkeys((1, 2, 3), 12.0)}
    expected = list(fresh().generate(prompt, 60, speculate=False, **options))
    model = fresh()
    assert list(model.generate(prompt, 60, **options)) == expected
    tokens = list(prompt)
    drafter, drafts = Drafter(tokens), []
    for n in range(30):  # Each phrase is repeated, but never what follows it.
        for token in (*range(1, 9), 200 + n):
            drafts.append(drafter.draft(15, lambda n: 0.7 + n // 4)) if token > 8 else None
            tokens.append(token)
    assert drafts[1][0] == 200 and not any(drafts[-20:])


def test_the_cost_of_a_draft_is_learnt_from_the_steps():
    costs = StepCosts()
    for rows, seconds in [(1, 9.0), *[(1, 0.01), (3, 0.011), (8, 0.04)] * 30, (4, 9.0)]:
        costs.observe(rows, seconds)
    assert costs.of_more(1, 3) < 0.3 and costs.of_more(1, 4) > 3 and costs.of_more(2, 2) == 0
