"""Builds the network of a run from its config, or from the model that it fine-tunes or resumes."""

import logging
from typing import Any

import torch

from transformer.config import Config
from transformer.data.token_store import PreparedData
from transformer.errors import UserError
from transformer.model import Transformer
from transformer.storage import create_network
from transformer.training.state import ModelSpec

logger = logging.getLogger(__name__)


def create_initial_network(config: Config, data: PreparedData, initial_spec: ModelSpec | None) -> Transformer:
    configured = config.model.model_dump(exclude_none=True)
    arguments: dict[str, Any] = {"vocab_size": len(data.tokenizer), "pad_id": data.tokenizer.pad_id} | configured
    if initial_spec:
        arguments = initial_spec.architecture | {key: value for key, value in configured.items() if key == "dropout"}
        if ignored := [f"model.{key}" for key, value in configured.items() if arguments.get(key) != value]:
            logger.warning(f"Fine-tuning keeps the model's architecture, and ignores {', '.join(ignored)}.")
    torch.manual_seed(config.seed)
    try:
        return create_network(arguments)
    except ValueError as error:
        raise UserError(f"model: {error}.") from None
