import json
from collections import Counter
from pathlib import Path

import pytest

from tests.data.corpus_files import format_tmx, format_tsv
from tests.helpers import make_data_config, make_small_overrides, run_cli, write_corpus
from transformer import UserError
from transformer.data.demo import generate_demo_pairs
from transformer.data.prepare import CorpusSet, prepare_data
from transformer.data.sampler import BatchSampler
from transformer.text.sentence_starts import learn_sentence_starts

CLEAN_PAIRS = generate_demo_pairs("train")[:100]
EN_DE = ("en", "de")


def prepare_corpus(train, **config_overrides):
    return prepare_data(CorpusSet(make_data_config(train, vocab_size=400, **config_overrides)))


def decode_train_pairs(data):
    return [tuple(map(data.tokenizer.decode, data.train.get_pair(i))) for i in range(len(data.train))]


def test_cleaning_counts_drops_by_reason_and_does_not_filter_held_out_sets(tmp_path):
    long_pair = ("word " * 5000, "Wort " * 5000)
    test = [("A test sentence.", "Ein Testsatz."), ("", "leer"), long_pair]
    valid = [("Held out.", "Beiseite."), ("Held out.", "Beiseite.")]
    noisy_pairs = [("", "x"), ("y", " "), ("very " * 5000, "sehr " * 5000), CLEAN_PAIRS[0], ("Yes.", "ja " * 60)]
    leaked_pairs = [(" A test  sentence.", "Anders."), ("Other.", "Beiseite.")]
    data = prepare_corpus(
        write_corpus(tmp_path / "train", CLEAN_PAIRS[:50] + noisy_pairs + leaked_pairs + CLEAN_PAIRS[50:]),
        valid=str(write_corpus(tmp_path / "valid", valid)),
        test=str(write_corpus(tmp_path / "test", test)),
    )
    assert decode_train_pairs(data) == CLEAN_PAIRS
    assert data.drop_counts == {
        "with an empty side": 2,
        "duplicate": 1,
        "sharing a sentence with the test set": 1,
        "sharing a sentence with the validation set": 1,
        "longer than 256 tokens": 1,
        "with badly matched lengths": 1,
    }
    assert (data.valid, data.test) == ({EN_DE: valid}, {EN_DE: test})


def test_validation_set_is_held_out_when_none_is_configured(tmp_path):
    data = prepare_corpus(write_corpus(tmp_path / "c", CLEAN_PAIRS))
    assert len(data.valid[EN_DE]) == 5
    assert sorted(data.valid[EN_DE] + decode_train_pairs(data)) == sorted(CLEAN_PAIRS)


def test_training_logs_reduced_vocab_size_and_drop_counts(tmp_path):
    write_corpus(tmp_path / "corpus", [*CLEAN_PAIRS, ("", "x")])
    result = run_cli(
        "train", "demo", *make_small_overrides(tmp_path / "run", "data.vocab_size=32000", "train.max_steps=1")
    )
    assert result.exit_code == 0
    assert "tokens, not 32,000" in result.stderr
    assert "Kept 95 of 101 training pairs. Dropped: 1 with an empty side; 5 moved" in result.stderr


def test_cache_key_depends_on_content_not_path_or_mtime(tmp_path):
    original_data = prepare_corpus(write_corpus(tmp_path / "a", CLEAN_PAIRS))
    copied_data = prepare_corpus(write_corpus(tmp_path / "b", CLEAN_PAIRS))
    assert copied_data.train.tokens.filename == original_data.train.tokens.filename
    edited_pairs = [(source.replace("dog", "fox"), target) for source, target in CLEAN_PAIRS]
    edited_data = prepare_corpus(write_corpus(tmp_path / "a", edited_pairs))
    assert (
        sorted(edited_data.valid[EN_DE] + decode_train_pairs(edited_data))
        == sorted(edited_pairs)
        != sorted(CLEAN_PAIRS)
    )


def test_empty_corpus_in_training_list_is_rejected(tmp_path):
    with pytest.raises(UserError, match=r"Corpus 2 of data\.train contains no pairs"):
        prepare_corpus([str(write_corpus(tmp_path / "a", CLEAN_PAIRS)), str(write_corpus(tmp_path / "b", []))])


@pytest.mark.parametrize("pairs", [[("", "")], [("a", "b")]])
def test_corpus_with_no_pairs_after_cleaning_is_rejected(tmp_path, pairs):
    with pytest.raises(UserError, match="No training pairs remain"):
        prepare_corpus(write_corpus(tmp_path / "c", pairs))


def test_demo_splits_are_disjoint_and_german_is_inflected():
    train, valid, test = (dict(generate_demo_pairs(split)) for split in ("train", "valid", "test"))
    assert len(train | valid | test) == len(train) + len(valid) + len(test)
    german = " ".join(train.values())
    assert all(
        phrase in german
        for phrase in ("hilft dem Mann", "einem alten Mann", "sieht einen Hund", "weil die Katze schläft.")
    )
    assert not any(phrase in german for phrase in ("hilft den", "sieht der", "das Hund", "weil die Katze schläft vor"))


def test_sentence_starts_exclude_rare_and_sentence_internal_bigrams():
    corpus = ["It is late.", "Tom is here.", "We saw Tom there.", "I think so.", "Yes, and I think not."] * 5
    assert learn_sentence_starts([*corpus, "Only once."]) == ["It is", "We saw"]


def test_weighted_subset_of_another_corpus_is_sampled_by_its_weight(tmp_path):
    corpora = [
        str(write_corpus(tmp_path / name, CLEAN_PAIRS[:count])) for name, count in [("all", 100), ("domain", 10)]
    ]
    valid = str(write_corpus(tmp_path / "valid", [("Held out.", "Beiseite.")]))
    for weight in (1, 10):  # the second iteration must not reuse the first one's cache entry
        data = prepare_corpus([corpora[0], {"path": corpora[1], "weight": weight}], valid=valid)
        pairs = decode_train_pairs(data)
        epoch = BatchSampler(data.train, data.corpus_ends, [1, weight], seed=0).get_batch(0, 10**6)
        assert Counter(pairs[index] for index in epoch) == Counter(CLEAN_PAIRS[:10] * weight + CLEAN_PAIRS[10:])


def test_iwslt_talk_metadata_is_dropped_and_counted(tmp_path):
    def repeat_line(line):
        return line, line

    metadata = ["<url>http://www.ted.com/talks/on_dogs</url>", "<keywords>talks</keywords>", "<talkid>7</talkid>"]
    credits = ['<reviewer href="http://www.ted.com/profiles/1">Ann Lee</reviewer>', "<translator></translator>"]
    title = ("<title>The cat and the dog</title>", "<title>Die Katze und der Hund</title>")
    pairs = [*map(repeat_line, metadata), title, *CLEAN_PAIRS, *map(repeat_line, credits)]
    data = prepare_corpus(write_corpus(tmp_path / "train.tags.de-en", pairs))
    assert data.drop_counts["with IWSLT talk metadata"] == 5
    expected = [("The cat and the dog", "Die Katze und der Hund"), *CLEAN_PAIRS]
    assert sorted(data.valid[EN_DE] + decode_train_pairs(data)) == sorted(expected)


def test_nan_sides_and_units_of_another_variant_are_dropped_and_counted(tmp_path):
    records = [{"en": source, "de": target} for source, target in [*CLEAN_PAIRS[:50], ("Missing.", float("nan"))]]
    (tmp_path / "c.jsonl").write_text("".join(json.dumps(record) + "\n" for record in records))
    units = [{"en": source, "de-DE": target} for source, target in CLEAN_PAIRS[50:]] + [{"en": "Hi.", "de-CH": "Hoi."}]
    (tmp_path / "c.tmx").write_text(format_tmx(units), encoding="utf-8")
    data = prepare_corpus([str(tmp_path / "c.jsonl"), str(tmp_path / "c.tmx")], target_lang="de-DE")
    assert data.drop_counts["with an empty side"] == 2
    assert sorted(next(iter(data.valid.values())) + decode_train_pairs(data)) == sorted(CLEAN_PAIRS)


def test_terminal_escape_sequences_are_removed_whole(tmp_path):
    template = "\x1b[1;32m\x1b]8;;https://example.org\x1b\\{}\x1b]8;;\x07\x1b(B\x1b[m\x1b[K"
    data = prepare_corpus(write_corpus(tmp_path / "c", [tuple(map(template.format, pair)) for pair in CLEAN_PAIRS]))
    assert sorted(data.valid[EN_DE] + decode_train_pairs(data)) == sorted(CLEAN_PAIRS)


def test_first_pair_of_each_set_is_logged(tmp_path):
    (tmp_path / "valid.de-en.tsv").write_text(format_tsv([("Danke.", "Thanks.")]))
    test = write_corpus(tmp_path / "test", [("", ""), ("Yes.", "Ja.")])
    overrides = [f"data.valid={tmp_path / 'valid.de-en.tsv'}", f"data.test={test}", "train.max_steps=1"]
    log = run_cli("train", "demo", *make_small_overrides(tmp_path / "run", *overrides)).stderr
    assert "training pair of {}:\n    en: {}\n    de: {}\n".format(tmp_path / "corpus", *CLEAN_PAIRS[0]) in log
    assert "column 2 is read as en and column 1 as de, following the order in the file name" in log
    assert f"validation pair of {tmp_path / 'valid.de-en.tsv'}:\n    en: Thanks.\n    de: Danke.\n" in log
    assert f"test pair of {test}:\n    en: Yes.\n    de: Ja.\n" in log


CORRUPTIONS = {
    "zeroed": lambda path: path.write_bytes(bytes(path.stat().st_size)),
    "truncated": lambda path: path.write_bytes(path.read_bytes()[:11]),
    "deleted": Path.unlink,
}


@pytest.mark.parametrize("corruption", CORRUPTIONS)
@pytest.mark.parametrize("name", ["tokens.bin", "lengths.npy", "tokenizer.model", "checksums.json"])
def test_corrupt_cache_entry_is_rebuilt(tmp_path, monkeypatch, name, corruption):
    monkeypatch.setenv("TRANSFORMER_CACHE", str(tmp_path / "cache"))
    corpora = CorpusSet(make_data_config(write_corpus(tmp_path / "c", CLEAN_PAIRS), vocab_size=400))
    data = prepare_data(corpora)
    expected, path = decode_train_pairs(data), Path(data.train.tokens.filename).with_name(name)
    for tokenizer in (None, data.tokenizer):  # a new run, and a resumed run
        CORRUPTIONS[corruption](path)
        assert decode_train_pairs(prepare_data(corpora, tokenizer)) == expected


def test_intact_cache_entry_is_not_rebuilt(tmp_path):
    data = prepare_corpus(write_corpus(tmp_path / "c", CLEAN_PAIRS))
    path = Path(data.train.tokens.filename)
    inode = path.stat().st_ino
    resumed_data = prepare_data(CorpusSet(make_data_config(tmp_path / "c", vocab_size=400)), data.tokenizer)
    assert Path(resumed_data.train.tokens.filename).stat().st_ino == inode


def test_unwritable_home_error_names_the_cache_variable(tmp_path, monkeypatch):
    (tmp_path / "home").touch()  # a regular file, because permission bits do not restrict root
    monkeypatch.setenv("HOME", str(tmp_path / "home"))
    monkeypatch.delenv("TRANSFORMER_CACHE")
    monkeypatch.delenv("XDG_CACHE_HOME", raising=False)
    with pytest.raises(UserError, match=r"home/\.cache/transformer.*TRANSFORMER_CACHE"):
        prepare_corpus(write_corpus(tmp_path / "c", CLEAN_PAIRS))
