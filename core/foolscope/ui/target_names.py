"""Checking a typed target name before a run starts."""

from dataclasses import dataclass

from foolscope.data.class_names import find_class_index, suggest_classes
from foolscope.models.registry import MODELS, get_model_title
from foolscope.ui.attack_tab import AttackTabState, get_target_text
from foolscope.ui.backend import InferenceBackend


@dataclass(frozen=True)
class UnknownTarget:
    """A target name that is not a class of the first model."""

    name: str
    model_title: str
    matches: list[str]
    """Classes that the visitor may have meant."""
    text_model_titles: list[str]
    """The surrogates that can aim at any phrase."""
    is_accepted: bool
    """Whether a run may start, with `name` as a phrase."""


def check_target_name(state: AttackTabState, backend: InferenceBackend) -> UnknownTarget | None:
    """Return None if the target of `state.request` is an image, a class or absent. Loads no model."""
    request = state.request
    name = get_target_text(request)
    model = request.models[0]
    if not name or find_class_index(name, labels := backend.get_labels(model)) is not None:
        return None
    matches = suggest_classes(name, labels)
    text_models = [each for each in request.models if each in MODELS and MODELS[each].library == "zero-shot"]
    if request.judge:
        text_models.append(request.judge)
    is_accepted = bool(text_models) and (not matches or name == state.accepted_phrase)
    return UnknownTarget(name, get_model_title(model), matches, [*map(get_model_title, text_models)], is_accepted)
