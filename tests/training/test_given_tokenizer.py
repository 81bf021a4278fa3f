"""data.tokenizer."""

from itertools import chain

import pytest
import sentencepiece

from tests.helpers import make_small_config, write_corpus
from transformer import Translator, UserError
from transformer.data.demo import generate_demo_pairs
from transformer.storage import load_model
from transformer.training.trainer import train

PAIRS = generate_demo_pairs("train")[:300]


def train_sentencepiece(directory, sentences, **options):
    """With spm_train's defaults: a unigram model with normalization, and without a padding token."""
    options = {"vocab_size": 120, "hard_vocab_limit": False, "minloglevel": 2} | options
    sentencepiece.SentencePieceTrainer.train(sentence_iterator=sentences, model_prefix=directory / "spm", **options)
    return directory / "spm.model"


@pytest.mark.parametrize(
    "options", [{}, {"model_type": "bpe", "byte_fallback": True, "vocab_size": 400, "bos_id": -1, "unk_piece": "[UNK]"}]
)
def test_run_segments_as_the_given_sentencepiece_model(tmp_path, options, warning_messages):
    path = train_sentencepiece(tmp_path, chain.from_iterable(PAIRS), character_coverage=1, **options)
    processor = sentencepiece.SentencePieceProcessor(model_file=str(path))
    train(make_small_config(tmp_path / "run", f"data.tokenizer={path}", "train.max_steps=2"))
    path.unlink()
    train(make_small_config(tmp_path / "run", f"data.tokenizer={path}", "train.max_steps=3"))
    translator = Translator.load(tmp_path / "run")
    tokenizer = translator.tokenizer
    for sentence in chain.from_iterable(PAIRS[:20]):
        assert list(map(tokenizer.get_piece, tokenizer.encode(sentence))) == processor.encode(sentence, out_type=str)
        assert tokenizer.decode(tokenizer.encode(sentence, target=True)) == sentence
    assert not warning_messages
    assert "東京" in translator.translate(["The dog sleeps in 東京."])[0]


@pytest.mark.parametrize("suffix", ["", "best/tokenizer.model"])
def test_run_shares_the_tokenizer_of_another_model(tmp_path, demo_run, suffix):
    train(make_small_config(tmp_path / "run", f"data.tokenizer={demo_run / suffix}", "train.max_steps=1"))
    assert load_model(tmp_path / "run").tokenizer.files == load_model(demo_run).tokenizer.files


def test_tokenizer_that_lacks_the_target_script_is_reported(tmp_path, warning_messages):
    path = train_sentencepiece(tmp_path, (source for source, _ in PAIRS), character_coverage=1)
    write_corpus(tmp_path / "corpus", [(source, f"{source} слово") for source, _ in PAIRS])
    train(make_small_config(tmp_path / "run", f"data.tokenizer={path}", "train.max_steps=1"))
    [message] = warning_messages
    assert "of the target tokens are unknown" in message


@pytest.mark.parametrize("content", [b"", b"<unk>\t0\nthe\t-1.5\n", b'{"model": {"type": "BPE"}}'])
def test_file_that_is_no_sentencepiece_model_is_refused(tmp_path, content):
    (tmp_path / "vocabulary").write_bytes(content)
    with pytest.raises(UserError, match="not a SentencePiece model"):
        train(make_small_config(tmp_path / "run", f"data.tokenizer={tmp_path / 'vocabulary'}"))
