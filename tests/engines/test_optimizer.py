"""Tests of MuonAdamW against PyTorch's Muon and AdamW."""

import pytest
import torch

from mglia_monai.engines.optimizer import MuonAdamW


@pytest.mark.parametrize("max_norm", [None, 1.0])
def test_steps_match_pytorchs_muon_and_adamw(max_norm):
    torch.manual_seed(0)
    # The first three weights have the shorter dimension 8, so they form one padded batch. The last is depthwise.
    layers = [torch.nn.Linear(8, 16), torch.nn.Conv3d(8, 8, 3), torch.nn.Conv3d(8, 24, 1)]
    network = torch.nn.Sequential(*layers, torch.nn.Conv3d(8, 8, 3, groups=8))
    parameters = list(network.parameters())
    muon_indices = [0, 2, 4]
    initial = [parameter.detach().clone().view(len(parameter), -1) for parameter in parameters]
    references = [torch.nn.Parameter(matrix.clone()) for matrix in initial]
    adamw_references = [reference for index, reference in enumerate(references) if index not in muon_indices]
    optimizers = [
        MuonAdamW(network, lr=0.01, muon_lr=0.02, momentum=0.9, weight_decay=0.1, max_norm=max_norm),
        torch.optim.Muon([references[index] for index in muon_indices], lr=0.02, momentum=0.9, weight_decay=0.1),
        torch.optim.AdamW(adamw_references, lr=0.01, betas=(0.9, 0.98), weight_decay=0.1),
    ]
    for gradient_scale in (100, 1, 10):
        for parameter, reference in zip(parameters, references, strict=True):
            parameter.grad = gradient_scale * torch.randn_like(parameter)
            reference.grad = parameter.grad.clone().view_as(reference)
        if max_norm is not None:
            torch.nn.utils.clip_grad_norm_(references, max_norm)
        for optimizer in optimizers:
            optimizer.step()
    for index, (parameter, reference) in enumerate(zip(parameters, references, strict=True)):
        tolerance = 0.06 if index in muon_indices else 1e-4  # PyTorch's Muon computes in bfloat16.
        assert (parameter.view_as(reference) - reference).norm() < tolerance * (reference - initial[index]).norm()
