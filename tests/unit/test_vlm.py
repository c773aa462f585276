"""The in-process back ends, against the stock transformers calls."""

import pytest
import torch
from tiny_models import create_tiny_blip, create_tiny_vlm

from foolscope import FoolscopeError, TargetAttack, craft_target
from foolscope.data.images import to_pil
from foolscope.vlm.base import MAX_NEW_TOKENS
from foolscope.vlm.factory import choose_dtype, load_judge
from foolscope.vlm.prompts import DESCRIBE
from foolscope.vlm.transformers import require_differentiable

QUESTIONS = ["Is there any dog in this image?", "Is there any big red cat in this image?", "dog?"]
llava_only = pytest.mark.parametrize("judge_directory", ["llava"], indirect=True)


@pytest.fixture(autouse=True)
def use_float32(monkeypatch):
    """Answers can then be compared exactly on any CPU."""
    monkeypatch.setenv("FOOLSCOPE_FLOAT32", "1")


@pytest.fixture(scope="module", params=["llava", "qwen"])
def judge_directory(request, tmp_path_factory):
    directory = tmp_path_factory.mktemp(request.param)
    for part in create_tiny_vlm(request.param):
        part.save_pretrained(directory)
    return directory


@pytest.fixture
def judge(judge_directory):
    return load_judge(str(judge_directory), "cpu")


@pytest.fixture
def blip(tmp_path):
    create_tiny_blip(tmp_path)
    return load_judge(str(tmp_path), "cpu")


def test_a_model_without_its_tokenizer_files_is_refused(tmp_path):
    create_tiny_blip(tmp_path)
    for path in (*tmp_path.glob("tokenizer*"), *tmp_path.glob("vocab*")):
        path.unlink()
    with pytest.raises(FoolscopeError, match="tokenizer files are missing"):
        load_judge(str(tmp_path), "cpu")


def create_stock_inputs(judge, image, question):
    content = [{"type": "image"}, {"type": "text", "text": question}]
    prompt = judge.processor.apply_chat_template([{"role": "user", "content": content}], add_generation_prompt=True)
    return judge.processor(images=[to_pil(image)], text=prompt, return_tensors="pt")


def test_p_yes_matches_the_stock_forward_pass(judge, photos):
    vocabulary = judge.processor.tokenizer.get_vocab()
    expected = []
    for question in QUESTIONS:
        probabilities = judge.model(**create_stock_inputs(judge, photos[0], question)).logits[0, -1].softmax(0)
        yes, no = (probabilities[[vocabulary[word], vocabulary[word.title()]]].sum() for word in ("yes", "no"))
        expected.append(float(yes / (yes + no)))
    assert len({round(p_yes, 3) for p_yes in expected}) == 3
    assert judge.p_yes(photos[0], QUESTIONS) == pytest.approx(expected, abs=1e-4)


def test_bfloat16_weights_give_nearly_the_same_answers(judge, judge_directory, photos, monkeypatch):
    monkeypatch.setattr("foolscope.vlm.factory.supports_bfloat16", lambda _: True)
    half_precision_judge = load_judge(str(judge_directory), "cpu")
    assert half_precision_judge.model.dtype == torch.bfloat16
    assert half_precision_judge.p_yes(photos[0], QUESTIONS) == pytest.approx(
        judge.p_yes(photos[0], QUESTIONS), abs=0.03
    )


@pytest.mark.parametrize(
    ("device_type", "parameter_count", "expected"),
    [
        ("mps", 7e9, torch.float16),
        ("cuda", 3e9, torch.float16),
        ("cpu", 7e9, torch.bfloat16),
        ("mps", 5e8, torch.float32),
    ],
)
def test_large_models_use_half_precision_without_bfloat16_hardware(monkeypatch, device_type, parameter_count, expected):
    monkeypatch.delenv("FOOLSCOPE_FLOAT32")
    monkeypatch.setattr("foolscope.vlm.factory.supports_bfloat16", lambda _: False)
    assert choose_dtype(torch.device(device_type), parameter_count) == expected


def test_description_starts_the_stock_greedy_output(judge, photos):
    inputs = create_stock_inputs(judge, photos[0], DESCRIBE)
    token_ids = judge.model.generate(**inputs, max_new_tokens=MAX_NEW_TOKENS, do_sample=False)
    expected = judge.processor.decode(token_ids[0, inputs["input_ids"].shape[1] :], skip_special_tokens=True)
    description = judge.describe(photos[0])
    assert description
    assert expected.startswith(description)


def test_image_is_encoded_once_for_all_questions(judge, photos, monkeypatch):
    judge.p_yes(photos[3], QUESTIONS[:1])
    monkeypatch.setattr(judge, "preprocess_image", None)
    assert len(judge.p_yes(photos[3].clone(), QUESTIONS)) == 3
    assert judge.describe(photos[3])


@llava_only
def test_repeated_question_does_not_run_the_model(judge, photos):
    expected = judge.p_yes(photos[0], QUESTIONS), judge.describe(photos[0])
    judge.model = None
    assert (judge.p_yes(photos[0], QUESTIONS), judge.describe(photos[0])) == expected


@llava_only
def test_invalid_arguments_are_refused(judge, photos):
    with pytest.raises(FoolscopeError, match="list of strings"):
        judge.p_yes(photos[0], "dog?")
    with pytest.raises(FoolscopeError, match="uint8"):
        judge.p_yes(photos[0] / 255, QUESTIONS)


def test_special_tokens_in_a_question_stay_text(judge):
    assert not {1, 2, 3, 4} & set(judge._encode_question("<image> </s> <|image_pad|>"))


@llava_only
def test_local_judge_is_named_without_its_path(judge, judge_directory):
    assert judge.name == judge.weights == f"{judge_directory.name} (local)"


def test_blip_matches_the_stock_generate_call(blip, photos):
    yes_no_ids = blip.processor.tokenizer.convert_tokens_to_ids(["yes", "no"])
    probabilities = set()
    for image, question in zip(photos, QUESTIONS, strict=False):
        inputs = blip.processor(to_pil(image), question, return_tensors="pt")
        output = blip.model.generate(
            **inputs, max_new_tokens=MAX_NEW_TOKENS, output_logits=True, return_dict_in_generate=True
        )
        expected = float(output.logits[0][0, yes_no_ids].softmax(0)[0])
        assert blip.p_yes(image, [question]) == pytest.approx([expected], abs=1e-5)
        expected_text = blip.processor.decode(output.sequences[0, 1:], skip_special_tokens=True)
        assert blip.generate_answer(image, question)
        assert expected_text.startswith(blip.generate_answer(image, question))
        probabilities.add(round(expected, 3))
    assert len(probabilities) == 3


def test_blip_is_never_a_surrogate(blip):
    with pytest.raises(FoolscopeError, match="cannot be a surrogate"):
        require_differentiable(blip)


@pytest.mark.parametrize("judge_directory", ["qwen"], indirect=True)
def test_model_that_splits_images_into_patches_is_refused_as_a_surrogate(judge, model, photos):
    with pytest.raises(FoolscopeError, match="cannot be a surrogate"):
        craft_target(photos[0], photos[1], [model], TargetAttack(steps=3), judge=judge)


@llava_only
def test_surrogate_judge_moves_toward_the_target_phrase(judge, model, photos):
    run = craft_target(photos[0], "big red cat", [model], TargetAttack(steps=12, eps=32), judge=judge)
    clean, adversarial = (
        judge.p_yes(run.pictures[name], ["Can you see a big red cat?"])[0] for name in ("source", "adversarial")
    )
    assert torch.tensor(adversarial).logit() > torch.tensor(clean).logit() + 1
    assert run.record.get_threat_model(judge.name).name == "white-box"
    assert run.record.get_threat_model("tiny").name == "transfer"


@llava_only
def test_surrogate_judge_moves_its_features_toward_the_target_image(judge, model, photos, monkeypatch):
    def compute_features(image):
        pixel_values = judge.preprocess_image(image)["pixel_values"]
        return judge.model.get_image_features(pixel_values, return_dict=True).pooler_output[0]

    def measure_distance_after_attack():
        run = craft_target(photos[0], photos[1], [model], TargetAttack(steps=8), judge=judge)
        return 1 - torch.cosine_similarity(*map(compute_features, (run.picture("adversarial"), photos[1]))).mean()

    distance = measure_distance_after_attack()
    monkeypatch.setattr("foolscope.attacks.optim.vlm_loss.VisionLanguageLoss.weight", 0)  # keeps the schedule
    assert distance < 0.9 * measure_distance_after_attack()


@llava_only
def test_differentiable_log_odds_match_p_yes(judge, photos):
    inputs = judge.preprocess_image(photos[0])
    features = judge.model.get_image_features(inputs["pixel_values"], return_dict=True).pooler_output[0]
    log_odds = judge.compute_log_odds(inputs["input_ids"], features.requires_grad_(), QUESTIONS)
    assert log_odds.sigmoid().tolist() == pytest.approx(judge.p_yes(photos[0], QUESTIONS), abs=1e-4)
    assert torch.autograd.grad(log_odds.sum(), features)[0].any()
