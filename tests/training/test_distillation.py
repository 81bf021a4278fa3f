"""train.teacher, with the committed demo model as the teacher."""

import json
import shutil

import pytest

from tests.helpers import make_small_config, run_cli, write_corpus
from transformer import Translator, UserError
from transformer.data.demo import generate_demo_pairs
from transformer.storage import load_model, update_model
from transformer.training import setup
from transformer.training.setup import distillation
from transformer.training.trainer import train

SOURCES = [source for source, _ in generate_demo_pairs("train")[:100]]
PARALLEL_PAIRS = [
    (source, f"Das ist die menschliche Übersetzung {index}.") for index, source in enumerate(SOURCES[:60])
]


@pytest.fixture
def train_student(tmp_path, demo_run, monkeypatch):
    """Returns a function that trains on PARALLEL_PAIRS and the other SOURCES, and returns the prepared data."""
    monkeypatch.setenv("TRANSFORMER_CACHE", str(tmp_path / "cache"))
    monkeypatch.setattr(distillation, "_CHUNK_LINE_COUNT", 20)
    (tmp_path / "text.en").write_text("\n".join(SOURCES[60:]))
    corpora = [str(write_corpus(tmp_path / "corpus", PARALLEL_PAIRS)), {"monolingual": str(tmp_path / "text.en")}]
    prepared, prepare_data = [], setup.prepare_data
    monkeypatch.setattr(setup, "prepare_data", lambda *args: prepared.append(prepare_data(*args)) or prepared[-1])

    def run_training(*overrides):
        defaults = [f"train.teacher={demo_run}", f"data.train={json.dumps(corpora)}", "train.max_steps=1"]
        train(make_small_config(tmp_path / "run", *defaults, *overrides))
        return prepared[-1]

    return run_training


@pytest.fixture
def translated_chunks(monkeypatch):
    """The chunks that the teacher translates. Appending None makes the third chunk fail."""
    chunks = []

    class RecordingTranslator(Translator):
        def translate(self, texts):
            if None in chunks and len(chunks) == 3:
                raise KeyboardInterrupt
            chunks.append(list(texts))
            return super().translate(texts)

    monkeypatch.setattr(distillation, "Translator", RecordingTranslator)
    return chunks


def decode_pairs(data):
    return [tuple(map(data.tokenizer.decode, data.train.get_pair(index))) for index in range(len(data.train))]


def test_student_trains_on_the_teachers_translations_and_validates_on_human_ones(train_student, demo_run):
    data = train_student()
    [valid] = data.valid.values()
    assert len(valid) == 3 and set(valid) <= set(PARALLEL_PAIRS)
    sources = [source for source in SOURCES if source not in dict(valid)]
    assert decode_pairs(data) == list(zip(sources, Translator.load(demo_run).translate(sources), strict=True))


def test_only_missing_and_corrupt_chunks_are_translated_again(train_student, translated_chunks, tmp_path):
    translated_chunks.append(None)
    with pytest.raises(KeyboardInterrupt):
        train_student()
    assert translated_chunks == [None, SOURCES[:20], SOURCES[20:40]]
    translated_chunks.clear()
    expected = decode_pairs(train_student())
    assert translated_chunks == [SOURCES[40:60], SOURCES[60:80], SOURCES[80:]]

    translated_chunks.clear()
    path = next(tmp_path.glob("cache/teacher-*/*.gz"))
    path.write_bytes(path.read_bytes()[:-9] + bytes(9))
    assert decode_pairs(train_student("train.max_steps=2")) == expected and len(translated_chunks) == 1


def test_monolingual_text_alone_suffices(train_student, tmp_path, warning_messages):
    data = train_student(f"data.train={json.dumps({'monolingual': str(tmp_path / 'text.en')})}")
    assert len(data.train) == 38 and any("compares with the teacher's" in message for message in warning_messages)


def test_run_does_not_resume_with_a_changed_teacher(train_student, demo_run, tmp_path):
    teacher_path = shutil.copytree(demo_run / "best", tmp_path / "teacher")
    train_student(f"train.teacher={teacher_path}")
    teacher = load_model(teacher_path)
    teacher.network.embedding.weight.data[5] += 0.01
    update_model(teacher, teacher_path)
    with pytest.raises(UserError, match=r"train\.teacher have changed"):
        train_student(f"train.teacher={teacher_path}", "train.max_steps=2")


def test_teacher_of_another_direction_is_refused(train_student):
    with pytest.raises(UserError, match="translates en to de, not de to en"):
        train_student("data.source_lang=de", "data.target_lang=en")


def test_monolingual_corpus_requires_a_teacher(train_student):
    with pytest.raises(UserError, match=r"requires train\.teacher"):
        train_student("train.teacher=null")


def test_table_is_refused_as_monolingual_text(train_student, tmp_path):
    (tmp_path / "text.tsv").write_text("".join(f"{source}\t{target}\n" for source, target in PARALLEL_PAIRS))
    with pytest.raises(UserError, match="not one sentence per line"):
        train_student(f"data.train={json.dumps({'monolingual': str(tmp_path / 'text.tsv')})}")


def test_student_recipe_trains_a_deep_encoder_and_a_shallow_decoder(demo_run, tmp_path):
    overrides = ["data.source_lang=en", "data.target_lang=de", "train.max_steps=1", f"output={tmp_path / 'run'}"]
    overrides += [f"data.train={write_corpus(tmp_path / 'corpus', PARALLEL_PAIRS)}", "data.vocab_size=400"]
    assert "train.teacher needs a value" in run_cli("train", "student", *overrides).stderr
    assert run_cli("train", "student", *overrides, f"train.teacher={demo_run}").exit_code == 0
    student = load_model(tmp_path / "run")
    assert (len(student.network.encoder.layers), len(student.network.decoder.layers)) == (4, 1)
