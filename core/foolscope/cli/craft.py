"""`foolscope universal` and `foolscope target`."""

from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer

from foolscope.cli.console import (
    FAILED,
    INTERRUPTED,
    MODEL_HELP,
    Device,
    Eps,
    Json,
    Judges,
    Seed,
    create_eps_option,
    print_json,
    print_warning,
    show_progress,
    stop_on_interrupt,
)
from foolscope.constants import (
    DEFAULT_SURROGATES,
    TARGET_EPS,
    UNIVERSAL_EPS,
    Aim,
    Directions,
    Effort,
    Prior,
    Recipe,
    Size,
    UniversalAim,
)
from foolscope.errors import require
from foolscope.utils.paths import reserve_output_path
from foolscope.vlm.sources import validate_judge_sources

if TYPE_CHECKING:
    from foolscope.attacks.base import Attack, AttackInputs
    from foolscope.data.images import Shape, UInt8Image
    from foolscope.runs.model_cache import ModelCache
    from foolscope.runs.schema import Run

Out = Annotated[Path, typer.Option(help="A new directory, or a name ending in .zip.")]
EffortOption = Annotated[Effort, typer.Option(help="live takes seconds; best takes minutes.")]
SizeOption = Annotated[Size, typer.Option(help="full keeps the photo's own shape and resolution.")]
Ask = Annotated[bool, typer.Option("--ask", help="Also ask a vision-language model. --judge implies it.")]
StopAfter = Annotated[int | None, typer.Option(help="End at this step, as a stopped run did.")]
Rescale = Annotated[int | None, create_eps_option("Afterwards, scale the perturbation to this ε.")]


def universal(
    out: Out,
    model: Annotated[str, typer.Option(help=MODEL_HELP)] = "vgg16",
    access: Annotated[float, typer.Option(help="The fraction of the layers that the attacker sees.")] = 1.0,
    recipe: Annotated[Recipe, typer.Option(help="paper is IntriUAP; plus is our extension.")] = "plus",
    effort: EffortOption = "live",
    prior: Annotated[Prior, typer.Option(help="The paper recipe's initial data.")] = "range",
    directions: Annotated[Directions, typer.Option(help="For the paper recipe, random is the control.")] = "singular",
    aim: Annotated[UniversalAim, typer.Option(help="For plus, transfer also fools other models.")] = "strength",
    target: Annotated[str | None, typer.Option(help="For plus, a class that every photo should read as.")] = None,
    steps: Annotated[int | None, typer.Option(help="Instead of the effort's number.")] = None,
    photo: Annotated[Path | None, typer.Option(help="Afterwards, try the result on this photo.")] = None,
    size: SizeOption = "model",
    gallery: Annotated[bool, typer.Option("--gallery", help="Afterwards, score the samples.")] = False,
    ask: Ask = False,
    judges: Judges = None,
    eps: Eps = UNIVERSAL_EPS,
    seed: Seed = 0,
    stop_after: StopAfter = None,
    rescale: Rescale = None,
    device: Device = "auto",
    as_json: Json = False,
) -> None:
    """Craft one perturbation that fools a model on most photos (IntriUAP). Reads no photo."""
    judge_sources = validate_judge_sources(judges) if ask or judges else []
    require(photo or not judge_sources, "--ask and --judge need a --photo to ask about.")
    with reserve_output_path(out):
        from foolscope.attacks.base import AttackInputs
        from foolscope.attacks.universal import UniversalAttack
        from foolscope.runs import scoring
        from foolscope.runs.io import save_run
        from foolscope.runs.model_cache import ModelCache
        from foolscope.utils.devices import choose_device

        attack = UniversalAttack(
            recipe=recipe, effort=effort, access=access, prior=prior, directions=directions, aim=aim, target=target,
            eps=eps, seed=seed, steps=steps, stop_after=stop_after, rescale=rescale,
        )  # fmt: skip
        cache = ModelCache(choose_device(device))
        victim = cache.get_classifier(model)
        image = _load_source(photo, size, victim.shape) if photo else None
        session = _CraftSession(cache, judge_sources, as_json=as_json)
        run = session.record_attack(attack, AttackInputs([victim]))
        try:
            if image is not None:
                run = scoring.add_predictions(scoring.replace_source(run, image), [victim])
                run = scoring.add_distortion_metrics(run, victim)
            if gallery:
                run = scoring.add_sample_predictions(run, victim)
            run = session.ask_judges(run)
        finally:  # a failure or Ctrl-C while scoring must not lose the attack's result
            save_run(run, out)
    session.report_run(run, out)
    session.finish_command(is_batch=False)


def target(
    source: Annotated[Path, typer.Argument(help="A photo, or a directory of them.")],
    out: Out,
    target: Annotated[
        str | None, typer.Argument(help="A photo, a directory to pair in order, or a class name. Baselines need none.")
    ] = None,
    aim: Annotated[Aim | None, typer.Option(help="Default: transfer. The others hide the change.")] = None,
    method: Annotated[str, typer.Option(help="gaker, or a classic baseline: fgsm or pgd.")] = "gaker",
    name: Annotated[str, typer.Option(help="Your own name for a target photo, to aim at and ask about.")] = "",
    size: SizeOption = "model",
    surrogate: Annotated[
        list[str] | None,
        typer.Option(
            help=f"{MODEL_HELP} Default: {', '.join(DEFAULT_SURROGATES)}; "
            f"for a baseline, a hidden aim or --defence, {DEFAULT_SURROGATES[0]}."
        ),
    ] = None,
    effort: EffortOption = "live",
    steps: Annotated[int | None, typer.Option(help="Of refinement; 0 is the generator alone.")] = None,
    rounds: Annotated[int | None, typer.Option(help="Of the generator. Default: its own number.")] = None,
    generator: Annotated[str | None, typer.Option(help="A checkpoint, a training directory, a Hub id or none.")] = None,
    defence: Annotated[str | None, typer.Option(help="Attack through this defence, such as jpeg30.")] = None,
    model: Annotated[list[str] | None, typer.Option(help="Afterwards, also show these models.")] = None,
    see_judge: Annotated[
        bool, typer.Option("--see-judge", help="Use the first --judge as a surrogate; to ask it too, add --ask.")
    ] = False,
    ask: Ask = False,
    judges: Judges = None,
    eps: Eps = TARGET_EPS,
    seed: Seed = 0,
    stop_after: StopAfter = None,
    rescale: Rescale = None,
    device: Device = "auto",
    as_json: Json = False,
) -> None:
    """Make a source photo read as a target (a GAKer generator, then our refinement)."""
    judge_sources = validate_judge_sources(judges)
    surrogate_judge = judge_sources[0] if see_judge else None
    asked_sources = [source for source in judge_sources if ask or (judges and source != surrogate_judge)]
    is_batch = source.is_dir()
    require(not is_batch or out.suffix.lower() != ".zip", f"{out}: several runs need a directory, not a ZIP.")
    with reserve_output_path(out, resumable=is_batch):
        from foolscope.attacks.base import Target
        from foolscope.data.class_names import find_class_index
        from foolscope.data.images import load_photo
        from foolscope.runs.batch import BatchEntry, parse_target, plan_pairs
        from foolscope.runs.io import save_run
        from foolscope.runs.model_cache import ModelCache
        from foolscope.runs.request import AttackRequest
        from foolscope.runs.scoring import add_distortion_metrics, add_predictions, refresh_predictions
        from foolscope.utils.devices import choose_device
        from foolscope.vlm.prompts import validate_text

        attack = _create_per_image_attack(
            method, eps=eps, seed=seed, effort=effort, aim=aim, rounds=rounds, steps=steps, stop_after=stop_after,
            rescale=rescale, defence=defence,
        )  # fmt: skip
        aims_to_transfer = attack.kind == "target" and aim in (None, "transfer") and not defence
        surrogate_names = surrogate or (DEFAULT_SURROGATES if aims_to_transfer else DEFAULT_SURROGATES[:1])
        cache = ModelCache(choose_device(device))

        def is_class_name(text: str) -> bool:
            surrogates = map(cache.get_classifier, surrogate_names)
            return any(find_class_index(text, classifier.labels) is not None for classifier in surrogates)

        pairs = plan_pairs(source, parse_target(target, source, is_class_name), out, print_warning)
        surrogates = [cache.get_classifier(surrogate_name) for surrogate_name in surrogate_names]
        other_models = [cache.get_classifier(other) for other in model or () if other not in surrogate_names]
        session = _CraftSession(cache, asked_sources, as_json=as_json)
        for pair in pairs:
            target_image = load_photo(pair.target, size=surrogates[0].shape) if isinstance(pair.target, Path) else None
            target_name = validate_text(pair.target if isinstance(pair.target, str) else name)
            has_image = target_image is not None
            inputs = AttackRequest(
                attack,
                surrogate_names,
                _load_source(pair.source, size, surrogates[0].shape),
                Target(target_image, target_name, name_is_caption=has_image) if has_image or target_name else None,
                generator,
                surrogate_judge,
            ).load_inputs(cache)
            entry = BatchEntry(pair.destination, attack, inputs) if is_batch else None
            finished_run = entry.load_finished_run() if entry else None
            run = finished_run or add_predictions(session.record_attack(attack, inputs), surrogates)
            try:
                run = refresh_predictions(run, other_models)
                if not run.record.visibility:
                    victim = next(classifier for classifier in surrogates if classifier.name == run.record.model)
                    run = add_distortion_metrics(run, victim)
                run = session.ask_judges(run)
            finally:  # a failure or Ctrl-C while scoring must not lose the attack's result
                if entry is None:
                    save_run(run, pair.destination)
                elif finished_run:
                    entry.update_record(run)
                else:
                    entry.save_run(run, interrupted=session.interrupted and not run.record.complete)
            session.report_run(run, pair.destination)
            if session.interrupted:
                break
    session.finish_command(is_batch=is_batch)


def _create_per_image_attack(method: str, **settings: Any) -> "Attack":
    """Return the attack that `--method` names, with those of `settings` that are not None."""
    from foolscope.attacks.registry import PER_IMAGE_ATTACKS, create_attack

    kind = "target" if method == "gaker" else method
    method_names = ", ".join(PER_IMAGE_ATTACKS).replace("target", "gaker")
    require(kind in PER_IMAGE_ATTACKS, f"{method}: unknown method. Use {method_names}.")
    return create_attack(kind, {name: value for name, value in settings.items() if value is not None})


def _load_source(path: Path, size: Size, shape: "Shape") -> "UInt8Image":
    from foolscope.data.images import FULL_MEGAPIXELS, load_photo, read_megapixels

    if size == "full" and read_megapixels(path) > FULL_MEGAPIXELS:
        print_warning(f"{path}: scaled down to {FULL_MEGAPIXELS} megapixels.")
    return load_photo(path, size="full" if size == "full" else shape)


class _CraftSession:
    """The progress display, judges, output and exit code that the runs of one command share."""

    def __init__(self, cache: "ModelCache", judge_sources: Sequence[str], *, as_json: bool) -> None:
        from foolscope.runs.loading import load_judges

        self.interrupted = False
        self._as_json = as_json
        self._summaries: list[dict[str, Any]] = []
        self._has_failed_judge = False
        self._judges, error_messages = load_judges(cache, judge_sources)
        self._report_judge_errors(error_messages)

    def record_attack(self, attack: "Attack", inputs: "AttackInputs") -> "Run":
        """Run `attack`. A signal ends it early with the result so far, and sets `interrupted`."""
        from foolscope.runs.recorder import record_attack

        with stop_on_interrupt() as stop_event:
            for progress in show_progress(record_attack(attack, inputs), lambda progress: progress.step):
                run = progress.run
                if stop_event.is_set():
                    break
        self.interrupted = stop_event.is_set()
        if run is None:
            print_warning("Stopped before there was a result.")
            raise typer.Exit(INTERRUPTED)
        return run

    def ask_judges(self, run: "Run") -> "Run":
        """Add the answers that `run` lacks. A judge that fails is reported once, and not asked again."""
        from foolscope.runs.vqa import ask_judges

        for judge in list(self._judges):
            stored_result = run.record.get_vqa_result(judge.name)
            if self.interrupted or (stored_result and stored_result.weights == judge.weights):
                continue
            with stop_on_interrupt() as stop_event:  # SIGTERM would otherwise end the process before the run is saved
                run, error_messages = ask_judges(run, [judge])
            self.interrupted = stop_event.is_set()
            if error_messages:
                self._judges.remove(judge)
                self._report_judge_errors(error_messages)
        return run

    def report_run(self, run: "Run", path: Path) -> None:
        """Print the results of the run saved at `path`, or keep them for the JSON output."""
        from foolscope.reporting.formatting import format_run_summary
        from foolscope.runs.naming import format_caption

        record = run.record
        if self._as_json:
            self._summaries.append({"out": str(path)} | record.model_dump(mode="json", exclude={"curve"}))
            return
        print(f"{path}: {format_caption(record)} · {record.seconds:.1f} s on {record.device}")
        for line in format_run_summary(record):
            print(f"  {line}")

    def finish_command(self, *, is_batch: bool) -> None:
        """Print the JSON output, and exit with an error code after a signal or a failed judge."""
        if self._as_json:
            print_json(self._summaries if is_batch else self._summaries[0])
        if self.interrupted:
            raise typer.Exit(INTERRUPTED)
        if self._has_failed_judge:
            raise typer.Exit(FAILED)

    def _report_judge_errors(self, error_messages: Sequence[str]) -> None:
        for message in error_messages:
            self._has_failed_judge = True
            print_warning(f"foolscope: {message}")
