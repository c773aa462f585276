"""Loading the models of a command, and identifying them so that stale work is never resumed."""

from collections.abc import Iterable

from foolscope.attacks.base import AttackInputs
from foolscope.errors import format_user_error
from foolscope.models.classifier import compute_weights_hash
from foolscope.runs.model_cache import ModelCache
from foolscope.vlm.base import VisionLanguageModel


def load_judges(cache: ModelCache, sources: Iterable[str]) -> tuple[list[VisionLanguageModel], list[str]]:
    """Return the judges at `sources` that load, and one error message for each that does not."""
    judges = []
    error_messages = []
    for source in sources:
        try:
            judges.append(cache.get_vlm(source))
        except Exception as error:
            if (message := format_user_error(error)) is None:
                raise
            error_messages.append(message)
    return judges, error_messages


def get_model_identities(inputs: AttackInputs) -> object:
    """Return a value whose `repr` changes with the weights, labels or preprocessing of any model in `inputs`."""
    checkpoint = inputs.generator
    return (
        [(model.name, model.identity) for model in inputs.models],
        checkpoint and (compute_weights_hash(checkpoint.generator), checkpoint.metadata.known_classes),
        inputs.judge and (inputs.judge.name, inputs.judge.weights),
    )
