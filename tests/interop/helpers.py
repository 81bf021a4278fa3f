import torch

from tests.helpers import run_cli
from transformer.data.demo import generate_demo_pairs
from transformer.storage import load_model

PAIRS = generate_demo_pairs("test")
SOURCES = [source for source, _ in PAIRS]
LANGUAGE_TAGS = [">>deu<<", ">>nld<<"]
TEXTS = [SOURCES[0], f">>nld<< {SOURCES[1]}", "A dog sees Zoë 東."]


def run_cli_checked(*arguments):
    result = run_cli(*arguments)
    assert result.exit_code == 0, result.stderr
    return result


@torch.no_grad()
def compute_marian_logits(model, tokenizer):
    batch = tokenizer(TEXTS, text_target=[target for _, target in PAIRS[:3]], padding=True, return_tensors="pt")
    target = model.prepare_decoder_input_ids_from_labels(batch.pop("labels"))
    return batch["input_ids"], target, model(**batch, decoder_input_ids=target).logits


@torch.no_grad()
def assert_same_logits(model_directory, marian_model, tokenizer):
    source, target, expected_logits = compute_marian_logits(marian_model, tokenizer)
    actual_logits = load_model(model_directory).network(source, target)
    torch.testing.assert_close(actual_logits, expected_logits, atol=1e-4, rtol=0)
