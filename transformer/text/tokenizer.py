"""SentencePiece subword tokenizers."""

import io
import json
import logging
import math
import re
from abc import ABC, abstractmethod
from collections import Counter
from collections.abc import Mapping, Sequence
from itertools import chain, takewhile
from pathlib import Path
from typing import Self

import sentencepiece
import xxhash

from transformer.errors import UserError
from transformer.text.languages import get_base_code, normalize_language_tag
from transformer.text.sentence_starts import learn_sentence_starts

logger = logging.getLogger(__name__)

_MAX_STATISTICS_SENTENCES = 100_000  # sample size for the source statistics
SPACE_SYMBOL = "\u2581"  # SentencePiece's whitespace symbol
_SPECIAL_PIECES = {"pad": "<pad>", "unk": "<unk>", "bos": "<s>", "eos": "</s>"}
BYTE_PIECE = re.compile("<0x([0-9A-F]{2})>")


def format_language_tag(language: str) -> str:
    return f">>{language}<<"


def _is_language_tag(piece: str) -> bool:
    return piece.startswith(">>") and piece.endswith("<<")


class Tokenizer(ABC):
    """A tokenizer whose vocabulary is shared by source and target."""

    files: Mapping[str, bytes]  # the complete serialized tokenizer: file name -> content
    pad_id: int
    unk_id: int
    bos_id: int  # the decoder's start token
    eos_id: int
    language_tags: frozenset[str] = frozenset()  # single tokens that select the target language, such as ">>deu<<"
    sentence_starts: frozenset[str] = frozenset()  # see sentence_starts.py

    @abstractmethod
    def __len__(self) -> int: ...

    @abstractmethod
    def encode(self, text: str, target: bool = False) -> list[int]:
        """Return token ids without BOS or EOS. Set `target` for target-language text."""

    def encode_without_space(self, texts: list[str], target: bool = False) -> list[list[int]]:
        """Encode each text as it is after punctuation, without the leading space that `encode` adds."""
        prefix_length, encoded = len(self.encode("(", target)), self.encode_batch([f"({x}" for x in texts], target)
        return [ids[prefix_length:] or self.encode(text, target) for text, ids in zip(texts, encoded, strict=True)]

    def encode_batch(self, texts: list[str], target: bool = False) -> list[list[int]]:
        return [self.encode(text, target) for text in texts]

    @abstractmethod
    def decode(self, ids: Sequence[int]) -> str: ...

    @abstractmethod
    def get_piece(self, token: int) -> str: ...

    @abstractmethod
    def has_unknown_characters(self, text: str) -> bool:
        """Return whether `text` contains out-of-vocabulary characters."""

    @abstractmethod
    def compute_surprisal(self, word: str) -> float:
        """Return the negative log-likelihood of the word's subwords in the source language. Used for truecasing."""

    @property
    def banned_ids(self) -> list[int]:
        """The special tokens that decoding must never generate: PAD, UNK and BOS, unless one shares its id with EOS."""
        return sorted({self.pad_id, self.unk_id, self.bos_id} - {self.eos_id})

    def find_language_tag(self, language: str) -> str | None:
        """The one tag that `language` denotes: ">>por<<" for "por", ">>por<<" or "pt". None if there is no such tag."""
        name = normalize_language_tag(language.strip("<>"))
        names = {tag: normalize_language_tag(tag.strip("<>")) for tag in self.language_tags}
        tags = [tag for tag in names if names[tag] == name]
        tags = tags or [tag for tag in names if get_base_code(names[tag]) == name]
        return tags[0] if len(tags) == 1 else None

    def _get_leading_tag(self, text: str) -> str:
        """The language tag that `text` starts with, or ""."""
        tag = text[: text.find("<<") + 2] if self.language_tags else ""
        return tag if tag in self.language_tags else ""

    def add_language_tag(self, source: str, default_tag: str | None) -> str:
        """Prefixes `default_tag`, unless `source` starts with a tag. A model with several tags requires one."""
        if not self.language_tags or not source or self._get_leading_tag(source):
            return source
        if default_tag is None and len(self.language_tags) > 1:
            raise UserError(
                f"The model has several target languages: {' '.join(sorted(self.language_tags))}. Set --target-lang "
                "(target_lang in Python, data.target_lang in training) to one of these, or start each line with a tag."
            )
        return (default_tag or "") + source

    def compute_fingerprint(self) -> str:
        return xxhash.xxh3_128_hexdigest(b"".join(self.files[name] for name in sorted(self.files)))

    def save(self, directory: Path) -> None:
        for name, content in self.files.items():
            (directory / name).write_bytes(content)


class JointTokenizer(Tokenizer):
    """The joint BPE tokenizer that training creates. It is lossless: `decode(encode(text)) == text`."""

    MODEL_FILE, STATISTICS_FILE = FILE_NAMES = "tokenizer.model", "source_statistics.json"

    def __init__(self, files: Mapping[str, bytes]) -> None:
        self.files = files
        self._processor = processor = sentencepiece.SentencePieceProcessor(model_proto=files[self.MODEL_FILE])
        statistics = json.loads(files[self.STATISTICS_FILE])
        self.sentence_starts = frozenset(statistics["openings"])
        self._source_counts: list[int] = statistics["counts"]
        self._source_total = sum(self._source_counts) + 1
        self.pad_id, self.unk_id = processor.pad_id(), processor.unk_id()
        self.bos_id, self.eos_id = processor.bos_id(), processor.eos_id()
        # The tags are the control symbols that follow the special tokens.
        tag_ids = takewhile(processor.is_control, range(self.eos_id + 1, len(self)))
        self.language_tags = frozenset(map(self.get_piece, tag_ids))

    @classmethod
    def train(cls, pairs: Sequence[tuple[str, str]], vocab_size: int, language_tags: Sequence[str] = ()) -> Self:
        model_buffer = io.BytesIO()
        try:
            sentencepiece.SentencePieceTrainer.train(
                sentence_iterator=chain.from_iterable(pairs),
                model_writer=model_buffer,
                model_type="bpe",
                vocab_size=vocab_size,
                hard_vocab_limit=False,
                # Lossless: unseen characters fall back to byte tokens, and normalization is disabled.
                byte_fallback=True,
                normalization_rule_name="identity",
                remove_extra_whitespaces=False,
                character_coverage=0.9999,
                pad_id=0,
                unk_id=1,
                bos_id=2,
                eos_id=3,
                control_symbols=list(language_tags),
                minloglevel=2,
            )
        except RuntimeError as error:
            if "required_chars" not in str(error):
                raise
            raise UserError(
                f"The corpus has too many distinct characters for data.vocab_size={vocab_size}. Raise data.vocab_size."
            ) from None
        processor = sentencepiece.SentencePieceProcessor(model_proto=model_buffer.getvalue())
        sources = [source for source, _ in pairs[:: 1 + len(pairs) // _MAX_STATISTICS_SENTENCES]]
        # Truecasing counts exclude the first word of each sentence, which is capitalized regardless of its true case.
        sentence_tails = [source.partition(" ")[2] for source in sources]
        counts = Counter(chain.from_iterable(processor.encode(sentence_tails)))
        statistics = {
            "counts": [counts[token] for token in range(len(processor))],
            "openings": learn_sentence_starts(sources),
        }
        tokenizer = cls({cls.MODEL_FILE: model_buffer.getvalue(), cls.STATISTICS_FILE: json.dumps(statistics).encode()})
        if len(tokenizer) < vocab_size:
            logger.warning(
                f"The corpus is too small for data.vocab_size: the vocabulary has {len(tokenizer):,} tokens, "
                f"not {vocab_size:,}."
            )
        return tokenizer

    def __len__(self) -> int:
        return self._processor.get_piece_size()

    def encode(self, text: str, target: bool = False) -> list[int]:
        tag = "" if target else self._get_leading_tag(text)
        first_part, *other_parts = text.removeprefix(tag).split(SPACE_SYMBOL)
        ids: list[int] = ([self._processor.piece_to_id(tag)] if tag else []) + self._processor.encode(first_part)
        # A literal U+2581 would decode to a space, so encode it as byte tokens. No subword contains a newline, so
        # prepending one and dropping the first two ids encodes `part` without SentencePiece's dummy prefix.
        for part in other_parts:
            ids += [self._processor.piece_to_id(f"<0x{byte:02X}>") for byte in SPACE_SYMBOL.encode()]
            ids += self._processor.encode("\n" + part)[2:]
        return ids

    def encode_batch(self, texts: list[str], target: bool = False) -> list[list[int]]:
        encoded = self._processor.encode(texts)  # multithreaded over all cores
        return [
            self.encode(text, target) if SPACE_SYMBOL in text or self._get_leading_tag(text) else ids
            for text, ids in zip(texts, encoded, strict=True)
        ]

    def decode(self, ids: Sequence[int]) -> str:
        return self._processor.decode(list(ids))

    def get_piece(self, token: int) -> str:
        return self._processor.id_to_piece(token)

    def has_unknown_characters(self, text: str) -> bool:
        return any(map(self._processor.is_byte, self.encode(text)))

    def compute_surprisal(self, word: str) -> float:
        return sum(math.log(self._source_total / (self._source_counts[token] + 0.1)) for token in self.encode(word))


class MappedTokenizer(Tokenizer):
    """For imported models and data.tokenizer: one SentencePiece model per side, and one piece-to-id vocabulary."""

    SOURCE_MODEL_FILE, TARGET_MODEL_FILE, VOCABULARY_FILE = FILE_NAMES = (
        "source.model",
        "target.model",
        "vocabulary.json",
    )

    def __init__(self, files: Mapping[str, bytes]) -> None:
        self.files = files
        self._source_processor = sentencepiece.SentencePieceProcessor(model_proto=files[self.SOURCE_MODEL_FILE])
        self._target_processor = sentencepiece.SentencePieceProcessor(model_proto=files[self.TARGET_MODEL_FILE])
        vocabulary = json.loads(files[self.VOCABULARY_FILE])
        self._pieces: list[str] = vocabulary["pieces"]
        special_ids = [vocabulary[f"{name}_id"] for name in _SPECIAL_PIECES]
        self.pad_id, self.unk_id, self.bos_id, self.eos_id = special_ids
        self._piece_to_id = {piece: token for token, piece in enumerate(self._pieces) if token not in special_ids}
        self.language_tags = frozenset(filter(_is_language_tag, self._piece_to_id))

    @classmethod
    def from_sentencepiece(cls, model: bytes, extra_pieces: Sequence[str]) -> Self:
        """Uses `model` for both sides. It may lack special tokens, so ids are assigned anew: special tokens first."""
        processor = sentencepiece.SentencePieceProcessor.from_proto(model)
        pieces = [processor.id_to_piece(token) for token in range(len(processor)) if not processor.is_unknown(token)]
        vocabulary: dict[str, object] = {f"{name}_id": token for token, name in enumerate(_SPECIAL_PIECES)}
        vocabulary["pieces"] = list(dict.fromkeys([*_SPECIAL_PIECES.values(), *pieces, *extra_pieces]))
        return cls(dict(zip(cls.FILE_NAMES, (model, model, json.dumps(vocabulary).encode()), strict=True)))

    def __len__(self) -> int:
        return len(self._pieces)

    def encode(self, text: str, target: bool = False) -> list[int]:
        tag = self._get_leading_tag(text)
        processor = self._target_processor if target else self._source_processor
        pieces = ([tag] if tag else []) + processor.encode(text.removeprefix(tag), out_type=str)
        return [self._piece_to_id.get(piece, self.unk_id) for piece in pieces]

    def decode(self, ids: Sequence[int]) -> str:
        # The target model decodes source-only pieces verbatim, including U+2581.
        text = self._target_processor.decode([self._pieces[token] for token in ids])
        return text.replace(SPACE_SYMBOL, " ").strip()

    def get_piece(self, token: int) -> str:
        return self._pieces[token]

    def has_unknown_characters(self, text: str) -> bool:
        return any(token == self.unk_id or BYTE_PIECE.fullmatch(self._pieces[token]) for token in self.encode(text))

    def compute_surprisal(self, word: str) -> float:
        return -sum(map(self._source_processor.get_score, self._source_processor.encode(word)))


def create_tokenizer(files: Mapping[str, bytes]) -> Tokenizer:
    return JointTokenizer(files) if JointTokenizer.MODEL_FILE in files else MappedTokenizer(files)


def load_tokenizer(directory: Path) -> Tokenizer:
    file_names = (
        MappedTokenizer.FILE_NAMES
        if (directory / MappedTokenizer.VOCABULARY_FILE).exists()
        else JointTokenizer.FILE_NAMES
    )
    return create_tokenizer({name: (directory / name).read_bytes() for name in file_names})
