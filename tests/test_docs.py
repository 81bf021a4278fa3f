import re
import runpy
import sys
from itertools import count
from pathlib import Path

import pytest

from tests.helpers import write_corpus
from transformer.data.demo import generate_demo_pairs

ROOT = Path(__file__).parents[1]
PAGES = [ROOT / "README.md", ROOT / "CHANGELOG.md", *sorted(ROOT.glob("docs/*.md"))]


def find_python_blocks(page):
    """Return (code, expected output) pairs. The expected output is the text block that follows the code, if any."""
    return re.findall(r"```python\n(.*?)```(?:\s*```text\n(.*?)```)?", page.read_text("utf-8"), re.DOTALL)


def read_without_code_blocks(page):
    return re.sub(r"^ *```.*?^ *```", "", page.read_text("utf-8"), flags=re.DOTALL | re.MULTILINE)


def find_heading_anchors(page):
    """Apply GitHub's slug rule: lowercase, remove punctuation, replace spaces with hyphens, and number duplicates."""
    anchors = []
    for heading in re.findall(r"^#{1,6} +(.+)", read_without_code_blocks(page), re.MULTILINE):
        heading_text = re.sub(r"\]\([^)]*\)", "", heading).strip()
        slug = re.sub(r"[^\w -]", "", heading_text.lower()).replace(" ", "-")
        candidates = (f"{slug}-{index}" if index else slug for index in count())
        anchors.append(next(anchor for anchor in candidates if anchor not in anchors))
    return anchors


def find_broken_links(page):
    """Return the relative links whose file does not exist, or whose #anchor matches no heading in that file."""
    broken_links = []
    for link in re.findall(r"\]\((?!https?:)([^)]+)\)", read_without_code_blocks(page)):
        path, _, anchor = link.partition("#")
        target = page.parent / path if path else page
        if not target.exists() or (anchor and target.suffix == ".md" and anchor not in find_heading_anchors(target)):
            broken_links.append(link)
    return broken_links


@pytest.mark.parametrize("page", [page for page in PAGES if find_python_blocks(page)], ids=lambda page: page.name)
def test_python_blocks_print_the_documented_output(page, demo_run, tmp_path, monkeypatch, capsys):
    (tmp_path / "runs").mkdir()
    (tmp_path / "runs/demo").symlink_to(demo_run)
    monkeypatch.chdir(tmp_path)
    namespace = {}
    for code, expected_output in find_python_blocks(page):
        exec(code, namespace)
        assert capsys.readouterr().out == expected_output


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_relative_links_point_to_existing_files_and_headings(page):
    assert find_broken_links(page) == []


def test_link_check_reports_missing_files_and_anchors(tmp_path):
    valid_links = ["target.md", "target.md#the-papers-top_k-v10", "target.md#usage", "target.md#usage-1", "#links"]
    broken_links = ["missing.md", "target.md#comment", "target.md#usage-2", "#usage"]
    (tmp_path / "target.md").write_text("# The paper's `top_k`, v1.0\n## Usage\n## Usage\n```sh\n# comment\n```\n")
    page = tmp_path / "page.md"
    page.write_text("# Links\n" + " ".join(f"[text]({link})" for link in valid_links + broken_links))
    assert find_broken_links(page) == broken_links


@pytest.mark.parametrize(
    ("example", "text", "expected_text"),
    [
        ("fill_mask", "the dog sees _ cat .", "_ = the"),
        ("continue_text", "the dog sleeps in", "in front of"),
    ],
)
def test_example_outperforms_unigram_baseline(example, text, expected_text, tmp_path, monkeypatch, capsys):
    write_corpus(tmp_path / "text", generate_demo_pairs("train")[:2000])
    monkeypatch.syspath_prepend(ROOT / "examples")
    monkeypatch.setattr(sys, "argv", [example, str(tmp_path / "text.en"), text, "--steps", "100"])
    runpy.run_path(str(ROOT / f"examples/{example}.py"))
    output = capsys.readouterr().out
    model_perplexity, unigram_perplexity = map(float, re.findall(r"\d+\.\d", output))
    assert model_perplexity < unigram_perplexity and expected_text in output
