"""An attack's description of a run: the only source of its name and threat model. Field names are stored keys."""

from typing import Annotated, Literal

from pydantic import BaseModel, ConfigDict, Field

Text = Annotated[str, Field(max_length=2000)]
Fraction = Annotated[float, Field(ge=0, le=1)]
Count = Annotated[int, Field(ge=0, le=1_000_000)]
Number = Annotated[float, Field(ge=-1e12, le=1e12)]
Origin = Literal["paper", "ours", "classic", "custom"]


class FrozenModel(BaseModel):
    """An immutable pydantic model that rejects NaN and infinity."""

    model_config = ConfigDict(frozen=True, allow_inf_nan=False)


class Prediction(FrozenModel):
    """A class, and a model's softmax probability for it."""

    class_id: Count
    label: Text
    probability: Fraction


class AttackMetadata(FrozenModel):
    """Describes the steps taken so far, so that it is as accurate for a stopped run as for a complete one."""

    kind: Text
    """`Attack.kind`."""
    method: Text
    origin: Origin
    seen: Annotated[list[Text], Field(min_length=1, max_length=16)]
    """The models whose weights the attack has used."""
    universal: bool = False
    """Whether the perturbation is image-agnostic."""
    curve: Text = "Loss"
    """The quantity that `RunMetadata.curve` holds."""

    layer_kinds: Annotated[list[Text], Field(max_length=5000)] = []
    """Of the first model, where access to it may be partial."""
    visible_layers: Count = 0
    convolutional: bool = True

    target: Prediction | None = None
    """The target class, with the first model's probability for it on the target image."""
    target_name: Text = ""
    """The user's own name for the target."""
    generator: Text | None = None
    """The generator's method, if a generator was used."""
    generator_samples: Annotated[int, Field(ge=0)] = 0
    rounds: Count = 0
    backward_rounds: bool = False
    """Whether each of the generator's rounds cost a backward pass."""
    target_seen: bool = False
    """Whether the target's class was among the generator's known classes."""
    refined: bool = False
