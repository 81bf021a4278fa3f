"""Helpers for tests of single train steps. Under torchrun, this module saves each rank's losses and gradients."""

import random
import sys
from contextlib import nullcontext

import numpy as np
import torch
import torch.nn.functional as F
from torch.nn.utils.rnn import pad_sequence

from tests.helpers import get_demo_tokenizer, make_random_network
from tests.mock_graphs import use_mock_graph_training
from transformer.config import load_config
from transformer.data.token_store import TokenStore
from transformer.runtime.distributed import DistributedContext, initialize_distributed
from transformer.storage import TranslationModel
from transformer.training.step.collate import PackedCollator
from transformer.training.step.factory import create_train_step

# (source, target) lengths by batch: very unequal lengths; three micro-batches on two ranks; fewer pairs than ranks.
BATCH_LENGTHS = [[(3, 2), (40, 50)], [(20, 20)] * 3, [(4, 4)]]


def make_random_pairs(lengths):
    rng = random.Random(0)
    return [tuple(rng.choices(range(4, 40), k=length) for length in pair_lengths) for pair_lengths in lengths]


SMALL_STORE = TokenStore.from_ids(make_random_pairs([(3, 2), (40, 50), (9, 7)]))
ALL_PAIR_INDICES = np.arange(len(SMALL_STORE))


def make_collator(network, varlen_max_length=None):
    return PackedCollator(get_demo_tokenizer(), network.arguments["num_heads"], varlen_max_length)


def compute_padded_loss(network, pairs, label_smoothing):
    """The reference for the packed loss: `network.forward` on a padded batch, then torch's summed cross-entropy."""
    pad_id, bos_id, eos_id = 0, 2, 3

    def pad_batch(sentences):
        return pad_sequence([torch.tensor(ids) for ids in sentences], batch_first=True, padding_value=pad_id)

    sources = pad_batch([*source, eos_id] for source, _ in pairs)
    targets = pad_batch([bos_id, *target] for _, target in pairs)
    labels = pad_batch([*target, eos_id] for _, target in pairs)
    logits = network(sources, targets).transpose(1, 2)
    return F.cross_entropy(logits, labels, ignore_index=pad_id, label_smoothing=label_smoothing, reduction="sum")


class StepRunner:
    """A random network with the collator and the train step that the factory selects for it."""

    def __init__(self, *overrides, context=None, **network_arguments):
        torch.manual_seed(context.rank if context else 0)  # the step must broadcast the weights of rank 0
        self.network = make_random_network(**network_arguments)
        self.collator, self.train_step = create_train_step(
            TranslationModel(self.network, get_demo_tokenizer(), info=None),
            load_config("demo", ["train.precision=fp32", *overrides]),
            TokenStore.from_ids(make_random_pairs([(9, 9)])),
            context or DistributedContext(torch.device("cpu")),
        )
        self.optimizer = self.train_step.optimizer

    def run_step(self, step, store, pair_indices, learning_rate):
        return self.train_step.run_step(self.collator.collate_step(store, pair_indices, step), learning_rate)

    def compute_gradients(self, store, pair_indices):
        return self.train_step.compute_gradients(self.collator.collate_step(store, pair_indices, step=0))

    def get_gradients(self):
        return [parameter.grad for parameter in self.network.parameters()]


def compute_losses_and_gradients(context):
    runner = StepRunner("train.micro_batch_tokens=25", context=context)
    results = []
    for lengths in BATCH_LENGTHS:
        loss = runner.compute_gradients(TokenStore.from_ids(make_random_pairs(lengths)), np.arange(len(lengths)))
        tensors = context.all_reduce_sum(loss), *runner.get_gradients()
        results.append([tensor.cpu().clone() for tensor in tensors])
    return results


if __name__ == "__main__":
    output_prefix, device, step_name = sys.argv[1:]
    mock_graphs = use_mock_graph_training() if step_name == "graph" else nullcontext()
    with initialize_distributed(device) as distributed_context, mock_graphs:
        torch.save(compute_losses_and_gradients(distributed_context), f"{output_prefix}.{distributed_context.rank}")
