"""Define an attack and a defence, and compare them with the built-in ones: `python examples/custom_attack.py`."""

from dataclasses import dataclass
from pathlib import Path

import torch
import torch.nn.functional as F
from torch.utils.data import DataLoader, TensorDataset

import foolscope


@dataclass(frozen=True, kw_only=True)
class MIFGSM(foolscope.Attack):
    """Iterative FGSM with momentum (Dong et al., 2018)."""

    steps: int = 5
    decay: float = 1.0

    def perturb(self, model, images, classes, targeted):
        adversarial = images.clone()
        momentum = torch.zeros_like(images)
        for _ in range(self.steps):
            adversarial.requires_grad_()
            loss = F.cross_entropy(model(adversarial), classes)
            (gradient,) = torch.autograd.grad(-loss if targeted else loss, adversarial)
            momentum = self.decay * momentum + F.normalize(gradient, p=1, dim=(1, 2, 3))
            adversarial = (adversarial.detach() + self.radius / self.steps * momentum.sign()).clamp(0, 1)
        return adversarial


def box_blur(images):
    """A defence is any function from a float batch in [0, 1] to another."""
    return F.avg_pool2d(images, 3, stride=1, padding=1, count_include_pad=False)


model = foolscope.load_classifier("resnet50")
paths = sorted((Path(__file__).parents[1] / "assets" / "samples").glob("*.png"))[:6]
images = torch.stack([foolscope.load_photo(path) for path in paths]).to(model.device) / 255
labels = model(images).argmax(1)

adversarial = MIFGSM(eps=8 / 255)(model, images, labels)
print(f"MIFGSM changed {int((model(adversarial).argmax(1) != labels).sum())} of {len(labels)} predictions.")

loader = DataLoader(TensorDataset(images, labels), batch_size=3)
attacks = [MIFGSM(eps=8 / 255), foolscope.PGD(eps=8 / 255, steps=5), foolscope.FGSM(eps=8 / 255)]
table = foolscope.measure(attacks, [model], loader, defences=["jpeg30", box_blur])
print(table)
