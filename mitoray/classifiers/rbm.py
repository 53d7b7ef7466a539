"""A restricted Boltzmann machine, trained by contrastive divergence."""

from dataclasses import dataclass

import torch


@dataclass
class RBM:
    """Binary hidden units, over binary visible units or Gaussian ones of unit variance."""

    weights: torch.Tensor  # (visible, hidden)
    visible_bias: torch.Tensor
    hidden_bias: torch.Tensor
    gaussian: bool

    def hidden_mean(self, visible: torch.Tensor) -> torch.Tensor:
        return torch.addmm(self.hidden_bias, visible, self.weights).sigmoid()

    def visible_mean(self, hidden: torch.Tensor) -> torch.Tensor:
        drive = torch.addmm(self.visible_bias, hidden, self.weights.T)
        return drive if self.gaussian else drive.sigmoid()

    def gradient(
        self, data: torch.Tensor, generator: torch.Generator, steps: int = 1
    ) -> tuple[torch.Tensor, torch.Tensor, torch.Tensor]:
        """Estimates the log-likelihood's gradient for the weights and for both biases."""
        visible, hidden = data, self.hidden_mean(data)
        data_hidden = hidden
        for _ in range(steps):
            visible = self.visible_mean(_sample(hidden, generator))
            if not self.gaussian:
                visible = _sample(visible, generator)
            hidden = self.hidden_mean(visible)
        return (
            (data.T @ data_hidden - visible.T @ hidden) / len(data),
            (data - visible).mean(dim=0),
            (data_hidden - hidden).mean(dim=0),
        )

    def learn(self, data: torch.Tensor, rate: float, generator: torch.Generator) -> None:
        """One step of one-step contrastive divergence."""
        parts = self.weights, self.visible_bias, self.hidden_bias
        for part, change in zip(parts, self.gradient(data, generator), strict=True):
            part.add_(change, alpha=rate)


def _sample(probabilities: torch.Tensor, generator: torch.Generator) -> torch.Tensor:
    """Draws binary units.

    `torch.bernoulli` asserts on the NaN of a diverged machine, which on a GPU breaks every later
    call of the process.
    """
    uniform = torch.rand(probabilities.shape, generator=generator, device=probabilities.device)
    return (uniform < probabilities).to(probabilities.dtype)
