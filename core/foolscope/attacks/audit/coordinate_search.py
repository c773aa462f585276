"""A score-based search that tests one coordinate of the perturbation for each query.

One sweep finds the optimum of a linear model, which Square Attack approaches only slowly. Since coordinates come in
random order, the progress over a few hundred of them also estimates what a white-box attack would achieve.
"""

from collections.abc import Generator

import torch

from foolscope.attacks.audit.state import SearchState
from foolscope.attacks.audit.target import add_levels, compute_violations

COORDINATE_SEARCH_NAME = "coordinate search"
_GROUP_SIZE = 32  # coordinates that are tested from one point, and then changed together
_GROUPS_PER_ESTIMATE = 8
_SAFETY_FACTOR = 2  # for the estimate's sampling error, and for what further sweeps would add
_COMPETING_CLASS_COUNT = 3


def iterate_coordinate_steps(
    state: SearchState, eps: int, queries: int, rows: torch.Tensor
) -> Generator[None, None, torch.Tensor]:
    """Improve the best perturbations of the images at `rows`, and yield after each group of queries.

    It aims at each of the closest wrong classes in turn. An image is dropped from a turn once its progress,
    extrapolated to all coordinates, would not break it.

    Args:
        state: The search starts from its best perturbations.
        eps: The budget, in levels.
        queries: The largest number of queries for each image and wrong class.
        rows: The images to attack.

    Returns:
        The rows on which `queries` ran out: an attacker with more, or with gradients, may break them.
    """
    if not len(rows):
        return rows
    start_delta = state.delta[rows]
    violations = compute_violations(state.target.sample_logits(state.images[rows])[0], state.labels[rows])
    competing_classes = violations.topk(min(_COMPETING_CLASS_COUNT, int(violations[0].isfinite().sum()))).indices
    unresolved_rows = []
    for column_classes in competing_classes.T:
        robust = state.robust_mask[rows]
        unresolved_rows.append(
            (
                yield from _sweep_coordinates(
                    state, eps, queries, rows[robust], start_delta[robust], column_classes[robust]
                )
            )
        )
    return torch.cat(unresolved_rows)


def _sweep_coordinates(
    state: SearchState, eps: int, queries: int, rows: torch.Tensor, delta: torch.Tensor, competing_classes: torch.Tensor
) -> Generator[None, None, torch.Tensor]:
    """Raise the violation of `competing_classes` by changing `delta` in place. Return the active rows."""
    target = state.target
    groups = torch.randperm(state.pixels[0].numel(), generator=target.generator).to(target.device).split(_GROUP_SIZE)
    sweep_factor = max(1, len(groups) / _GROUPS_PER_ESTIMATE)
    active = torch.arange(len(rows), device=target.device)
    violations = torch.zeros(len(rows), device=target.device)
    # A group's first query measures the progress of those before it, hence one more group than each estimate needs.
    for index in range(max(_GROUPS_PER_ESTIMATE + 1, queries // (_GROUP_SIZE + 2))):
        if not len(active):
            break
        for batch in active.split(max(1, target.batch_size // _GROUP_SIZE)):
            delta[batch], violations[batch] = _test_coordinates(
                state, eps, rows[batch], delta[batch], competing_classes[batch], groups[index % len(groups)]
            )
            yield
        state.submit(rows[active], delta[active], COORDINATE_SEARCH_NAME)
        active = active[state.robust_mask[rows[active]]]
        if index == 0:
            previous_violations = violations.clone()
        elif index % _GROUPS_PER_ESTIMATE == 0:
            projected = violations + _SAFETY_FACTOR * sweep_factor * (violations - previous_violations)
            active = active[projected[active] > 0]
            previous_violations = violations.clone()
    return rows[active]


def _test_coordinates(
    state: SearchState,
    eps: int,
    rows: torch.Tensor,
    delta: torch.Tensor,
    competing_classes: torch.Tensor,
    coordinates: torch.Tensor,
) -> tuple[torch.Tensor, torch.Tensor]:
    """Move each of `coordinates` alone to its other bound.

    Returns:
        `delta` with each move that raised the violation of `competing_classes`, and that violation before the moves.
    """
    shape = delta.shape[1:]
    flat_delta = delta.flatten(1)
    current = flat_delta[:, coordinates]
    flipped = torch.where(current > 0, -eps, eps).to(delta.dtype)
    query_count = 1 + len(coordinates)
    candidates = flat_delta[:, None].repeat(1, query_count, 1)
    candidates[:, 1:].scatter_(2, coordinates.expand(len(rows), -1)[..., None], flipped[..., None])
    images = add_levels(state.pixels[rows, None], candidates.unflatten(2, shape)).flatten(0, 1)
    labels = state.labels[rows].repeat_interleave(query_count, 0)
    violations = compute_violations(state.target.sample_logits(images)[0], labels)
    class_indices = competing_classes.repeat_interleave(query_count)[:, None]
    violations = violations.gather(1, class_indices).view(len(rows), query_count)
    flat_delta[:, coordinates] = torch.where(violations[:, 1:] > violations[:, :1], flipped, current)
    return flat_delta.unflatten(1, shape), violations[:, 0]
