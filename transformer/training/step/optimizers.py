"""The parameter update: loss scaling, gradient clipping, and AdamW with or without Muon."""

from typing import Any

import torch
from torch import Tensor, nn

from transformer.config import TrainConfig
from transformer.model import Transformer
from transformer.storage import get_weights, set_weights
from transformer.training.step.muon import Muon

_ADAM_LR_SCALE = 0.5  # when Muon updates the matrices


def _create_optimizers(network: Transformer, config: TrainConfig, dtype: torch.dtype) -> list[torch.optim.Optimizer]:
    """Muon, if configured, takes the layers' matrices, and AdamW the rest."""
    norm_gains = {module.weight for module in network.modules() if isinstance(module, nn.LayerNorm)}
    matrices = [p for p in network.parameters() if p.dim() == 2 and p is not network.embedding.weight]
    # Without decay, embeddings grow until they dominate the positional encoding, and biases until their ReLUs are dead.
    # Fine-tuning does not decay them, because the model would forget the tokens that the new corpus lacks.
    decayed = set(matrices) if config.init_from else set(network.parameters()) - norm_gains
    muon_parameters, lr_scale = (set(matrices), _ADAM_LR_SCALE) if config.optimizer == "muon" else (set(), 1.0)
    adam_parameters = [p for p in network.parameters() if p not in muon_parameters]
    groups: list[dict[str, Any]] = [
        {"params": [p for p in adam_parameters if p in decayed], "weight_decay": config.weight_decay / lr_scale},
        {"params": [p for p in adam_parameters if p not in decayed], "weight_decay": 0.0},
    ]
    groups = [group | {"lr_scale": lr_scale} for group in groups]
    is_cuda = network.embedding.weight.is_cuda
    adam = torch.optim.AdamW(groups, betas=config.betas, eps=config.eps, fused=True, capturable=is_cuda)
    if config.optimizer == "adam":
        return [adam]
    muon_dtype = torch.float32 if dtype == torch.float16 else dtype
    return [adam, Muon(matrices, config.weight_decay, muon_dtype, config.batch_tokens * config.copy_count)]


class NetworkOptimizer:
    def __init__(self, network: Transformer, config: TrainConfig, dtype: torch.dtype) -> None:
        """`dtype` is the autocast dtype. With fp16, the caller must scale the loss by `scaler`."""
        self.network, self.parameters, self.clip_norm = network, list(network.parameters()), config.clip_norm
        self.device = network.embedding.weight.device
        self.optimizers = _create_optimizers(network, config, dtype)
        self.scaler = torch.amp.GradScaler(self.device.type, init_scale=2**12, enabled=dtype == torch.float16)
        self.consecutive_skip_count = torch.zeros((), device=self.device)

    def update_parameters(self, learning_rate: float | Tensor) -> None:
        """Applies the gradients, or skips the step if any is not finite. A tensor is a scalar on the device."""
        for optimizer in self.optimizers:
            self.scaler.unscale_(optimizer)
        norm = nn.utils.clip_grad_norm_(self.parameters, self.clip_norm or torch.inf)
        found_inf = (~norm.isfinite()).float()
        self.consecutive_skip_count.add_(1).mul_(found_inf)
        if self.device.type != "mps" or not found_inf:  # not all versions of the fused Adam for MPS read found_inf
            for optimizer in self.optimizers:
                for group in optimizer.param_groups:
                    group["lr"] = learning_rate * group.get("lr_scale", 1)
                optimizer.found_inf = found_inf  # type: ignore[attr-defined]
                optimizer.step()
        self.scaler.update()

    def get_state_tensors(self) -> list[Tensor]:
        """All that `update_parameters` changes, apart from the gradients. The first update creates most of them."""
        states = [state for optimizer in self.optimizers for state in optimizer.state.values()]
        scaler_tensors = self.scaler._check_scale_growth_tracker("update") if self.scaler.is_enabled() else ()
        optimizer_tensors = [tensor for state in states for tensor in state.values()]
        return [*self.parameters, *optimizer_tensors, *scaler_tensors, self.consecutive_skip_count]

    def _get_parameter_names(self, optimizer: torch.optim.Optimizer) -> list[str]:
        """In the order in which the optimizer's state dict numbers them."""
        names = {parameter: name for name, parameter in self.network.named_parameters()}
        return [names[parameter] for group in optimizer.param_groups for parameter in group["params"]]

    def state_dict(self) -> dict[str, Tensor]:
        """The weights, the optimizers' state and the loss scale, under their names in a checkpoint."""
        tensors = {f"weights/{name}": weight for name, weight in get_weights(self.network).items()}
        for optimizer in self.optimizers:
            names = self._get_parameter_names(optimizer)
            for index, values in optimizer.state_dict()["state"].items():
                tensors |= {f"optimizer/{names[index]}/{key}": value for key, value in values.items()}
        if scaler_state := self.scaler.state_dict():
            tensors["loss_scale"] = torch.tensor([scaler_state["scale"], scaler_state["_growth_tracker"]])
        return tensors

    def load_state_dict(self, tensors: dict[str, Tensor]) -> None:
        def select_prefix(prefix: str) -> dict[str, Tensor]:
            return {name.removeprefix(prefix): tensor for name, tensor in tensors.items() if name.startswith(prefix)}

        set_weights(self.network, select_prefix("weights/"))
        for optimizer in self.optimizers:
            states = (select_prefix(f"optimizer/{name}/") for name in self._get_parameter_names(optimizer))
            copies = {i: {key: x.clone() for key, x in state.items()} for i, state in enumerate(states) if state}
            optimizer.load_state_dict(optimizer.state_dict() | {"state": copies})
        if "loss_scale" in tensors and self.scaler.is_enabled():
            scale, growth_tracker = tensors["loss_scale"].tolist()
            scaler_state = {"scale": scale, "_growth_tracker": int(growth_tracker)}
            self.scaler.load_state_dict(self.scaler.state_dict() | scaler_state)
