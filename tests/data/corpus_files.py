"""Sample pairs, and writers for the corpus formats. The layouts follow the published files."""

import csv
import io

from tests.helpers import read_pairs
from transformer.text.normalization import normalize_text

PAIRS = [
    ("Good morning, Zoë.", "Guten Morgen, Zoë."),
    ('He said "no"; why?', "Er sagte „nein“; warum?"),
    ("NA", "null"),
]


def normalize_pairs(pairs):
    return [(normalize_text(source), normalize_text(target)) for source, target in pairs]


def write_and_read_corpus(tmp_path, name, content, columns=None, encoding=None, **config_overrides):
    path = tmp_path / name
    path.write_bytes(content if isinstance(content, bytes) else content.encode())
    return normalize_pairs(
        read_pairs({"path": str(path), "columns": columns, "encoding": encoding}, **config_overrides)
    )


def format_csv(rows, **dialect):
    buffer = io.StringIO()
    csv.writer(buffer, lineterminator="\n", **dialect).writerows(rows)
    return buffer.getvalue()


def format_tmx(units, encoding="UTF-8"):
    body = "\n".join(
        "<tu>" + "".join(f'<tuv xml:lang="{tag}"><seg>{text}</seg></tuv>' for tag, text in unit.items()) + "</tu>"
        for unit in units
    )
    return f'<?xml version="1.0" encoding="{encoding}"?>\n<tmx version="1.4"><header/><body>{body}</body></tmx>\n'


def format_tsv(rows):
    return "".join("\t".join(map(str, row)) + "\n" for row in rows)


def format_iwslt_xml(segments, set_tag="refset"):
    lines = "".join(f'<seg id="{number}"> {text} </seg>\n' for number, text in enumerate(segments, 1))
    return (
        f'<?xml version="1.0" encoding="UTF-8"?>\n<mteval>\n<{set_tag} setid="iwslt2014-tst2010" srclang="english">\n'
        '<doc docid="535" genre="lectures">\n<url>http://www.ted.com/talks/on_dogs</url>\n'
        "<description>Dogs & their owners.</description>\n<keywords>talks, animals</keywords>\n"
        f"<talkid>535</talkid>\n<title>On dogs</title>\n{lines}</doc>\n</{set_tag}>\n</mteval>\n"
    )


def format_wmt_document(sources, references=None, hypotheses=None, attributes=""):
    """`references` and `hypotheses` map a translator or a system to its segments. A segment of None is omitted."""

    def format_version(tag, version_attributes, segments):
        lines = (f'<seg id="{number}">{text}</seg>\n' for number, text in enumerate(segments, 1) if text is not None)
        return f"<{tag} {version_attributes}>\n<p>\n{''.join(lines)}</p>\n</{tag}>\n"

    versions = [
        format_version("src", 'lang="en"', sources),
        *(format_version("ref", f'lang="de" translator="{name}"', x) for name, x in (references or {}).items()),
        *(format_version("hyp", f'system="{name}" lang="de"', x) for name, x in (hypotheses or {}).items()),
    ]
    return f'<doc id="news.1" origlang="en"{attributes}>\n{"".join(versions)}</doc>\n'


def format_wmt_xml(*documents):
    return (
        "<?xml version='1.0' encoding='utf-8'?>\n"
        f'<dataset id="wmttest2022">\n<collection id="general">\n{"".join(documents)}</collection>\n</dataset>\n'
    )
