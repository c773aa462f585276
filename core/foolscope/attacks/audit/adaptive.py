"""The audit's adaptive search: attack with the model's gradient, test that gradient, then use what fits."""

from collections.abc import Iterator

import torch

from foolscope.attacks.audit.coordinate_search import iterate_coordinate_steps
from foolscope.attacks.audit.diagnostics import (
    Diagnosis,
    Symptom,
    create_direct_estimator,
    diagnose_gradients,
    try_gradient,
)
from foolscope.attacks.audit.gradient_search import GradientEstimator, GradientSearch
from foolscope.attacks.audit.square import iterate_square_steps
from foolscope.attacks.audit.state import SearchState
from foolscope.attacks.audit.target import SEARCH_DRAWS

DEFAULT_QUERIES = 10_000
_POLISH_QUERIES = 256  # Square Attack's budget where gradients work, or where a coordinate sweep is affordable
_QUERY_GAP = 0.05
_NEAR_MISS_RATIO = 0.5  # of the remaining margin to the margin removed
_BLACK_BOX_SHARE = 1 / 3  # if black-box searches removed more of the margin than this, the gradients did not work


class AdaptiveSearch:
    """Attacks the images of `state`. Call `iterate_steps` once for each ε, in ascending order.

    Args:
        state: Receives the results.
        queries: The budget of the black-box searches for each image and ε.

    Attributes:
        unresolved_mask: The robust images that no attack could test properly at the latest ε, (N,).
    """

    def __init__(self, state: SearchState, queries: int = DEFAULT_QUERIES) -> None:
        self.state = state
        self.unresolved_mask = torch.zeros_like(state.robust_mask)
        self._queries = queries
        self._diagnosis: Diagnosis | None = None
        self._searches: dict[GradientEstimator, GradientSearch] = {}
        direct = create_direct_estimator(state.target)
        has_gradient = try_gradient(direct, state.target, state.images[:1], state.labels[:1]) is not None
        self._direct = direct if has_gradient else None

    @property
    def symptoms(self) -> list[Symptom]:
        """What the diagnostics found wrong with the model's own gradient."""
        symptoms: list[Symptom] = ["randomized"] if self.state.target.randomized else []
        return symptoms + (self._diagnosis.symptoms if self._diagnosis else [])

    def iterate_steps(self, eps: int) -> Iterator[None]:
        """Search within `eps` levels, and yield after each pass so that the consumer can stop."""
        state = self.state
        self.unresolved_mask = torch.zeros_like(state.robust_mask)
        if self._direct:
            yield from self._run_gradient_search(self._direct, eps)
        if not state.robust_mask.any():
            return
        if self._diagnosis is None:
            self._diagnosis = diagnose_gradients(state, eps, self._direct, self._get_gradient_mask([self._direct]))
        for estimator in self._diagnosis.estimators:
            yield from self._run_gradient_search(estimator, eps)
        relaxed_estimators = [each for each in self._diagnosis.estimators if each.relaxed]
        if state.target.randomized:
            # A score-based search cannot resolve small changes through the noise, so its failures prove nothing.
            adapted_estimators = [each for each in self._diagnosis.estimators if each.relaxed or each.smoothing]
            trusted = adapted_estimators if self._diagnosis.symptoms else [self._direct]
            self.unresolved_mask = ~self._get_gradient_mask(trusted)
            rows = (state.robust_mask & self.unresolved_mask).nonzero()[:, 0]
            yield from iterate_square_steps(state, eps, self._queries // SEARCH_DRAWS, rows)
        elif self._diagnosis.symptoms:
            yield from self._run_black_box_searches(eps)
            is_flat = state.margins >= state.clean_margins
            self.unresolved_mask |= is_flat & ~self._get_gradient_mask(relaxed_estimators)
        self.unresolved_mask &= state.accuracy > 0.5

    def select_best_estimator(self) -> GradientEstimator | None:
        """Return the estimator that reached the lowest margins, or None if none gave a gradient."""
        candidates = [estimator for estimator, search in self._searches.items() if search.has_gradient.any()]
        if not candidates:
            return None
        # Compare on the images that every estimator attacked.
        shared_mask = torch.stack([self._searches[each].attacked_mask for each in candidates]).all(0)
        return min(
            reversed(candidates), key=lambda each: float(self._searches[each].confirmed_margins[shared_mask].sum())
        )

    def _run_gradient_search(self, estimator: GradientEstimator, eps: int) -> Iterator[None]:
        if self.state.robust_mask.any():
            self._searches[estimator] = GradientSearch(self.state, estimator, eps)
            yield from self._searches[estimator].iterate_steps()

    def _get_gradient_mask(self, estimators: list[GradientEstimator | None] | list[GradientEstimator]) -> torch.Tensor:
        """Return whether any of `estimators` gave a nonzero gradient for each image, (N,)."""
        mask = torch.zeros_like(self.state.robust_mask)
        for estimator, search in self._searches.items():
            if estimator in estimators:
                mask |= search.has_gradient
        return mask

    def _run_black_box_searches(self, eps: int) -> Iterator[None]:
        """Run Square Attack briefly on every robust image, and both searches in full where gradients did not work."""
        state = self.state
        polish_queries = min(self._queries, _POLISH_QUERIES)
        yield from iterate_square_steps(state, eps, polish_queries)
        searches = self._searches.values()
        gradient_margins = torch.stack([state.clean_margins, *(each.confirmed_margins for each in searches)]).amin(0)
        progress = state.clean_margins - state.margins
        needs_queries = gradient_margins - state.margins > _BLACK_BOX_SHARE * progress
        if not any(each.relaxed for each in self._searches):  # a masked gradient may be only partly right
            needs_queries |= state.margins < _NEAR_MISS_RATIO * progress
        rows = (state.robust_mask & needs_queries).nonzero()[:, 0]
        remaining_queries = self._queries - polish_queries
        if state.pixels[0].numel() > remaining_queries:  # Square Attack does better than part of a sweep
            yield from iterate_square_steps(state, eps, remaining_queries, rows)
            remaining_queries = 0
        rows = rows[state.robust_mask[rows]]
        unresolved_rows = yield from iterate_coordinate_steps(state, eps, remaining_queries, rows)
        self.unresolved_mask[unresolved_rows] = True
        # Gradients reach a little further than queries do.
        self.unresolved_mask |= needs_queries & (state.margins < _QUERY_GAP * (state.clean_margins - state.margins))
