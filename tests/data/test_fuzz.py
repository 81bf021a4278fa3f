"""Seeded fuzzing: a reader returns pairs or raises UserError, in time that is linear in the size of the file."""

import json
import random
import time
from contextlib import suppress

import pytest

from tests.data.corpus_files import (
    PAIRS,
    format_csv,
    format_iwslt_xml,
    format_tmx,
    format_tsv,
    format_wmt_document,
    format_wmt_xml,
    write_and_read_corpus,
)
from tests.helpers import read_pairs
from transformer import UserError

RECORDS = [{"en": source, "de": target} for source, target in PAIRS]
SOURCES, TARGETS = zip(*PAIRS, strict=True)
SEED_FILES = {
    "c.tsv": format_tsv(PAIRS),
    "c.tab": format_tsv(("eng", "deu", *pair) for pair in PAIRS),
    "c.csv": format_csv([("en", "de"), *PAIRS]),
    "c.jsonl": "\n".join(map(json.dumps, RECORDS)),
    "c.json": json.dumps(RECORDS, indent=1),
    "c.tmx": format_tmx([*RECORDS, {"en": "Good <ph>{0}</ph>", "de": "Gut"}]),
    "c.xml": format_wmt_xml(format_wmt_document(SOURCES, {"A": TARGETS})),
    "c.en.xml": format_iwslt_xml(SOURCES),
    "c.en.sgm": format_iwslt_xml(SOURCES),
    "c.en": "<talkid>1</talkid>\n<title>Good</title>\nYes.\nNo.\n",
}
FRAGMENTS = [
    *("\t", "\n", "\r", ",", ";", '"', '""', " ", "\0", "\x1b[", "\x1b]", "é", "1", "a_", "1.", "(", "en", "eng\t"),
    *("[", "]", "{", "}", '{"a":', "NaN", "\\ud800", "<", ">", "&", "&#", "&#x1E;", "<!--", "<![CDATA[", "<?x"),
    *("<seg ", "<seg>", "</seg>", "<ph/>", "<hi>", "<tu>", "<tuv/>", "<doc>", "<a>", "<!DOCTYPE ", "<title>"),
]
REPETITION_COUNT = 20_000
MAX_CPU_SECONDS = 3  # a linear reader takes under 0.3 s, and a quadratic one far longer


def read_or_reject(tmp_path, name, content):
    is_one_side = name.startswith("c.en")
    (tmp_path / name).write_bytes(content)
    with suppress(UserError):
        if is_one_side:
            (tmp_path / "c.de").write_text("\n".join(TARGETS), encoding="utf-8")
            read_pairs({"source": str(tmp_path / name), "target": str(tmp_path / "c.de")})
        else:
            write_and_read_corpus(tmp_path, name, content)


def mutate_content(content, rng):
    for _ in range(rng.randint(1, 4)):
        start = rng.randrange(len(content) + 1)
        insertion = rng.choice([b"", rng.randbytes(1), rng.choice(FRAGMENTS).encode(), content[: rng.randrange(60)]])
        content = content[:start] + insertion + content[start + rng.choice([0, 0, 1, 5, 1000]) :]
    return content


@pytest.mark.parametrize("name", SEED_FILES)
def test_mutated_file_raises_only_user_errors(tmp_path, name):
    rng = random.Random(name)
    for _ in range(100):
        read_or_reject(tmp_path, name, mutate_content(SEED_FILES[name].encode(), rng))


@pytest.mark.parametrize("name", SEED_FILES)
def test_repeated_fragment_takes_linear_time(tmp_path, name):
    rng, text = random.Random(name), SEED_FILES[name]
    for fragment in rng.sample(FRAGMENTS, 8):
        offset = rng.choice([0, text.index("Good"), rng.randrange(len(text))])
        start_seconds = time.process_time()
        read_or_reject(tmp_path, name, (text[:offset] + fragment * REPETITION_COUNT + text[offset:]).encode())
        assert time.process_time() - start_seconds < MAX_CPU_SECONDS, (fragment, offset)
