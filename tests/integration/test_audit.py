"""The audit adapts to masked gradients, fails closed, and reports what it did."""

import json
import math
import shutil
import sys
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path

import pytest
import torch
import torch.nn.functional as F
from pattern_data import (
    Pipeline,
    count_correct,
    create_images,
    run_reference_pgd,
    save_images,
    train_network,
    wrap_module,
)
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

from foolscope import PGD, Attack, AuditAttack, Classifier, FoolscopeError, UniversalAttack, audit, save_report
from foolscope.cli import main
from foolscope.evaluation.audit.api import AuditJob
from foolscope.evaluation.audit.auditor import AuditOptions
from foolscope.transforms import resolve_defence
from foolscope.utils.paths import get_cache_directory

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")
IMAGES, LABELS = create_images(24)
DATA = (IMAGES, LABELS)
CLASS_NAMES = ["abcd"[label] for label in LABELS]


@pytest.fixture(autouse=True)
def shorten_universal_attacks(monkeypatch):
    monkeypatch.setattr("foolscope.evaluation.audit.auditor.UniversalAttack", partial(UniversalAttack, steps=2))


@pytest.fixture
def directory(tmp_path):
    return save_images(tmp_path / "photos", IMAGES, CLASS_NAMES)


@pytest.fixture
def run_command(tmp_path, monkeypatch, capsys):
    """Runs `foolscope audit` on a factory of this module, and returns the exit code, stdout and stderr."""
    monkeypatch.chdir(tmp_path)

    def run_audit(factory, *arguments):
        monkeypatch.setattr(sys, "argv", ["foolscope", "audit", f"{__name__}:{factory.__name__}", *map(str, arguments)])
        with pytest.raises(SystemExit) as exit_info:
            main()
        return exit_info.value.code or 0, *capsys.readouterr()

    return run_audit


def create_plain_model():
    return train_network()


def create_rounding_model():
    return Pipeline(lambda images, network: network((images * 31).round() / 31), train_network())


def create_hard_label_model():
    return lambda images: F.one_hot(train_network()(images).argmax(1), 4).float()


def create_fragile_model():
    def amplify_detail(images, network):
        return network(images + 3 * (images - F.avg_pool2d(images, 2).repeat_interleave(2, 2).repeat_interleave(2, 3)))

    return Pipeline(amplify_detail, train_network())


def quantize_steeply(images):
    levels = (images * 31).floor()
    return (levels + torch.sigmoid(200 * (images * 31 - levels - 0.5))) / 31


def keep_top_activations(images, network):
    activations = network[:2](images)
    thresholds = activations.flatten(1).topk(600).values[:, -1, None, None, None]
    return network[3:](activations * (activations >= thresholds))


def round_in_numpy(images):
    return torch.from_numpy((images.numpy() * 31).round() / 31)


MASKED_MODELS = {
    "rounding": create_rounding_model,
    "steep quantizer": lambda: Pipeline(lambda images, network: network(quantize_steeply(images)), train_network()),
    "NumPy": lambda: Pipeline(lambda images, network: network(round_in_numpy(images)), train_network()),
    "saturated": lambda: Pipeline(lambda x, network: ((100 * network(x)).softmax(1) + 1e-12).log(), train_network()),
    "k-winners": lambda: Pipeline(keep_top_activations, train_network()),
    "quantized": lambda: torch.ao.quantization.quantize_dynamic(train_network(), {nn.Linear}),
}


def test_rows_cover_every_attack_and_eps():
    findings = audit(wrap_module(train_network()), DATA, [4, 1])
    attacks = [("noise", None), ("universal", 1), ("universal", 0.25), ("per-photo", None)]
    expected = [("clean", None, 0), *((*attack, eps) for eps in (1, 4) for attack in attacks)]
    assert [(row.attack, row.access, row.eps) for row in findings.rows] == expected
    assert [findings.rows[index].correct for index in (0, 4, 5, 8)] == [24, 24, 24, 0]
    assert (findings.status, findings.warnings, findings.attack_counts) == ("conclusive", [], {"gradient": 24})


@pytest.mark.parametrize("name", MASKED_MODELS)
def test_masked_model_is_no_more_robust_than_under_transferred_pgd(name):
    module = MASKED_MODELS[name]()
    upper_bound = count_correct(module, run_reference_pgd(train_network(), IMAGES, LABELS, 2), LABELS)
    findings = audit(wrap_module(module), DATA, [2])
    assert findings.worst.correct <= upper_bound < 12
    assert "masked" in findings.diagnosis
    assert sum(findings.attack_counts.values()) == findings.rows[0].correct - findings.worst.correct


def test_function_without_gradients_is_broken_by_queries():
    findings = audit(lambda images: train_network()(images).detach().numpy(), (IMAGES[:6], LABELS[:6]), [3])
    assert (findings.worst.correct, findings.status) == (0, "conclusive")
    assert set(findings.attack_counts) <= {"square", "coordinate search"}


def test_black_box_median_eps_is_near_white_box_one():
    data = (IMAGES[:2], LABELS[:2])
    black_box = audit(lambda images: train_network()(images).detach(), data, [1], queries=4000)
    assert black_box.median_eps == pytest.approx(audit(train_network(), data, [1]).median_eps, rel=0.3)


def test_exhausted_query_budget_is_inconclusive():
    model = wrap_module(lambda images: train_network()(images).detach())
    findings = audit(model, (IMAGES[:6], LABELS[:6]), [2], queries=100)
    assert (findings.worst.correct, findings.status) == (6, "inconclusive")
    assisted = audit(model, (IMAGES[:6], LABELS[:6]), [3], queries=100, surrogates=[wrap_module(train_network())])
    assert assisted.attack_counts == {"transfer from custom": 6}


def test_random_model_is_scored_by_expectation():
    module = Pipeline(lambda images, network: network(images + 0.1 * torch.randn_like(images)), train_network())
    attacked = run_reference_pgd(train_network(), IMAGES, LABELS, 1)
    torch.manual_seed(0)
    expected = sum(count_correct(module, attacked, LABELS) for _ in range(50)) / 50
    findings = audit(wrap_module(module), DATA, [1])
    assert expected - 2 < findings.worst.correct < expected + 0.7
    assert findings.status == "conclusive"
    assert "random" in findings.warnings[0]


def test_random_defence_is_attacked_conclusively():
    findings = audit(train_network(), (IMAGES[:4], LABELS[:4]), [1], defence="noise8")
    assert findings.status == "conclusive"
    assert findings.worst.correct > 3
    assert "random" in findings.diagnosis


def test_median_eps_and_curve_match_linear_model():
    """For a linear model, the breaking ε is the margin divided by the L1 norm of the weights."""
    torch.manual_seed(0)
    network = nn.Sequential(nn.Flatten(), nn.Linear(3072, 2))
    logits = network(IMAGES).detach()
    expected = 255 * logits.diff().abs().flatten() / network[1].weight.detach().diff(dim=0).abs().sum()
    findings = audit(network, (IMAGES, logits.argmax(1)), [4])
    actual = torch.tensor([sample.breaking_eps for sample in findings.samples])
    assert ((actual >= expected * 0.999) & (actual < expected * 1.1)).all()
    assert findings.median_eps == pytest.approx(float(expected.quantile(0.5)), rel=0.1)
    assert (findings.curve[0], findings.curve[-1][1]) == ((0, 1), 0)


def test_every_label_of_multi_label_model_is_scored():
    """The first label is always on, so the top class never changes."""
    network = train_network(multi_label=True)
    module = Pipeline(lambda images, inner: F.pad(inner(images), (1, 0), value=100).sigmoid(), network)
    labels = F.pad(F.one_hot(LABELS), (1, 0), value=1)
    findings = audit(wrap_module(module, "xabcd"), (IMAGES, labels), [4])
    assert findings.rows[0].correct >= 22
    assert (findings.worst.correct, findings.samples[1].truth) == (0, "x + b")


@dataclass(frozen=True, kw_only=True)
class OneStep(Attack):
    def perturb(self, model, images, classes, targeted):
        loss = F.cross_entropy(model(images.requires_grad_()), classes)
        return images + self.radius * torch.autograd.grad(loss, images)[0].sign()


@pytest.mark.parametrize("defence", ["bits5", lambda images: round_in_numpy(images)], ids=["name", "function"])
def test_data_loader_defence_and_users_attack_share_one_table(defence):
    loader = DataLoader(TensorDataset(IMAGES, LABELS), batch_size=5)
    findings = audit(train_network(), loader, 4 / 255, defence=defence, attacks=[OneStep(), PGD(steps=3)])
    correct = findings.to_dataframe().set_index("attack")["correct"]
    assert correct["per-photo"] == 0 <= correct["OneStep"] < 12 < correct["noise"] <= correct["clean"]
    assert "<td>OneStep</td>" in findings._repr_html_()
    assert "PGD" in str(findings)


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
def test_audit_attack_is_callable_and_leaves_module_unchanged(dtype):
    jpeg = resolve_defence("jpeg95")

    def classify_jpeg(images, network):
        return network(jpeg.apply((images * 255).round().byte()).to(images.dtype) / 255)

    module = Pipeline(classify_jpeg, wrap_module(train_network()).network.to(dtype)).train()
    images = IMAGES[:8].to(dtype)
    adversarial = AuditAttack(eps=4 / 255)(module, images, LABELS[:8])
    assert module.training
    assert adversarial.dtype == dtype
    assert (adversarial - images).abs().max() < 4.001 / 255
    assert count_correct(module.eval(), adversarial, LABELS[:8]) == 0


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        ({"eps": []}, "eps must"),
        ({"attacks": [UniversalAttack()]}, "attacks must"),
        ({"data": (IMAGES, LABELS + 1)}, "set first_index=1"),
        ({"data": (IMAGES * 255, LABELS)}, r"in \[0, 1\]"),
        ({"data": []}, "holds no images"),
    ],
)
def test_bad_argument_is_named(arguments, cause):
    with pytest.raises(FoolscopeError, match=cause):
        audit(train_network(), **{"data": DATA, "eps": [1]} | arguments)


def test_documented_example_runs():
    text = (Path(__file__).parents[2] / "docs/audit.md").read_text("utf-8")
    namespace = {}
    torch.manual_seed(0)
    exec(text.split("```python\n")[1].split("```")[0], namespace)
    assert namespace["findings"].worst.correct == 0


def test_gate_fails_on_masked_model_and_every_file_says_why(run_command, directory, tmp_path):
    code, output, _ = run_command(create_rounding_model, directory, "--eps", 2, "--fail-below", 0.9, "--json")
    assert (code, json.loads(output)[-1]["status"]) == (3, "conclusive")
    assert "masked" in json.loads(output)[-1]["diagnosis"]
    arguments = ("--eps", 4, "--fail-below", 0.1, "--out", tmp_path / "report", "--json")
    code, output, _ = run_command(create_hard_label_model, directory, *arguments)
    assert code == 3
    names = ("results.json", "results.csv", "report.json", "report.html")
    for text in (output, *((tmp_path / "report" / name).read_text("utf-8") for name in names)):
        assert "inconclusive" in text
        assert "No attack could properly test 24" in text
        assert str(tmp_path) not in text


def test_gate_passes_only_with_matched_labels_or_explicit_consistency(run_command, directory, tmp_path):
    gate = ("--eps", 1, "--fail-below", 0.9)
    assert run_command(create_plain_model, directory, *gate)[0] == 0
    flat_directory = save_images(tmp_path / "flat", IMAGES, [""] * len(IMAGES))
    code, _, errors = run_command(create_plain_model, flat_directory, *gate)
    assert code == 3
    assert "No photo has a label" in errors
    code, output, _ = run_command(create_plain_model, flat_directory, *gate, "--unlabelled")
    assert code == 0
    assert "100.0% consistency" in output
    assert "right on" not in output


def test_misspelt_directory_is_named_and_inconclusive(directory):
    (directory / "b").rename(directory / "bb")
    findings = audit(wrap_module(train_network()), directory, [1])
    assert findings.find_gate_failures(fail_below=0.5) == ["The audit is inconclusive."]
    assert "name none of its classes: bb." in findings.inconclusive_reasons[0]


def test_labels_counted_from_one_are_named(directory, tmp_path):
    rows = [f"p{index}.png,{label + 1}" for index, label in enumerate(LABELS.tolist())]
    (tmp_path / "labels.csv").write_text("\n".join(rows))
    run_audit = partial(audit, wrap_module(train_network()), directory, [1], labels=tmp_path / "labels.csv")
    assert ["counted from 1" in reason for reason in run_audit().inconclusive_reasons] == [True, True]
    findings = run_audit(first_index=1)
    assert (findings.rows[0].correct, findings.status) == (24, "conclusive")


def test_baseline_gates_on_paired_regression(run_command, directory, tmp_path):
    run_command(create_plain_model, directory, "--eps", 1, "--out", "base")
    gate = ("--eps", 1, "--baseline", "base/report.json", "--max-regression", 0)
    assert run_command(create_plain_model, directory, *gate)[0] == 0
    code, _, errors = run_command(create_fragile_model, directory, *gate, "--out", "new")
    assert code == 3
    assert "Regression in breaking ε" in errors
    clean, attacked, _ = json.loads((tmp_path / "new/report.json").read_text())["comparisons"]
    assert clean["low"] < 0 < clean["high"]
    lost = round(-24 * attacked["difference"])
    radius = 1.96 * math.sqrt(lost + 1 - lost**2 / 26) / 26
    assert attacked["high"] == pytest.approx(-lost / 26 + radius, abs=1e-3)
    (directory / "a/p0.png").unlink()
    code, _, errors = run_command(create_plain_model, directory, *gate)
    assert code == 3
    assert "audited on other images" in errors


def test_interrupted_audit_resumes_without_caching_images(directory, monkeypatch):
    monkeypatch.setattr(Classifier, "batch_size", 2)
    monkeypatch.setattr("foolscope.evaluation.audit.auditor.MAX_EXAMPLES", 2)
    model = wrap_module(train_network())
    next(event for event in AuditJob(model, directory, [4], AuditOptions()).iterate_events() if event.done == 16)
    assert not any(b"image/png" in path.read_bytes() for path in get_cache_directory().rglob("*.jsonl"))
    same_weights = replace(wrap_module(create_rounding_model()), weights=model.weights)
    assert next(AuditJob(same_weights, directory, [4], AuditOptions()).iterate_events()).phase.startswith("Universal")

    job = AuditJob(model, directory, [4], AuditOptions())
    assert {(event.phase, event.total) for event in job.iterate_events()} == {("Attacking", 8 + 2)}
    assert (job.findings.rows[0].correct, job.findings.worst.correct, len(job.findings.failures)) == (24, 0, 2)
    job.discard_resume_state()
    assert not any(get_cache_directory().glob("audits/*/*.jsonl"))


def test_report_is_self_contained_and_escapes_text(directory, tmp_path):
    (directory / "a" / "<b>.jpg").write_text("no image")
    shutil.copy(directory / "a/p0.png", directory / "a/=1+1.png")
    model = wrap_module(train_network(), name="<script>")
    findings = audit(model, directory, [4])
    save_report(findings, tmp_path / "out")
    html = (tmp_path / "out/report.html").read_text("utf-8")
    assert not any(text in html for text in ("<script>", "://", str(tmp_path)))
    for text in ("&lt;script&gt; is right on", "a/&lt;b&gt;.jpg: not a photo", model.weights, "gradient, at ε = 4"):
        assert text in html
    assert html.count("data:image/png") == 1 + 2 * 12
    assert json.loads((tmp_path / "out/results.json").read_text())[0]["n"] == 25
