"""The default optimizer."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.utils.rnn import pad_sequence

_NEWTON_SCHULZ_COEFFICIENTS = (3.4445, -4.7750, 2.0315)
_NEWTON_SCHULZ_STEP_COUNT = 5
_MIN_MUON_CHANNEL_COUNT = 8


class MuonAdamW(torch.optim.AdamW):
    """Muon (Jordan et al., 2024) for the weights that mix channels, and AdamW for all other parameters.

    Muon steps along the orthogonal matrix that is nearest to the momentum. `torch.optim.Muon` accepts only 2D
    parameters, and computes in bfloat16, which most CPUs emulate.

    Args:
        network: has the parameters.
        lr: AdamW's learning rate.
        muon_lr: Muon's learning rate.
        momentum: Muon's Nesterov momentum.
        weight_decay: the decoupled weight decay of both.
        max_norm: the gradient norm is clipped to it, so that a patch with a giant aneurysm does not outweigh dozens
            of others. None disables clipping.
    """

    def __init__(
        self,
        network: nn.Module,
        lr: float = 6e-3,
        muon_lr: float = 0.02,
        momentum: float = 0.9,
        weight_decay: float = 0.01,
        max_norm: float | None = None,
    ) -> None:
        self.max_norm = max_norm
        muon_parameters = [parameter for parameter in network.parameters() if _is_channel_mixing(parameter)]
        adamw_parameters = [parameter for parameter in network.parameters() if not _is_channel_mixing(parameter)]
        groups: list[dict[str, Any]] = [
            {"params": adamw_parameters},
            {"params": muon_parameters, "lr": muon_lr, "momentum": momentum},
        ]
        super().__init__(groups, lr=lr, betas=(0.9, 0.98), weight_decay=weight_decay, foreach=True)

    @torch.no_grad()
    def step(self, closure: Callable[[], float] | None = None) -> None:  # type: ignore[override]
        if closure is not None:
            raise ValueError("MuonAdamW does not support `closure`. Compute the gradients before calling `step`.")
        if self.max_norm is not None:
            all_parameters = [parameter for group in self.param_groups for parameter in group["params"]]
            nn.utils.clip_grad_norm_(all_parameters, self.max_norm, foreach=True)
        muon_group = self.param_groups[1]
        if parameters := [parameter for parameter in muon_group["params"] if parameter.grad is not None]:
            self._apply_muon_step(parameters, muon_group)
        super().step()

    def _apply_muon_step(self, parameters: list[Any], group: dict[str, Any]) -> None:
        for parameter in parameters:
            if not (state := self.state[parameter]):  # AdamW cannot load a state without `step`.
                state.update(average=torch.zeros_like(parameter), step=torch.tensor(0.0))
        averages = [self.state[parameter]["average"] for parameter in parameters]
        gradients = [parameter.grad for parameter in parameters]
        torch._foreach_lerp_(averages, gradients, 1 - group["momentum"])
        torch._foreach_lerp_(gradients, averages, group["momentum"])
        torch._foreach_mul_(parameters, 1 - group["lr"] * group["weight_decay"])
        directions = orthogonalize_matrices([gradient.flatten(1) for gradient in gradients])
        for parameter, direction in zip(parameters, directions, strict=True):
            scale = max(1, direction.shape[0] / direction.shape[1]) ** 0.5
            parameter.sub_(direction.reshape(parameter.shape), alpha=group["lr"] * scale)
            parameter.grad = None  # So that AdamW skips it.


def orthogonalize_matrices(matrices: list[Tensor]) -> list[Tensor]:
    """Return each of `matrices` with its singular values brought close to 1 by Newton-Schulz iteration.

    Matrices with the same shorter dimension form one batch. The zero rows that pad them stay zero and have no effect.
    """
    tall_matrices = [matrix if len(matrix) >= matrix.shape[1] else matrix.T for matrix in matrices]
    results = list(matrices)
    a, b, c = _NEWTON_SCHULZ_COEFFICIENTS
    for column_count in {matrix.shape[1] for matrix in tall_matrices}:
        indices = [index for index, matrix in enumerate(tall_matrices) if matrix.shape[1] == column_count]
        batch = pad_sequence([tall_matrices[index] for index in indices], batch_first=True)
        batch /= batch.norm(dim=(1, 2), keepdim=True) + 1e-12
        for _ in range(_NEWTON_SCHULZ_STEP_COUNT):
            gram = batch.mT @ batch
            batch = torch.baddbmm(batch, batch, torch.baddbmm(gram, gram, gram, beta=b, alpha=c), beta=a)
        for index, padded in zip(indices, batch, strict=True):
            result = padded[: len(tall_matrices[index])]
            results[index] = result if tall_matrices[index] is matrices[index] else result.T
    return results


def _is_channel_mixing(parameter: Tensor) -> bool:
    return parameter.ndim > 1 and min(parameter.shape[:2]) >= _MIN_MUON_CHANNEL_COUNT
