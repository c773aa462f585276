"""Square Attack (Andriushchenko et al., 2020): a score-based random search that needs no gradient."""

import math
from collections.abc import Iterator

import torch

from foolscope.attacks.audit.state import SearchState

SQUARE_ATTACK_NAME = "square"
_FIRST_CHECKPOINT = 64
_PROGRESS_ALLOWANCE = 2.0  # later doublings of the query count may remove this much more margin than the latest one


def iterate_square_steps(
    state: SearchState, eps: int, queries: int, rows: torch.Tensor | None = None
) -> Iterator[None]:
    """Improve the best perturbations of `state`, and yield after each query.

    Each query sets one random square to a corner of the ε-ball, and is kept if it lowers the margin. Unlike in the
    paper, an image is dropped early if its progress, extrapolated to the whole budget, would not break it.

    Args:
        state: The search starts from its best perturbations.
        eps: The budget, in levels.
        queries: The largest number of queries for each image.
        rows: The images to attack. By default, all that are robust.
    """
    target = state.target
    rows = state.get_robust_rows() if rows is None else rows
    _, channels, height, width = state.pixels.shape
    stripes = target.draw_signs(1, channels, 1, width)
    signs = state.delta[rows].sign()
    state.submit(rows, eps * torch.where(signs == 0, stripes, signs), SQUARE_ATTACK_NAME)
    checkpoint = _FIRST_CHECKPOINT
    checkpoint_margins = state.margins.clone()
    for query in range(1, queries):
        if query == checkpoint:
            progress = (checkpoint_margins - state.margins)[rows]
            remaining_doublings = max(1, math.log2(queries / query))
            rows = rows[state.margins[rows] <= _PROGRESS_ALLOWANCE * remaining_doublings * progress]
            checkpoint_margins = state.margins.clone()
            checkpoint *= 2
        rows = rows[state.robust_mask[rows]]
        if not len(rows):
            return
        side = max(1, round(min(height, width) * 2.5 / math.sqrt(query + 15)))
        top = int(torch.randint(height - side + 1, (), generator=target.generator))
        left = int(torch.randint(width - side + 1, (), generator=target.generator))
        delta = state.delta[rows]
        window = delta[..., top : top + side, left : left + side]
        colour = eps * target.draw_signs(1, channels, 1, 1)
        is_unchanged = (window == colour).flatten(1).all(1)
        window.copy_(torch.where(is_unchanged[:, None, None, None], -colour, colour))
        state.submit(rows, delta, SQUARE_ATTACK_NAME)
        yield
