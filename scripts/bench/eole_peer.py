"""Trains Eole as a baseline, on the same sentence pairs and subword vocabulary as transformer.

Eole needs its own Python 3.11 environment, because its tokenizer, pyonmttok, has no build for Python 3.14:
pip install torch==2.14.1 eole==0.6.4 aiohttp
"""

import re
from collections import Counter
from collections.abc import Iterable
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

import yaml
from measure import CommandResult, measure_command

from transformer.data.token_store import PreparedData
from transformer.text.normalization import normalize_text


@dataclass(frozen=True)
class EoleSettings:
    encoder_layers: int
    decoder_layers: int
    d_model: int
    num_heads: int
    d_ff: int
    batch_tokens: int
    dropout: float = 0.1
    learning_rate: float = 0.0025
    precision: str = "fp32"
    use_amp: bool = True  # if False, the weights are in `precision` too
    use_gpu: bool = False
    init_deviation: float | None = None  # standard deviation for normal initialization; None selects Xavier uniform


class ThroughputReport(NamedTuple):
    """One progress line of Eole's training log. Both fields count target tokens."""

    tokens_per_step: int
    tokens_per_second: int


class EoleRunner:
    def __init__(self, executable: str, data: PreparedData, working_directory: Path) -> None:
        self.executable, self.tokenizer, self.working_directory = executable, data.tokenizer, working_directory
        pairs = map(data.train.get_pair, range(len(data.train)))
        sources, targets = zip(*pairs, strict=True)
        self._write_pieces("train.source", sources)
        self._write_pieces("train.target", targets)
        token_counts = Counter(token for sequence in sources + targets for token in sequence)
        vocab_lines = (f"{self.tokenizer.get_piece(token)}\t{count}\n" for token, count in token_counts.most_common())
        (working_directory / "vocab").write_text("".join(vocab_lines), "utf-8")

    def _write_pieces(self, file_name: str, sequences: Iterable[list[int]]) -> None:
        lines = (" ".join(map(self.tokenizer.get_piece, sequence)) + "\n" for sequence in sequences)
        (self.working_directory / file_name).write_text("".join(lines), "utf-8")

    def train_model(self, settings: EoleSettings, step_count: int, report_every: int = 100) -> CommandResult:
        model_config = {
            "architecture": "transformer",
            "encoder": {"layers": settings.encoder_layers},
            "decoder": {"layers": settings.decoder_layers},
            "hidden_size": settings.d_model,
            "heads": settings.num_heads,
            "transformer_ff": settings.d_ff,
            "share_embeddings": True,
            "share_decoder_embeddings": True,
            "embeddings": {"word_vec_size": settings.d_model, "position_encoding_type": "SinusoidalInterleaved"},
        }
        training_config = {
            "optim": "adamw",
            "adam_beta2": 0.98,
            "learning_rate": settings.learning_rate,
            "max_grad_norm": 1,
            "train_steps": step_count,
            "decay_method": "cosine",
            "warmup_steps": max(1, step_count * 5 // 24),
            "batch_type": "tokens",
            "batch_size": settings.batch_tokens,
            "bucket_size": 32768,
            "num_workers": 0,
            "dropout": [settings.dropout],
            "attention_dropout": [0.0],
            "label_smoothing": 0.1,
            "model_path": "model",
            "save_checkpoint_steps": step_count,
            "normalization": "tokens",
            "compute_dtype": settings.precision,
            "use_amp": settings.use_amp,
            "param_init_method": "normal" if settings.init_deviation else "xavier_uniform",
            "param_init": settings.init_deviation or 0,
            "log_attention_entropy": False,  # the default adds overhead that would bias the comparison against Eole
        }
        if settings.use_gpu:  # worker processes prepare the batches, from buckets that hold many of them
            training_config |= {"world_size": 1, "gpu_ranks": [0], "num_workers": 4, "self_attn_backend": "pytorch"}
        config = {
            "seed": 1,
            "src_vocab": "vocab",
            "src_vocab_size": len(self.tokenizer),
            "share_vocab": True,
            "report_every": report_every,
            "data": {"corpus": {"path_src": "train.source", "path_tgt": "train.target"}},
            "model": model_config,
            "training": training_config,
        }
        (self.working_directory / "eole.yaml").write_text(yaml.safe_dump(config))
        return measure_command([self.executable, "train", "-config", "eole.yaml"], cwd=self.working_directory)

    def translate_lines(self, sources: list[str]) -> list[str]:
        """Decode with greedy search and the most recently trained model."""
        self._write_pieces("test.source", [self.tokenizer.encode(normalize_text(source)) for source in sources])
        path_flags = ["-model_path", "model", "-src", "test.source", "-output", "out"]
        search_flags = ["-beam_size", 1, "-batch_size", 64, "-max_length", 100, "-compute_dtype", "fp32"]
        measure_command([self.executable, "predict", *path_flags, *search_flags], cwd=self.working_directory)
        piece_to_id = {self.tokenizer.get_piece(token): token for token in range(len(self.tokenizer))}
        lines = (self.working_directory / "out").read_text("utf-8").split("\n")[:-1]
        sequences = ([piece_to_id[piece] for piece in line.split() if piece in piece_to_id] for line in lines)
        return [self.tokenizer.decode(sequence) for sequence in sequences]


def parse_throughput_reports(log: str) -> list[ThroughputReport]:
    matches = re.findall(r"bsz: *\d+/ *(\d+)/ *\d+; *\d+/ *(\d+) tok/s", log)
    return [ThroughputReport(*map(int, groups)) for groups in matches]
