"""The best perturbation found so far for each image of a batch."""

import torch

from foolscope.attacks.audit.target import AuditTarget, add_levels


class SearchState:
    """Attacks submit candidates, and the state keeps those that the real model confirms to be better.

    Args:
        target: The model.
        pixels: Floats in 0-255 units, (N, C, H, W), on the model's device.
        labels: As `compute_violations` takes them.

    Attributes:
        delta: The best perturbation of each image, in whole levels.
        margins: The model's margin for each best perturbation, (N,).
        accuracy: The fraction of draws that are still correct, (N,): 0 or 1 for a deterministic model.
        attack_names: The attack that found each best perturbation; "" for none.
    """

    def __init__(self, target: AuditTarget, pixels: torch.Tensor, labels: torch.Tensor) -> None:
        self.target = target
        self.pixels = pixels
        self.labels = labels
        self.delta = torch.zeros_like(pixels)
        self.clean_margins, self.accuracy = target.evaluate(self.images, labels)
        self.margins = self.clean_margins.clone()
        self.attack_names = [""] * len(pixels)

    @property
    def images(self) -> torch.Tensor:
        """The best adversarial images, in [0, 1]."""
        return add_levels(self.pixels, self.delta)

    @property
    def robust_mask(self) -> torch.Tensor:
        """Which images are still correct on some draw, and so worth attacking."""
        return self.accuracy > 0

    def get_robust_rows(self) -> torch.Tensor:
        """Return the indices of `robust_mask`."""
        return self.robust_mask.nonzero()[:, 0]

    def submit(self, rows: torch.Tensor, delta: torch.Tensor, attack_name: str) -> torch.Tensor:
        """Score `delta`, in levels, on the images at `rows`; keep each improvement; return the candidates' margins."""
        if not len(rows):
            return self.margins[rows]
        margins, accuracy = self.target.evaluate(add_levels(self.pixels[rows], delta), self.labels[rows])
        improved = (self.accuracy[rows] > 0) & ((margins < self.margins[rows]) | (accuracy == 0))
        indices = improved.nonzero()[:, 0]
        if not len(indices):
            return margins
        # A row may have several candidates. The best comes last, and so remains in the dictionary.
        indices = indices[margins[indices].argsort(descending=True)]
        best_indices = dict(zip(rows[indices].tolist(), indices.tolist(), strict=True))
        indices = torch.tensor(list(best_indices.values()), device=rows.device)
        improved_rows = rows[indices]
        self.delta[improved_rows] = delta[indices]
        self.margins[improved_rows] = margins[indices]
        self.accuracy[improved_rows] = accuracy[indices]
        for row in best_indices:
            self.attack_names[row] = attack_name
        return margins
