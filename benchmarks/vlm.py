"""The judges on clean photos: their cost, their accuracy, and whether two of them agree.

python benchmarks/vlm.py speed [--judge NAME] [--quick]
python benchmarks/vlm.py nouns --photos PHOTOS [--judge NAME] [-n N]
python benchmarks/vlm.py agreement --judge NAME --judge URL [-n N]
"""

import argparse
import random
from functools import partial
from pathlib import Path
from statistics import fmean, median

from common import list_shuffled_images, measure_pass_seconds, time_call

from foolscope import load_classifier, load_judge, load_photo
from foolscope.criteria import is_affirmative
from foolscope.data.class_names import get_imagenet_labels, require_class_index
from foolscope.data.images import UInt8Image
from foolscope.data.samples import load_samples
from foolscope.vlm.base import VisionLanguageModel
from foolscope.vlm.nouns import Label, choose_question_nouns
from foolscope.vlm.prompts import build_questions
from foolscope.vlm.sources import validate_judge_sources

CLASS_COUNT = 1000


def ask_about(judge: VisionLanguageModel, image: UInt8Image, *phrases: str) -> list[float]:
    """Return P(yes) for the default question about each phrase."""
    return judge.p_yes(image, [build_questions(phrase)[0] for phrase in phrases])


def measure_speed(judge: VisionLanguageModel, image_count: int) -> dict[str, float]:
    """Return the median cost, in ResNet-50 passes, of three answers and of the sentence about a new image."""
    warmup_image, *images = list(load_samples().values())[: image_count + 1]
    ask_about(judge, warmup_image, "dog", "koala", "fire engine")
    classifier = load_classifier("resnet50")
    answer_passes = []
    sentence_passes = []
    for image in images:
        unit_seconds = measure_pass_seconds(classifier)
        answer_passes.append(
            time_call(partial(ask_about, judge, image, "dog", "koala", "fire engine"))[1] / unit_seconds
        )
        sentence_passes.append(time_call(partial(judge.describe, image))[1] / unit_seconds)
    return {"n": len(images), "answers": median(answer_passes), "sentence": median(sentence_passes)}


def count_affirmed_classes(judge: VisionLanguageModel, paths: list[Path]) -> dict[str, int]:
    """Count yes answers for the true class and a random other one, by ImageNet's label and by its plain noun."""
    labels = get_imagenet_labels()
    rng = random.Random(0)
    counts = dict.fromkeys(("true label", "other label", "true noun", "other noun"), 0)
    for path in paths:
        true_id = require_class_index(path.parent.name, labels, "ImageNet")
        other_id = (true_id + rng.randrange(1, CLASS_COUNT)) % CLASS_COUNT
        nouns = choose_question_nouns(Label(labels[true_id], true_id), Label(labels[other_id], other_id))
        probabilities = ask_about(judge, load_photo(path), labels[true_id], labels[other_id], *nouns)
        for key, p_yes in zip(counts, probabilities, strict=True):
            counts[key] += is_affirmative(p_yes)
    return {"n": len(paths)} | counts


def measure_agreement(judges: list[VisionLanguageModel], image_count: int) -> dict[str, float]:
    """Ask two judges whether each sample shows its own subject, the next sample's, and a fire engine."""
    samples = load_samples()
    names = list(samples)
    pairs: list[tuple[float, ...]] = []
    for name, next_name in zip(names[:image_count], [*names[1:], names[0]], strict=False):
        pairs += zip(
            *(ask_about(judge, samples[name], name, next_name, "fire engine") for judge in judges), strict=True
        )
    differences = [abs(first - second) for first, second in pairs]
    return {
        "n": len(pairs),
        "same answer": sum(is_affirmative(first) == is_affirmative(second) for first, second in pairs),
        "mean difference": fmean(differences),
        "largest difference": max(differences),
    }


def main() -> None:
    """Run the case that the command line names."""
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("case", choices=["speed", "nouns", "agreement"])
    parser.add_argument("--judge", action="append")
    parser.add_argument("--photos", type=Path, help="one subdirectory for each ImageNet synset")
    parser.add_argument("-n", type=int, default=19, help="the number of photos")
    parser.add_argument("--quick", dest="n", action="store_const", const=3, help="the same as -n 3")
    arguments = parser.parse_args()
    sources = validate_judge_sources(arguments.judge)
    if arguments.case == "agreement" and len(sources) != 2:
        parser.error("agreement needs --judge twice")
    if arguments.case == "nouns" and not arguments.photos:
        parser.error("nouns needs --photos")
    judges = [load_judge(source) for source in sources]
    if arguments.case == "agreement":
        print(measure_agreement(judges, arguments.n))
        return
    for judge in judges:
        if arguments.case == "speed":
            print(judge.title, measure_speed(judge, arguments.n))
        else:
            print(judge.title, count_affirmed_classes(judge, list_shuffled_images(arguments.photos)[: arguments.n]))


if __name__ == "__main__":
    main()
