import copy
import json

import numpy as np
import pytest

import tensorweld as tw
from support.decoders import VOCABULARY, write_checkpoint
from tensorweld.llm.generation_config import parse_generation_config
from tensorweld.llm.sampling import LogitProcessor, Sampling

NO = -np.inf


@pytest.mark.parametrize(
    ("settings", "tokens", "expected"),
    [
        ({"repetition_penalty": 2}, [0, 3, 3], [-2, 1, 2, 1.5, 4]),
        ({"no_repeat_ngram_size": 2}, [1, 2, 1, 0, 1], [NO, 1, NO, 3, 4]),
        ({"no_repeat_ngram_size": 1}, [1, 2], [-1, NO, NO, 3, 4]),
        ({"bad_words_ids": [[1], [4], [2, 3], [0, 2]]}, [0, 2], [-1, NO, 2, NO, 4]),
        ({"sequence_bias": [[[1], 0.5], [[0, 2, 3], -9]]}, [0, 2], [-1, 1.5, 2, -6, 4]),
        ({"min_length": 4}, [0, 0, 0], [-1, 1, 2, 3, NO]),
        ({"min_length": 9, "min_new_tokens": 1}, [0, 0, 0], [-1, 1, 2, 3, 4]),
        ({"min_new_tokens": 2}, [0, 0, 0], [-1, 1, 2, 3, NO]),
        ({"forced_eos_token_id": 4}, [0] * 7, [NO, NO, NO, NO, 0]),
        ({"suppress_tokens": [0], "begin_suppress_tokens": [1]}, [0, 0], [NO, NO, 2, 3, 4]),
        ({"suppress_tokens": [0], "begin_suppress_tokens": [1]}, [0, 0, 0], [NO, 1, 2, 3, 4]),
    ],
)
def test_logit_processors(settings, tokens, expected, tmp_path):
    """The prompt has two tokens, the sequence may have eight, and token 4 ends it."""
    config = parse_generation_config(settings, tmp_path, 5)
    process = LogitProcessor(Sampling(**config.sampling), config.constraints, [4], (2, 8))
    for length in range(2, len(tokens) + 1):
        found = process(np.float32([-1, 1, 2, 3, 4]), tokens[:length])
    assert found.tolist() == expected and not process.is_idle


def test_presence_and_frequency_count_only_new_tokens(tmp_path):
    chosen = Sampling(presence_penalty=1, frequency_penalty=0.25, logit_bias={0: 3})
    process = LogitProcessor(
        chosen, parse_generation_config({}, tmp_path, 3).constraints, [], (1, 9)
    )
    assert process(np.zeros(3, np.float32), [0, 1, 2, 2]).tolist() == [3, -1.25, -1.5]


def test_the_config_gives_defaults_that_arguments_replace(model, tmp_path):
    settings = {"repetition_penalty": 2.0, "top_k": 1, "do_sample": True, "temperature": 0.6}
    configured = copy.copy(model)
    configured._defaults = parse_generation_config(settings, tmp_path, VOCABULARY)
    options = {"stop_at_eos": False, "logit_bias": {7: 4.0}}
    plain = list(model.generate([1], 12, **options))
    penalized = list(model.generate([1], 12, repetition_penalty=2, **options))
    assert list(configured.generate([1], 12, 5.0, **options)) == penalized != plain
    assert list(configured.generate([1], 12, repetition_penalty=1, **options)) == plain
    assert (configured.temperature, model.temperature) == (0.6, None)


def test_what_is_not_implemented_is_refused_by_name(tmp_path):
    def load(**changes):
        return tw.llm.load(tmp_path, target="reference", generation_config=changes)

    write_checkpoint(tmp_path, num_hidden_layers=1)
    settings = {"num_beams": 4, "typical_p": 0.5, "guidance_scale": 1.0, "top_k": None}
    (tmp_path / "generation_config.json").write_text(json.dumps(settings))
    with pytest.raises(tw.UnsupportedError, match="sets num_beams to 4, which is not implemented"):
        load()
    assert len(list(load(num_beams=None).generate([1], 1, stop_at_eos=False))) == 1
    with pytest.raises(tw.UnsupportedError, match="typical_p"):
        load(num_beams=None).generate([1], temperature=1)
    for name, value in ("top_p", 2), ("bad_words_ids", [[600]]), ("sequence_bias", [[1, 2]]):
        with pytest.raises(tw.ParseError, match=f"generation config of .*{name}"):
            load(num_beams=1, **{name: value})
