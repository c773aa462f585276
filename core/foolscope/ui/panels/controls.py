"""The column of controls: a few that everyone needs, and the rest folded away."""

import math
from collections.abc import Sequence
from dataclasses import asdict, dataclass

from foolscope.attacks.intriuap.access import count_visible_layers
from foolscope.attacks.registry import PER_IMAGE_ATTACKS
from foolscope.data.images import UInt8Image
from foolscope.data.samples import get_sample_name, load_samples
from foolscope.models.registry import get_model_title
from foolscope.reporting.formatting import format_count
from foolscope.runs.examples import list_benchmarked_examples
from foolscope.runs.naming import format_caption
from foolscope.transforms import DEFENCES, get_defence_title
from foolscope.ui import display
from foolscope.ui.actions import SURROGATE_PRESETS
from foolscope.ui.attack_tab import get_target_text
from foolscope.ui.evaluation_tab import AUDIT_EPS
from foolscope.ui.panels.components import Option, PanelContext, Pending, create_options, create_pending
from foolscope.ui.panels.fields import (
    Button,
    Choice,
    FileInput,
    FormField,
    LayerBar,
    LayerStrip,
    Note,
    PhotoPicker,
    PhotoSet,
    Slider,
    TextField,
    Toggle,
)
from foolscope.ui.run_view import ONE_PASS_GENERATOR
from foolscope.ui.settings import MAX_PAGE_EPS, get_method, list_methods
from foolscope.ui.target_names import check_target_name
from foolscope.ui.view_tasks import create_target_classification

_ORIGIN_SUFFIXES = {"paper": "(the paper's)", "ours": "(ours)", "classic": "(classic baseline)"}
_ONE_PASS_SUMMARY = "The paper's generator: one forward pass, with no gradient. It takes a target photo."
_AIM_NOTES = {
    "transfer": "Other models are fooled too; the change shows.",
    "shareable": "Hard to see, and made to survive JPEG, shrinking and cropping. Details says what it did survive.",
    "invisible": "The smallest change that the models misread, on the exact pixels.",
}
_RECIPE_NOTES = {
    "paper": "The paper's: line the pattern up with each layer's top singular vector. It sees no photo.",
    "plus": "Ours: a small repeating tile drives a deep layer, or a preset class. It sees no photo.",
}
_PLACEHOLDER_LAYER_COUNT = 20
_LAYER_HEIGHTS = {"batch norm": 45, "fully connected": 70}


@dataclass(frozen=True)
class ControlsPanel:
    fields: list[FormField]
    is_disabled: bool


@dataclass(frozen=True)
class SettingsPanel:
    """The folded controls."""

    summary: str
    fields: list[FormField]
    is_disabled: bool


def build_controls(context: PanelContext) -> ControlsPanel:
    builders = {"universal": _list_universal_controls, "target": _list_target_controls, "stress": _list_stress_controls}
    return ControlsPanel(builders[context.session.tab](context), bool(context.task))


def build_settings(context: PanelContext) -> SettingsPanel:
    if not context.is_attack_tab:
        return SettingsPanel("Settings", _list_stress_settings(context), bool(context.task))
    state = context.state
    fields = _list_universal_settings(context) if state.tab == "universal" else _list_target_settings(context)
    fields.append(_create_model_checkboxes(context, "Other models to ask", "other", state.other_models))
    return SettingsPanel(f"Settings, ε = {state.request.attack.eps}", fields, bool(context.task))


def _list_universal_controls(context: PanelContext) -> list[FormField]:
    request = context.state.request
    recipe = asdict(request.attack)["recipe"]
    victims = context.backend.menu | {name: get_model_title(name) for name in request.models}
    return [
        _create_picker("Any photo", "source", request.source, context.state.source_note),
        Choice("Method", "recipe", create_options([("paper", "IntriUAP"), ("plus", "IntriUAP+ (ours)")], [recipe])),
        Note(_RECIPE_NOTES[recipe]),
        Choice("Victim", "victim", create_options(victims.items(), request.models[:1]), "menu"),
    ]


def _list_universal_settings(context: PanelContext) -> list[FormField]:
    settings = asdict(context.state.request.attack)
    access = round(100 * settings["access"])
    access_range = (25, 100, 25) if access % 25 == 0 else (5, 100, 1)
    fields: list[FormField] = [
        _create_eps_slider(context, "Strength ε, out of 255"),
        Slider("Attacker's access, %", "access", access, *access_range),
        _create_layer_strip(context, settings["access"]),
    ]
    if settings["recipe"] == "paper":
        directions = [("singular", "Singular vectors"), ("random", "Random (control)")]
        priors = [("range", "Range"), ("gaussian", "Gaussian"), ("uniform", "Uniform")]
        fields.append(Choice("Directions", "directions", create_options(directions, [settings["directions"]])))
        fields.append(Choice("Prior", "prior", create_options(priors, [settings["prior"]])))
    else:
        aims = [("strength", "This model"), ("transfer", "Other models too")]
        fields.append(Choice("Aim", "aim", create_options(aims, [settings["aim"]])))
        fields += _list_name_fields(context, "Make everything one class", "target", "optional, such as toaster")
    return fields + _list_tuning_fields(context)


def _list_target_controls(context: PanelContext) -> list[FormField]:
    request = context.state.request
    method = get_method(request)
    fields: list[FormField] = [_create_picker("Source photo", "source", request.source, context.state.source_note)]
    if request.attack.needs == "source":
        fields.append(Toggle("Aim at a target", "aimed", request.target is not None))
    if request.target:
        fields.append(_create_picker("Target photo", "target", request.target.photo, *_describe_target_image(context)))
    if request.target and method != ONE_PASS_GENERATOR:
        fields += _list_name_fields(context, "Or name the target", "name", "such as toaster")
    if defence := asdict(request.attack).get("defence"):
        fields.append(
            Note(f"Method: attack through {get_defence_title(defence)}.", [Button("Remove", "set", "defence")])
        )
    else:
        methods = [(each, _format_method_title(each)) for each in list_methods()]
        fields.append(Choice("Method", "kind", create_options(methods, [method]), "menu"))
    return [*fields, Note(_ONE_PASS_SUMMARY) if method == ONE_PASS_GENERATOR else _create_surrogate_choice(context)]


def _format_method_title(method: str) -> str:
    if method == ONE_PASS_GENERATOR:
        return f"GAKer, one pass {_ORIGIN_SUFFIXES['paper']}"
    attack = PER_IMAGE_ATTACKS[method]
    return f"{attack.title} {_ORIGIN_SUFFIXES[attack.origin]}"


def _create_surrogate_choice(context: PanelContext) -> Choice:
    """A combination from the settings is listed too, so that the choice always names the surrogates."""
    request = context.state.request
    surrogates = (*request.models, *filter(None, [request.judge]))
    options = []
    for key, names in SURROGATE_PRESETS.items():
        suffix = " alone (the paper's setting)" if key == "paper" else ""
        options.append(Option(key, " + ".join(map(get_model_title, names)) + suffix, tuple(names) == surrogates))
    if not any(option.is_selected for option in options):
        options.append(Option("", " + ".join(map(get_model_title, surrogates)), True))
    return Choice("The attack may look inside", "surrogates", options, "radios")


def _describe_target_image(context: PanelContext) -> tuple[str, Pending | None]:
    """Return what the first surrogate reads in the target image, from the shown run or else computed on demand."""
    computation = create_target_classification(context.state)
    if not computation:
        return "", None
    view = context.state.view
    top = view.run.record.top("target", computation.model_name) if view else None
    if prediction := top[0] if top else computation.result:
        return (
            f"{get_model_title(computation.model_name)} sees “{prediction.label}”, {prediction.probability:.0%}",
            None,
        )
    return "", None if view or context.task else create_pending(computation, "Reading it")


def _list_target_settings(context: PanelContext) -> list[FormField]:
    request = context.state.request
    if get_method(request) == ONE_PASS_GENERATOR:
        return [_create_eps_slider(context, "Strength ε, out of 255")]
    aim = asdict(request.attack).get("aim")
    is_ceiling = aim in ("shareable", "invisible")
    fields: list[FormField] = [
        _create_eps_slider(context, "Ceiling ε, out of 255" if is_ceiling else "Strength ε, out of 255")
    ]
    if aim:
        fields.append(Choice("Aim", "aim", create_options([(each, each.capitalize()) for each in _AIM_NOTES], [aim])))
    fields.append(Note(_AIM_NOTES[aim] if aim else request.attack.summary))
    fields += _list_tuning_fields(context)
    fields.append(_create_model_checkboxes(context, "Surrogates (white-box)", "surrogate", request.models))
    if aim:
        fields.append(Toggle("Also look inside the vision-language model", "judge", request.judge is not None))
    return fields


def _list_name_fields(context: PanelContext, title: str, name: str, placeholder: str) -> list[FormField]:
    """Return the field of a target name and, if that is not a class, the classes that it may mean."""
    state = context.state
    labels = list(context.backend.get_labels(state.request.models[0]))
    text_field = TextField(title, name, get_target_text(state.request), placeholder, completions=labels)
    if not (unknown := check_target_name(state, context.backend)):
        return [text_field]
    text_models = " and ".join(unknown.text_model_titles)
    if unknown.is_accepted:
        return [text_field, Note(f"Not one of {unknown.model_title}'s classes, so only {text_models} will aim at it.")]
    buttons = [Button(match, "set", name, match) for match in unknown.matches]
    if text_models:
        buttons.append(Button(f"Keep my words, for {text_models} only", "set", "phrase"))
    advice = "Did you mean:" if unknown.matches else "Try another word."
    message = f"“{unknown.name}” is not one of {unknown.model_title}'s classes. {advice}"
    return [text_field, Note(message, buttons, is_warning=True)]


def _list_tuning_fields(context: PanelContext) -> list[FormField]:
    settings = {
        name: "" if value is None else str(value) for name, value in asdict(context.state.request.attack).items()
    }
    fields: list[FormField] = [
        Choice("Effort", "effort", create_options([("live", "Live"), ("best", "Best")], [settings["effort"]])),
        TextField("Seed", "seed", settings["seed"]),
        TextField("Steps", "steps", settings["steps"], "automatic"),
    ]
    if "rounds" in settings and settings["aim"] == "transfer":
        fields.append(TextField("Rounds", "rounds", settings["rounds"], "automatic"))
    return fields


def _create_eps_slider(context: PanelContext, title: str) -> Slider:
    eps = context.state.request.attack.eps
    return Slider(title, "eps", int(eps), 0, max(MAX_PAGE_EPS, int(eps)))


def _create_model_checkboxes(context: PanelContext, title: str, name: str, selected: Sequence[str]) -> Choice:
    titles = context.backend.menu | {each: get_model_title(each) for each in selected}
    return Choice(title, name, create_options(titles.items(), selected), "checkboxes")


def _create_picker(
    title: str, role: str, image: UInt8Image | None, note: str, pending: Pending | None = None
) -> PhotoPicker:
    samples = create_options([(name, name.replace("_", " ")) for name in load_samples()], [get_sample_name(image)])
    url = "" if image is None else display.get_image_url(image, side=display.THUMBNAIL_SIDE)
    return PhotoPicker(title, FileInput("Upload", "pick", role), url, samples, note, pending)


def _create_layer_strip(context: PanelContext, access: float) -> LayerStrip:
    """Until some run has recorded the victim's layers, the strip shows only the fraction.

    Heights are the shown run's alignment on a log scale from 1 to 10,000, or else distinguish the kinds of layer.
    """
    state = context.state
    victim = state.request.models[0]
    records = [view.run.record for view in (*filter(None, [state.view]), *state.history)]
    records += list_benchmarked_examples(victim)
    kinds = next((record.attack.layer_kinds for record in records if record.model == victim), [])
    layer_count = len(kinds) or _PLACEHOLDER_LAYER_COUNT
    visible_count = count_visible_layers(layer_count, access)
    alignment = context.view.run.record.alignment if context.view else []
    if alignment:
        heights = [min(100, round(4 + 24 * math.log10(max(1, value)))) for value in alignment]
    else:
        heights = [_LAYER_HEIGHTS.get(kind, 100) for kind in kinds or [""] * layer_count]
    bars = [
        LayerBar(index < visible_count, heights[index] if index < len(heights) else 8) for index in range(layer_count)
    ]
    text = f"{visible_count} of {layer_count} layers seen" if kinds else f"{access:.0%} of the layers seen"
    return LayerStrip(bars, text, bool(alignment))


def _list_stress_controls(context: PanelContext) -> list[FormField]:
    state = context.session.evaluation_tab
    selection = state.selection
    subjects = [("universal", "The universal run"), ("target", "The any-target run"), ("audit", "A model's worst case")]
    fields: list[FormField] = [
        Choice("What to measure", "subject", create_options(subjects, [selection.subject]), "radios", "stress")
    ]
    if selection.subject == "audit":
        models = create_options(context.backend.menu.items(), [selection.audited])
        fields.append(
            Note("An audit attacks the model afresh: noise, universal patterns and strong per-photo attacks.")
        )
        fields.append(Choice("Model", "audited", models, "menu", "stress"))
    else:
        view = context.session.get_attack_tab(selection.subject).view
        fields.append(Note(f"Now: {format_caption(view.run.record)}" if view else "That tab shows no run yet."))
    own_title = f"{format_count(len(state.photos), 'photo')} of yours"
    title = own_title if state.photos else f"The {len(load_samples())} samples"
    upload = FileInput("Add photos" if state.photos else "Upload photos", "photos", is_multiple=True)
    return [*fields, PhotoSet(title, upload, bool(state.photos or state.skipped), state.skipped)]


def _list_stress_settings(context: PanelContext) -> list[FormField]:
    selection = context.session.evaluation_tab.selection

    def create_checkboxes(title: str, name: str, titles: dict[str, str]) -> Choice:
        return Choice(title, name, create_options(titles.items(), getattr(selection, name)), "checkboxes", "stress")

    if selection.subject == "audit":
        return [create_checkboxes("At ε", "strength", {str(eps): str(eps) for eps in AUDIT_EPS})]
    extras = {"eps": "Sweep ε", "judge": "Vision-language model"}
    if selection.subject == "universal":
        extras["access"] = "Sweep access"
    return [
        create_checkboxes(
            "Defences", "defence", {name: each.title for name, each in DEFENCES.items() if name != "none"}
        ),
        create_checkboxes("Also", "extra", extras),
        create_checkboxes("Transfer to", "model", context.backend.menu),
    ]
