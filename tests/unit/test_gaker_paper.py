"""GAKer's loss, architecture and class selection, as the paper defines them."""

import pytest
import torch
import torch.nn.functional as F

from foolscope.attacks.gaker.one_pass import OnePassArchitecture, OnePassGenerator, ResBlock, compute_gaker_loss
from foolscope.attacks.optim.parameterization import PerturbationParameterization
from foolscope.attacks.optim.target_batch import TargetBatch
from foolscope.models.features import FeatureExtractor
from foolscope.training.class_selection import select_dissimilar_classes


def test_loss_equals_equation_5(model, photos):
    source, adversarial, target = (image[None] / 255 for image in photos[:3])

    def extract_features(images):
        return model.network.body(model.normalize_input(images))

    target_features = extract_features(target)
    expected = 1 - F.cosine_similarity(extract_features(adversarial), target_features)
    expected += 0.5 * (1 - F.cosine_similarity(extract_features(adversarial - source), target_features))
    loss = compute_gaker_loss(FeatureExtractor(model), source, adversarial, target_features)
    assert float(loss) == pytest.approx(float(expected), abs=1e-5)


def test_generator_injects_the_target_at_every_resblock_and_clips_its_output(model, photos):
    torch.manual_seed(0)
    generator = OnePassGenerator(OnePassArchitecture(features=32))
    target_batch = TargetBatch(torch.tensor([0, 1]), None, FeatureExtractor(model)(torch.stack(photos[:2]) / 255))
    normalized_delta = generator(PerturbationParameterization(torch.rand(2, 3, 32, 32), 16), target_batch)
    assert normalized_delta.abs().max() <= 1 + 1e-5
    normalized_delta.square().sum().backward()
    blocks = [module for module in generator.modules() if isinstance(module, ResBlock)]
    assert len(blocks) >= 5
    assert all(block.dmm[0].weight.grad.any() for block in blocks)
    assert generator.unet.ftm[0].weight.grad.any()


@pytest.mark.parametrize("seed", range(4))
def test_greedy_selection_takes_one_class_from_each_cluster(seed):
    centres = torch.eye(3).repeat_interleave(4, 0) + 0.05 * torch.rand(12, 3, generator=torch.manual_seed(0))
    assert {index // 4 for index in select_dissimilar_classes(centres, 3, seed)} == {0, 1, 2}
