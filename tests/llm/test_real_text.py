import huggingface_hub
import pytest

import tensorweld as tw

NAME = "HuggingFaceTB/SmolLM2-135M-Instruct"


def test_a_checkpoint_from_the_hub_answers_a_question():
    try:
        huggingface_hub.hf_hub_download(NAME, "config.json")
    except (OSError, huggingface_hub.errors.HfHubHTTPError) as error:
        pytest.skip(f"the Hugging Face hub cannot be reached: {error}")
    model = tw.llm.load(NAME)
    run = model.generate("What is the capital of France?")
    pieces = list(run)
    assert "Paris" in "".join(pieces) and len(pieces) > 1 and run.stop_reason == "eos"
    assert "".join(model.generate("One, two, three, four,", 2, chat=False)) == " five,"
