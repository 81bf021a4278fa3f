"""The training loop."""

import logging
import math
import re
import time
from contextlib import ExitStack, closing
from dataclasses import dataclass, field
from statistics import fmean

import torch
from torch import Tensor

from transformer.config import Config
from transformer.data.augmentation import CopyAugmenter
from transformer.data.prepare import CorpusSet, hash_json
from transformer.data.replay import ReplayData, ReplayMixer
from transformer.data.sampler import BatchSampler, reverse_alternate_pairs
from transformer.data.token_store import PreparedData
from transformer.data.words import WordSplitter, learn_dictionary
from transformer.errors import UserError
from transformer.evaluation.metrics import create_bleu_metric
from transformer.runtime.distributed import DistributedContext, initialize_distributed
from transformer.storage import TranslationModel
from transformer.training.budget import Budget
from transformer.training.learning_rate import get_peak_learning_rate, get_schedule_factor
from transformer.training.metrics_logger import MetricsLogger
from transformer.training.run_directory import RunDirectory
from transformer.training.setup import set_up_run
from transformer.training.setup.distillation import distill_corpora, load_teacher
from transformer.training.setup.fine_tuning import report_forgetting
from transformer.training.setup.interpolation import interpolate_weights
from transformer.training.signals import Interrupted, defer_signals
from transformer.training.state import TrainState, ValidationScore
from transformer.training.step.factory import create_train_step
from transformer.training.validation import Validator

logger = logging.getLogger(__name__)

_OUT_OF_MEMORY_MESSAGE = re.compile("allocate memory|out of memory")  # the CPU and MPS raise a plain RuntimeError
_MAX_CONSECUTIVE_SKIPS = 20
_MAX_LOG_INTERVAL_SECONDS = 10
_MIN_RECOMMENDED_STEPS = 100


def train(config: Config, start_time: float | None = None) -> None:
    """Start or resume the run in `config.output`. The time budget counts from `start_time`, a `time.monotonic()`."""
    start_time = time.monotonic() if start_time is None else start_time
    if config.train.threads:
        torch.set_num_threads(config.train.threads)
    create_bleu_metric(config.data.target_lang, config.decode.tokenize)  # reject an unknown tokenizer before any work
    run = RunDirectory(config.output)
    with initialize_distributed(config.train.device) as context, ExitStack() as stack:
        if not context.is_rank_zero:
            logging.getLogger("transformer").setLevel(logging.ERROR)

        def open_run() -> None:
            stack.enter_context(run.lock_directory())
            run.check_config(config)
            run.remove_partial_files()

        context.run_on_rank_zero(open_run)
        corpora = CorpusSet(config.data)
        teacher = load_teacher(config, context) if config.train.teacher else None
        fingerprint = hash_json([corpora.fingerprint, teacher.fingerprint]) if teacher else corpora.fingerprint
        context.run_on_rank_zero(lambda: run.check_data(fingerprint))

        def is_complete() -> bool:
            return run.is_finished() and not run.checkpoints.has_restorable_model(config.train.average_last > 1)

        if context.run_on_rank_zero(is_complete):
            logger.info(
                f"The run in {run.path} is finished, and was not changed. To extend it, raise train.max_steps or "
                "train.max_minutes. To train again, add output=DIRECTORY."
            )
            return
        if teacher:
            translation_start_time = time.monotonic()
            corpora = distill_corpora(corpora, teacher, fingerprint, context)
            start_time += time.monotonic() - translation_start_time  # so that a slow teacher cannot use up the budget
            del teacher
        try:
            config, model, data, replay = set_up_run(config, corpora, run, context)
            Trainer(config, model, data, run, context, start_time, replay).train()
            if config.train.init_from and context.is_rank_zero:
                report_forgetting(replay, config, run, str(context.device))
        except RuntimeError as error:
            if not isinstance(error, torch.OutOfMemoryError) and not _OUT_OF_MEMORY_MESSAGE.search(str(error)):
                raise
            token_count = min(config.train.micro_batch_tokens, config.train.batch_tokens)
            raise UserError(
                f"Out of memory on {context.device}. Run the same command with train.micro_batch_tokens="
                f"{max(1, token_count // 2)}: it resumes with the same batch size. Or choose a smaller model."
            ) from None


@dataclass
class _LogInterval:
    """The steps since the last training record."""

    start_seconds: float
    losses: list[Tensor] = field(default_factory=list)  # this rank's sum for each step, on the device
    token_count: int = 0
    learning_rate: float = 0.0  # of the latest step


class Trainer:
    def __init__(
        self,
        config: Config,
        model: TranslationModel,
        data: PreparedData,
        run: RunDirectory,
        context: DistributedContext,
        start_time: float,
        replay: ReplayData | None = None,
    ) -> None:
        """`config` is resolved. Resumes from the run's latest checkpoint, if it has one."""
        self.config, self.model, self.store, self.run, self.context = config.train, model, data.train, run, context
        self.sampler = BatchSampler(data.train, data.corpus_ends, [c.weight for c in config.data.train], config.seed)
        self.mixer, step_config = None, config
        self.initial_weights = replay.initial_weights if replay else {}
        if replay and replay.store:
            self.mixer = ReplayMixer(
                replay.store, math.ceil(config.train.replay * config.train.batch_tokens), config.seed
            )
            batch_tokens = config.train.batch_tokens + self.mixer.batch_tokens
            step_config = config.model_copy(
                update={"train": config.train.model_copy(update={"batch_tokens": batch_tokens})}
            )
        self.collator, self.train_step = create_train_step(model, step_config, data.train, context)
        self.augmenter = None
        if rate := config.train.copy_augmentation:
            dictionary = context.run_on_rank_zero(lambda: learn_dictionary(data.train, WordSplitter(model.tokenizer)))
            max_length = int(data.train.lengths.max())
            self.augmenter = CopyAugmenter(model.tokenizer, dictionary, rate, max_length, config.seed)
        self.peak_learning_rate = get_peak_learning_rate(config.train, model.network.d_model)
        self.state = TrainState()
        if checkpoint := context.run_on_rank_zero(run.checkpoints.load_resume_checkpoint):
            self.state = checkpoint.state
            self.state.infer_best_step(config.train.valid_every)
            if self.state.step == context.run_on_rank_zero(run.get_last_change_step):
                self.state.validations_since_best = 0  # or a run that stopped early could not be extended
            self.train_step.optimizer.load_state_dict(checkpoint.state_dict)
            logger.info(f"Resuming from step {self.state.step}.")
        context.run_on_rank_zero(lambda: run.checkpoints.restore_files(model, self.state))
        self.validator = Validator(model, data.valid, config, self.collator.packed_collator, self.train_step)
        self.budget = Budget(config.train, self.state, start_time, int(self.validator.store.lengths[:, 1].sum()))
        self.metrics_logger = MetricsLogger(run.path, self.state.step) if context.is_rank_zero else None

    def train(self) -> None:
        parameter_count = sum(parameter.numel() for parameter in self.model.network.parameters())
        logger.info(
            f"Training {parameter_count:,} parameters on {self.context.world_size} x {self.context.device.type}."
        )
        with defer_signals() as signals, closing(self.metrics_logger) if self.metrics_logger else ExitStack():
            if self.state.step == 0:
                if self.config.init_from:
                    self._validate_model()  # so that the best model is never worse than the initial one
                self.state.setup_seconds = self.budget.get_elapsed_seconds()
            if self.context.run_on_rank_zero(lambda: self.run.has_remaining_steps):
                self._run_steps(signals)
            self._finish_run()

    def _run_steps(self, signals: list[int]) -> None:
        config, state, budget = self.config, self.state, self.budget
        interval = _LogInterval(budget.get_elapsed_seconds())
        while True:
            interval_seconds = budget.get_elapsed_seconds() - interval.start_seconds
            is_log_due = interval_seconds > _MAX_LOG_INTERVAL_SECONDS or budget.tokens_per_second == math.inf
            # Clocks and signals differ between ranks, which must all take the same branches.
            budget_fraction, signal_number, must_log = self.context.all_reduce_max(
                [budget.get_used_fraction(), max(signals, default=0), is_log_due]
            )
            if signal_number:
                self._save_checkpoint()
                logger.info(f"Saved at step {state.step}. Run the same command to resume.")
                raise Interrupted(int(signal_number))
            if budget_fraction >= 1:
                break
            if budget.should_stop_early():
                logger.info(f"Stopping early: no improvement in train.patience={config.patience} validations.")
                break

            self._run_step(budget_fraction, interval)

            must_validate, must_save = (state.step % every == 0 for every in (config.valid_every, config.save_every))
            if must_log or must_validate or must_save or state.step % config.log_every == 0:
                self._log_interval(interval)
                if must_validate:
                    self._validate_model()
                if must_save:
                    self._save_checkpoint(for_averaging=True)
                interval = _LogInterval(budget.get_elapsed_seconds())
            if state.step == 1:  # it may have included compilation, which must not consume the warm-up
                state.setup_seconds = budget.get_elapsed_seconds()
        if interval.losses:
            self._log_interval(interval)

    def _run_step(self, budget_fraction: float, interval: _LogInterval) -> None:
        config, state = self.config, self.state
        store, pair_indices = self.store, self.sampler.get_batch(state.position, config.batch_tokens)
        state.step += 1
        state.position += len(pair_indices)
        if self.mixer:
            store, pair_indices = self.mixer.mix_pairs(store, pair_indices, state.step)
        if budget_fraction < config.both_directions:
            store, pair_indices = reverse_alternate_pairs(store, pair_indices)
        if self.augmenter:
            store, pair_indices = self.augmenter.augment_pairs(store, pair_indices, state.step)
        batch = self.collator.collate_step(store, pair_indices, state.step)
        interval.learning_rate = self.peak_learning_rate * get_schedule_factor(config, state.step, budget_fraction)
        interval.losses.append(self.train_step.run_step(batch, interval.learning_rate))
        interval.token_count += batch.token_count

    def _make_divergence_error(self) -> UserError:
        return UserError(
            f"Training diverged by step {self.state.step}: the loss or the gradients are not finite. Earlier "
            f"checkpoints are intact. Start again with train.learning_rate={self.peak_learning_rate / 4:.2g} "
            "output=DIRECTORY."
        )

    def _log_interval(self, interval: _LogInterval) -> None:
        """Apart from validation and checkpoints, this is the only synchronization with a CUDA device."""
        loss = float(self.context.all_reduce_sum(torch.stack(interval.losses).sum())) / interval.token_count
        if self.train_step.optimizer.consecutive_skip_count >= _MAX_CONSECUTIVE_SKIPS:
            raise self._make_divergence_error()
        budget, seconds = self.budget, self.budget.get_elapsed_seconds()
        budget.tokens_per_second = interval.token_count / (seconds - interval.start_seconds)
        if self.metrics_logger:
            record = {
                "step": self.state.step,
                "epoch": self.state.position / self.sampler.epoch_size,
                "seconds": seconds,
                "loss": loss if math.isfinite(loss) else None,
                "learning_rate": interval.learning_rate,
                "tokens_per_second": budget.tokens_per_second,
            }
            self.metrics_logger.log_training(record, budget.get_used_fraction(), budget.estimate_remaining_seconds())

    def _validate_model(self, is_averaged: bool = False) -> None:
        def compute_score() -> ValidationScore:
            assert self.metrics_logger
            loss, step = self.validator.compute_loss(), self.state.step
            if not math.isfinite(loss):
                raise self._make_divergence_error()
            bleu_scores, samples = self.validator.compute_bleu()
            score = ValidationScore(fmean(bleu_scores.values()), loss)
            self.run.checkpoints.save_if_best(self.model, self.state, score)
            seconds = self.budget.get_elapsed_seconds()
            self.metrics_logger.log_validation(step, seconds, score, bleu_scores, is_averaged, samples)
            return score

        start_seconds = self.budget.get_elapsed_seconds()
        with interpolate_weights(self.model, self.initial_weights, self.store) if self.initial_weights else ExitStack():
            self.state.record_validation(self.context.run_on_rank_zero(compute_score))
        self.budget.validation_seconds = self.budget.get_elapsed_seconds() - start_seconds

    def _save_checkpoint(self, for_averaging: bool = False) -> None:
        def save_if_finite() -> None:
            optimizer, checkpoints = self.train_step.optimizer, self.run.checkpoints
            state_dict = optimizer.state_dict()
            if not all(tensor.isfinite().all() for tensor in state_dict.values()):
                raise self._make_divergence_error()
            # Finite weights can still be so large that the forward pass overflows.
            if optimizer.consecutive_skip_count and not math.isfinite(self.validator.compute_loss()):
                raise self._make_divergence_error()
            if for_averaging and self.config.average_last > 1:
                checkpoints.save_for_averaging(self.model, self.state.step, self.config.average_last)
            self.state.seconds = self.budget.get_elapsed_seconds()
            checkpoints.save_checkpoint(self.model, state_dict, self.state)

        self.context.run_on_rank_zero(save_if_finite)

    def _finish_run(self) -> None:
        config, step, run = self.config, self.state.step, self.run
        is_best_missing = self.context.run_on_rank_zero(lambda: not run.checkpoints.load_best_result(self.model))
        if self.state.validated_step != step or is_best_missing:
            self._validate_model()
        self._save_checkpoint(for_averaging=True)
        if config.average_last > 1:
            self.context.run_on_rank_zero(lambda: run.checkpoints.average_weights(self.model, step))
            self._validate_model(is_averaged=True)
        self.context.run_on_rank_zero(run.mark_finished)
        if self.metrics_logger and (best_result := run.checkpoints.load_best_result(self.model)):
            self.metrics_logger.log_summary(*best_result)
        if config.max_minutes and not config.init_from and step < _MIN_RECOMMENDED_STEPS:
            logger.warning(
                f"train.max_minutes={config.max_minutes:g} allowed only {step} steps, which is too few to learn from. "
                "Raise it, or choose a smaller model."
            )
        info = self.model.info
        flag = (
            f" --target-lang {info.directions[0][1]}" if info.directions and self.model.tokenizer.language_tags else ""
        )
        logger.info(f"Finished after {step:,} steps. Try: transformer translate {run.path}{flag}")
