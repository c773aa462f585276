import itertools

import pytest
import torch

from foolscope.criteria import Outcome, get_label_outcome, is_adversarial, is_eligible


def test_untargeted_success_is_any_other_class():
    assert is_adversarial(torch.tensor([0, 1, 2]), torch.tensor([0, 0, 1])).tolist() == [False, True, True]


def test_targeted_success_excludes_images_already_of_the_target_class():
    predicted = torch.tensor([2, 2, 1])
    reference = torch.tensor([0, 2, 0])
    assert is_adversarial(predicted, reference, 2).tolist() == [True, False, False]
    assert is_adversarial(predicted, target=2).tolist() == [True, True, False]
    assert is_eligible(reference, 2).tolist() == [True, False, True]
    assert is_eligible(reference).all()


def test_reference_or_target_is_required():
    with pytest.raises(ValueError, match="reference or target"):
        is_adversarial(torch.tensor([0]))


def test_labels_and_indices_agree():
    labels = "abc"
    for predicted, reference, target in itertools.product(range(3), range(3), [None, 0, 1, 2]):
        outcome = get_label_outcome(labels[predicted], labels[reference], [] if target is None else [labels[target]])
        assert outcome.success == bool(is_adversarial(torch.tensor(predicted), reference, target))


def test_change_between_two_names_of_the_target_is_no_success():
    assert get_label_outcome("koala", "a koala", {"koala", "a koala"}) is Outcome.ALREADY_TARGET
