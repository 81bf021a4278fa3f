import json
import os
from pathlib import Path

import pytest

from tests.data.corpus_files import (
    format_csv,
    format_iwslt_xml,
    format_tmx,
    format_tsv,
    format_wmt_document,
    format_wmt_xml,
)
from tests.helpers import run_cli, write_corpus
from transformer.data.demo import generate_demo_pairs

PAIRS = generate_demo_pairs("test")[:8]
SOURCES, TARGETS = zip(*PAIRS, strict=True)
HYPOTHESES = [target.replace("e ", "en ") for target in TARGETS]
HYPOTHESIS_OPTIONS = ["--hypothesis", "output.txt", "--lang", "de"]
TEST_FILES = {
    "output.txt": format_tsv(zip(HYPOTHESES)),
    "output.xml": format_wmt_xml(format_wmt_document(SOURCES, hypotheses={"ours": HYPOTHESES})),
    "tst.en.xml": format_iwslt_xml(SOURCES, "srcset"),
    "tst.de.xml": format_iwslt_xml(TARGETS),
    "wmt.xml": format_wmt_xml(format_wmt_document(SOURCES, {"A": TARGETS}, {"other": SOURCES})),
    "memory.tmx": format_tmx({"de-DE": target, "en-US": source} for source, target in PAIRS),
    "news.de-en.tsv": format_tsv(pair[::-1] for pair in PAIRS),
    "sheet.csv": format_csv([("id", "German", "English"), *((1, *pair[::-1]) for pair in PAIRS)]),
    "records.json": json.dumps([{"a": source, "b": target} for source, target in PAIRS]),
}
CORPORA = [
    "plain",
    "tst",
    "wmt.xml",
    "memory.tmx",
    "news.de-en.tsv",
    "sheet.csv",
    "{path: records.json, columns: [a, b]}",
]
FILE_PAIRS = [("tst.en.xml", "tst.de.xml"), ("wmt.xml", "wmt.xml"), ("memory.tmx", "memory.tmx")]


@pytest.fixture(autouse=True)
def _write_test_files(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    write_corpus(tmp_path / "plain", PAIRS)
    for name, content in TEST_FILES.items():
        Path(name).write_text(content, encoding="utf-8")


def compute_scores(*arguments):
    result = run_cli("evaluate", *arguments, "--json")
    assert result.exit_code == 0, result.stderr
    scores = json.loads(result.stdout)
    return scores["lines"], scores["bleu"], scores["chrf"]


@pytest.mark.parametrize(
    "options", [*(["--corpus", corpus] for corpus in CORPORA), *(["--reference", name] for _, name in FILE_PAIRS)]
)
def test_hypothesis_score_is_independent_of_the_test_set_format(options):
    expected = compute_scores(*HYPOTHESIS_OPTIONS, "--reference", "plain.de")
    assert expected[0] == 8 and 0 < expected[1] < 99
    assert compute_scores(*HYPOTHESIS_OPTIONS, *options) == expected


def test_model_score_is_independent_of_the_test_set_format(demo_run):
    model = [demo_run, "--precision", "fp32", "--beam", "1"]
    expected = compute_scores(*model, "--source", "plain.en", "--reference", "plain.de")
    for source, reference in FILE_PAIRS:
        assert compute_scores(*model, "--source", source, "--reference", reference) == expected
    assert compute_scores(*model, "--corpus", "news.de-en.tsv") == expected


def test_score_command_reads_segments_and_keeps_every_plain_line(demo_run, tmp_path):
    def score_files(source, target):
        return run_cli("score", demo_run, "--source", source, "--target", target, "--precision", "fp32").stdout.split()

    assert len(expected := score_files("plain.en", "plain.de")) == 8
    assert score_files("memory.tmx", "tst.de.xml") == expected
    write_corpus(tmp_path / "tags", [("<talkid>1</talkid>",) * 2, *PAIRS])
    assert len(score_files("tags.en", "tags.de")) == 9


def test_wmt_xml_hypothesis_file_is_scored_by_its_segments():
    options = ["--lang", "de", "--reference", "wmt.xml", "--hypothesis"]
    assert compute_scores(*options, "output.xml") == compute_scores(*options, "output.txt")


@pytest.mark.parametrize("option", ["--corpus", "--reference"])
def test_all_references_of_wmt_xml_are_used(option):
    references = {"A": TARGETS, "B": [*HYPOTHESES[:4], None, None, None, None]}
    Path("two.xml").write_text(format_wmt_xml(format_wmt_document(SOURCES, references)), encoding="utf-8")
    Path("second.de").write_text(format_tsv(zip([*HYPOTHESES[:4], *TARGETS[4:]])), encoding="utf-8")
    expected = compute_scores(*HYPOTHESIS_OPTIONS, "--reference", "plain.de", "--reference", "second.de")
    assert expected > compute_scores(*HYPOTHESIS_OPTIONS, "--reference", "plain.de")
    assert compute_scores(*HYPOTHESIS_OPTIONS, option, "two.xml") == expected


def test_reference_may_be_a_pipe():
    read_fd, write_fd = os.pipe()
    with os.fdopen(read_fd, "rb"):
        with os.fdopen(write_fd, "wb") as pipe:
            pipe.write(Path("output.txt").read_bytes())
        assert compute_scores(*HYPOTHESIS_OPTIONS, "--reference", f"/dev/fd/{read_fd}")[1] == pytest.approx(100)


def test_first_pair_and_missing_references_are_logged():
    Path("partial.tmx").write_text(TEST_FILES["memory.tmx"].replace("de-DE", "fr", 1), encoding="utf-8")
    log = run_cli("evaluate", *HYPOTHESIS_OPTIONS, "--corpus", "partial.tmx").stderr
    assert f"de: {TARGETS[1]}\n" in log and "1 of 8 references are empty or missing" in log


@pytest.mark.parametrize(
    ("options", "expected_message"),
    [
        (["--reference", "sheet.csv"], "--corpus FILE"),
        (["--reference", "news.de-en.tsv"], "--corpus FILE"),
        (["--reference", "records.json"], "--corpus FILE"),
        (["--reference", "urls.de"], "consists of URLs"),
        (["--reference", "output.xml"], "cannot identify the columns for 'de'"),
        (["--reference", "plain.de", "--corpus", "plain"], "omit --source and --reference"),
        (["--corpus", "plain.de"], "--corpus=plain"),
        (["--corpus", "{pth: plain}"], "Did you mean 'path'"),
    ],
)
def test_invalid_test_set_error_names_the_cause(options, expected_message):
    Path("urls.de").write_text("https://example.org/a\n" * 8)
    result = run_cli("evaluate", *HYPOTHESIS_OPTIONS, *options)
    assert (result.exit_code, result.stdout) == (1, "")
    assert expected_message in result.stderr
