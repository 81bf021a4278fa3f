"""The speed of translating a document, relative to translating its units as lines of plain text without any markup.

    python scripts/bench/documents.py MODEL FILE...
    python scripts/bench/documents.py MODEL --sentences FILE    # generated documents, at two sizes

Runs alternate. Times are medians, and so are the ratios of adjacent runs. Loading the model is excluded.
"""

import argparse
import html
import json
import tempfile
import time
from collections.abc import Iterator
from pathlib import Path
from statistics import median

import docx

from transformer import Translator
from transformer.data.lines import read_lines
from transformer.documents.formats import select_format
from transformer.documents.inline import InlineCode
from transformer.documents.languages import DocumentLanguages
from transformer.documents.loader import load_document
from transformer.text.spans import SpanRole
from transformer.translation.documents import translate_document

SIZE_FACTOR = 10


def write_documents(sentences: list[str], directory: Path) -> Iterator[Path]:
    """Write one document in each format. Where the format has emphasis, every fourth sentence has a bold word."""
    word_lists = [sentence.split() for sentence in sentences]

    def join_sentences(opening: str, closing: str, escape=lambda text: html.escape(text, False)) -> list[str]:
        return [
            " ".join(
                f"{opening}{escape(word)}{closing}" if index % 4 == 0 and word_index == 2 else escape(word)
                for word_index, word in enumerate(words)
            )
            for index, words in enumerate(word_lists)
        ]

    cues = [f"00:00:01.000 --> 00:00:02.000\n{text}\n\n" for text in join_sentences("<b>", "</b>")]
    units = (
        f'<trans-unit id="{index}"><source>{text}</source></trans-unit>\n'
        for index, text in enumerate(join_sentences('<g id="1">', "</g>"))
    )
    contents = {
        "po": "".join(f'msgid {json.dumps(text, ensure_ascii=False)}\nmsgstr ""\n\n' for text in sentences),
        "xliff": f'<xliff version="1.2"><file><body>{"".join(units)}</body></file></xliff>',
        "json": json.dumps(dict(enumerate(sentences)), indent=2),
        "srt": "".join(f"{number}\n{cue}" for number, cue in enumerate(cues, 1)),
        "vtt": "WEBVTT\n\n" + "".join(cues),
        "md": "\n\n".join(join_sentences("**", "**")),
        "html": "".join(f"<p>{text}</p>\n" for text in join_sentences("<b>", "</b>")),
    }
    for suffix, content in contents.items():
        (path := directory / f"{len(sentences)}.{suffix}").write_text(content, "utf-8")
        yield path
    document = docx.Document()
    for text in join_sentences("\0", "\0", str):
        paragraph = document.add_paragraph()
        for index, run_text in enumerate(text.split("\0")):
            paragraph.add_run(run_text).bold = index == 1 or None
    document.save(str(path := directory / f"{len(sentences)}.docx"))
    yield path


def write_plain_lines(path: Path, languages: DocumentLanguages, lines_path: Path) -> int:
    """Write the text of each unit, with its placeholders and without its tags. Return the number of units."""

    def get_plain_text(item: str | InlineCode) -> str:
        if isinstance(item, str):
            return item
        return {SpanRole.WORD: "{x}", SpanRole.MARKUP: "", SpanRole.BREAK: "\t"}[item.role]

    contents = load_document(path, select_format(path), languages).contents
    lines_path.write_text("".join("".join(map(get_plain_text, content.source)) + "\n" for content in contents), "utf-8")
    return len(contents)


def measure_document(translator: Translator, path: Path, directory: Path, repeat_count: int) -> float:
    """Print one row, and return the document's CPU seconds."""
    info, lines_path = translator.model.info, directory / "lines.txt"
    unit_count = write_plain_lines(path, DocumentLanguages(info.source_lang, info.target_lang), lines_path)
    timings: dict[Path, list[tuple[float, float]]] = {path: [], lines_path: []}
    for input_path in [path, lines_path] * repeat_count:
        wall_start, cpu_start = time.perf_counter(), time.process_time()
        translate_document(translator, input_path, directory / "output")
        timings[input_path].append((time.perf_counter() - wall_start, time.process_time() - cpu_start))
    wall, cpu = map(median, zip(*timings[path], strict=True))
    wall_ratio, cpu_ratio = (
        median(lines[clock] / document[clock] for document, lines in zip(*timings.values(), strict=True))
        for clock in (0, 1)
    )
    print(
        f"{path.name:28} {unit_count:6} units  {wall:6.2f} s wall {cpu:6.2f} s CPU   "
        f"speed relative to lines: {wall_ratio:4.0%} wall {cpu_ratio:4.0%} CPU",
        flush=True,
    )
    return cpu


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("model")
    parser.add_argument("files", type=Path, nargs="*")
    parser.add_argument("--sentences", type=Path, help="distinct sentences, one per line")
    parser.add_argument("--count", type=int, default=500, help="sentences in the smaller generated documents")
    parser.add_argument("--repeats", type=int, default=5)
    parser.add_argument("--threads", type=int)
    arguments = parser.parse_args()
    translator = Translator.load(arguments.model, threads=arguments.threads)
    translator.quiet = True
    translator.translate(["A <b>red</b> ball."])  # packs the weights
    with tempfile.TemporaryDirectory() as name:
        directory = Path(name)
        for path in arguments.files:
            measure_document(translator, path, directory, arguments.repeats)
        if arguments.sentences:
            sentences = list(read_lines(arguments.sentences))[: arguments.count * SIZE_FACTOR]
            documents = (write_documents(part, directory) for part in (sentences[::SIZE_FACTOR], sentences))
            for paths in zip(*documents, strict=True):
                small, large = (measure_document(translator, path, directory, arguments.repeats) for path in paths)
                print(f"    {SIZE_FACTOR} times the size takes {large / small:.1f} times the CPU time")


if __name__ == "__main__":
    main()
