"""An export that appends to its past is padded in a way that it cannot tell, or is refused."""

import numpy as np
import onnx
import pytest

import tensorweld as tw
from support.contrib import integers, normal, oracle
from support.decoders import decoded_logits
from support.onnx_text import model

IDS = integers(0, 32, 72, dtype=int)
DECODER = """(int64[1, s] input_ids, int64[1, t] attention_mask, int64[1, s] position_ids,
    float[1, 1, p, 8] "past_key_values.0.key", float[1, 1, p, 8] "past_key_values.0.value")
    => (float[1, s, 32] logits, float[1, 1, t, 8] "present.0.key",
        float[1, 1, t, 8] "present.0.value") {{
  mask_shape = Shape(attention_mask)  total = Gather(mask_shape, one)
  past_shape = Shape("past_key_values.0.key")  past = Gather(past_shape, two)
  keys = Range(zero, total, one)  queries = Range(past, total, one)
  slots = Unsqueeze(queries, first)  unmasked = Cast<to=9>(attention_mask)
  every = GreaterOrEqual(attention_mask, zero)
  tokens = Gather(table, input_ids)  places = Gather(table_of_places, {positions})
  sum = Add(tokens, places)  h = Unsqueeze(sum, first)
  "present.0.key" = Concat<axis=2>("past_key_values.0.key", h)
  "present.0.value" = Concat<axis=2>("past_key_values.0.value", h)
  k = Transpose<perm=[0, 1, 3, 2]>("present.0.key")  scores = MatMul(h, k)
  query = Unsqueeze({causal_by}, last)  causal = LessOrEqual(keys, query)
  end = Unsqueeze({window_by}, last)  age = Sub(end, keys)  near = Less(age, window)
  band = And({causal}, near)  seen = And(band, {mask})  masked = Where(seen, scores, low)
  weights = Softmax(masked)  mixed = MatMul(weights, "present.0.value")
  flat = Squeeze(mixed, first)  logits = MatMul(flat, head)
}}"""
USUAL = {
    "positions": "position_ids",
    "causal_by": "slots",
    "window_by": "slots",
    "causal": "causal",
    "mask": "unmasked",
}


def decoder(folder, **changes):
    numbers = {"zero": 0, "one": 1, "two": 2, "first": [0], "last": [-1], "window": 40}
    tables = {"table": (32, 8), "table_of_places": (400, 8), "head": (8, 32)}
    weights = {k: normal(*shape, seed=len(k)) * 0.5 for k, shape in tables.items()}
    proto = model(DECODER.format(**USUAL | changes), low=np.float32(-1e30), **numbers, **weights)
    onnx.save(proto, folder / "model.onnx")
    return proto


@pytest.mark.parametrize(
    "changes",
    [
        {},
        {"causal_by": "position_ids", "window_by": "position_ids"},
        {"causal_by": "position_ids", "window_by": "position_ids", "mask": "every"},
    ],
)
def test_a_mask_may_be_made_from_lengths_or_from_positions(changes, tmp_path):
    empty = np.zeros((1, 1, 0, 8), np.float32)
    feed = {f"past_key_values.0.{part}": empty for part in ("key", "value")}
    feed |= {"input_ids": IDS[None], "attention_mask": np.ones((1, 72), int)}
    feed |= {"position_ids": np.arange(72)[None]}
    expected = oracle(decoder(tmp_path, **changes).SerializeToString()).run(None, feed)[0][0]
    loaded = tw.llm.load(tmp_path, context=80, target="cpu" if len(changes) == 2 else "reference")
    found = decoded_logits(loaded, IDS.tolist(), 20)
    np.testing.assert_allclose(found, expected[19:], atol=1e-4)


@pytest.mark.parametrize(
    "changes",
    [
        {"mask": "every"},
        {"positions": "slots"},
        {"causal": "every"},
        {"window_by": "position_ids"},  # which shows only past the window
    ],
)
def test_an_export_that_padding_would_change_is_refused(changes, tmp_path):
    decoder(tmp_path, **changes)
    with pytest.raises(tw.UnsupportedError, match="results change when its cache is padded"):
        tw.llm.load(tmp_path, context=80)
