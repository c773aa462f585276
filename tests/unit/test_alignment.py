"""IntriUAP's Eq. 5 and Algorithm 1 against a float64 computation on dense matrices."""

import pytest
import torch
import torch.nn.functional as F
from torch import nn

from foolscope import Classifier, UniversalAttack
from foolscope.attacks.base import AttackInputs
from foolscope.attacks.intriuap import paper
from foolscope.attacks.intriuap.singular import SingularPair

SIDE = 8
MEAN = (0.5, 0.4, 0.3)
STD = (0.2, 0.25, 0.3)
EPS = 10


class ResidualNetwork(nn.Module):
    def __init__(self, residual):
        super().__init__()
        self.residual = residual
        self.stem = nn.Conv2d(3, 4, 3, stride=2, padding=1)
        self.branch = nn.Conv2d(4, 4, 3, padding=1)
        self.head = nn.Linear(4 * (SIDE // 2) ** 2, 3)

    def forward(self, images):
        features = self.stem(images).relu()
        branch = self.branch(features)
        return self.head((branch + features if self.residual else branch).relu().flatten(1))


def build_dense_operator(module, input_shape):
    """Return the float64 matrix and bias of an affine module."""
    basis = torch.eye(torch.Size(input_shape).numel()).view(-1, *input_shape[1:])
    bias = module(torch.zeros(input_shape)).flatten().double()
    return (module(basis).flatten(1).double() - bias).T, bias


class DenseReference:
    """The same network as explicit matrices, with singular vectors from a full SVD."""

    def __init__(self, network):
        half = SIDE // 2
        self.residual = network.residual
        self.operators = [
            build_dense_operator(network.stem, (1, 3, SIDE, SIDE)),
            build_dense_operator(network.branch, (1, 4, half, half)),
            build_dense_operator(network.head, (1, 4 * half**2)),
        ]
        self.vectors = [torch.linalg.svd(matrix).Vh[0] for matrix, _ in self.operators]

    def compute_layer_inputs(self, image):
        (stem, stem_bias), (branch, branch_bias), _ = self.operators
        first = ((image.double() - torch.tensor(MEAN).view(3, 1, 1)) / torch.tensor(STD).view(3, 1, 1)).flatten()
        second = F.relu(stem @ first + stem_bias)
        third = F.relu(branch @ second + branch_bias + (second if self.residual else 0))
        return first, second, third

    def compute_alignment(self, image, delta):
        clean_inputs = self.compute_layer_inputs(image)
        perturbed_inputs = self.compute_layer_inputs((image + delta).clamp(0, 1))
        terms = zip(perturbed_inputs, clean_inputs, self.vectors, strict=True)
        return torch.stack([torch.dot(perturbed - clean, vector).abs() for perturbed, clean, vector in terms])


@pytest.fixture
def prior_images(monkeypatch):
    """Two fixed priors that span [0, 1], so that clamping matters."""
    images = torch.rand(2, 3, SIDE, SIDE, generator=torch.Generator().manual_seed(1))
    monkeypatch.setattr(paper, "generate_prior", lambda *_: images)
    monkeypatch.setenv("FOOLSCOPE_FLOAT32", "1")
    return images


def create_model_and_reference(residual):
    torch.manual_seed(0)
    network = ResidualNetwork(residual).requires_grad_(False)
    return Classifier.from_module(network, labels="abc", size=SIDE, mean=MEAN, std=STD), DenseReference(network)


def collect_crafting_events(model, **settings):
    events = UniversalAttack(recipe="paper", eps=EPS, **settings).run(AttackInputs([model]))
    return [event for event in events if event.perturbation is not None]


@pytest.mark.parametrize(("access", "layer_count"), [(1, 3), (0.7, 2)])
def test_score_equals_eq_5_with_exact_singular_vectors(prior_images, access, layer_count):
    model, reference = create_model_and_reference(residual=False)
    events = collect_crafting_events(model, steps=100, access=access)
    for step in (1, 2):  # the learning rate is far above ε, so these perturbations are nearly unaffected by rounding
        delta = events[step - 1].perturbation.values / 255
        expected = reference.compute_alignment(prior_images[step % 2], delta)[:layer_count]
        assert len(events[step].alignment) == layer_count
        assert float(events[step].score) == pytest.approx(float(expected.sum()), rel=0.03)


@pytest.mark.parametrize("residual", [False, True])
def test_steps_equal_torch_adam_with_step_decay(prior_images, monkeypatch, residual):
    model, reference = create_model_and_reference(residual)
    vectors = dict(zip(("stem", "branch", "head"), reference.vectors, strict=True))
    monkeypatch.setattr(
        paper,
        "get_top_singular_pair",
        lambda layer: SingularPair(1, vectors[layer.name].float().view(layer.input_shape)),
    )
    step_count = 40
    bound = EPS / 255
    delta = torch.empty(3, SIDE, SIDE).uniform_(-1, 1, generator=torch.Generator().manual_seed(0)).double() * bound
    optimizer = torch.optim.Adam([delta.requires_grad_()], lr=0.8)
    scheduler = torch.optim.lr_scheduler.StepLR(optimizer, step_size=step_count // 10, gamma=0.7)
    events = collect_crafting_events(model, steps=step_count)
    assert len(events) == step_count
    for step, event in enumerate(events):
        image = prior_images[step % 2]
        alignment = reference.compute_alignment(image, delta)
        assert event.alignment.tolist() == pytest.approx(alignment.tolist(), abs=2e-3)
        loss = -alignment.sum()
        if residual:
            loss = 0.1 * loss - reference.compute_layer_inputs((image + delta).clamp(0, 1))[1].norm().log()
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
        scheduler.step()
        delta.data.clamp_(-bound, bound)
        assert (event.perturbation.values - delta * 255).abs().max() <= 0.6


@pytest.mark.parametrize(("norm", "initial_rate"), [(nn.Identity(), 0.8), (nn.BatchNorm2d(2), 0.5)])
def test_best_effort_follows_authors_learning_rates(prior_images, monkeypatch, norm, initial_rate):
    learning_rates = []
    monkeypatch.setattr(paper.BoundedAdam, "step", lambda _, gradient, rate: learning_rates.append(rate * EPS / 255))
    network = nn.Sequential(nn.Conv2d(3, 2, SIDE - 1), norm, nn.Flatten(), nn.Linear(8, 3))
    collect_crafting_events(Classifier.from_module(network, labels="abc", size=SIDE), effort="best")
    assert learning_rates == pytest.approx([initial_rate * 0.7 ** (step // 100) for step in range(2000)])
