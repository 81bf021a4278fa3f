"""Measures how fast this machine runs the train step of a config."""

import math
import time

import torch

from transformer.config import Config
from transformer.data.sampler import BatchSampler
from transformer.data.token_store import PreparedData
from transformer.runtime.distributed import DistributedContext
from transformer.storage import ModelInfo, TranslationModel, create_network
from transformer.training.step.factory import create_train_step

_WARM_UP_STEP_COUNT = 2  # they allocate memory, select kernels and capture graphs
_MIN_TIMED_SECONDS = 0.5


def measure_tokens_per_second(config: Config, data: PreparedData, device: torch.device) -> float:
    """Target tokens per second on one device, without compilation, for a network that is then discarded."""
    config = config.model_copy(update={"train": config.train.model_copy(update={"compile": False})})
    vocabulary_arguments = {"vocab_size": len(data.tokenizer), "pad_id": data.tokenizer.pad_id}
    network = create_network(vocabulary_arguments | config.model.model_dump(exclude_none=True))
    languages = config.data.model_dump(include={"source_lang", "target_lang"})
    info = ModelInfo(**languages, max_source_length=config.data.max_length, decode=config.decode)
    model = TranslationModel(network, data.tokenizer, info)
    collator, train_step = create_train_step(model, config, data.train, DistributedContext(device))
    sampler = BatchSampler(data.train, [len(data.train)], [1], config.seed)
    pair_indices = sampler.get_batch(0, config.train.batch_tokens)

    def time_step() -> float:
        start_time = time.perf_counter()
        float(train_step.run_step(collator.collate_step(data.train, pair_indices, step=0), learning_rate=0))
        return time.perf_counter() - start_time

    for _ in range(_WARM_UP_STEP_COUNT):
        time_step()
    best_seconds, deadline = math.inf, time.perf_counter() + _MIN_TIMED_SECONDS
    while best_seconds == math.inf or time.perf_counter() < deadline:
        best_seconds = min(best_seconds, time_step())
    return int(data.train.count_target_tokens(pair_indices).sum()) / best_seconds
