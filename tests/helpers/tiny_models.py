"""Networks small enough to attack in a fraction of a second."""

from dataclasses import replace
from functools import cache

import torch
from torch import nn

from foolscope.data.samples import load_samples
from foolscope.models.classifier import Classifier
from foolscope.vlm.base import VisionLanguageModel
from foolscope.vlm.sources import get_judge_name

LABELS = ["bee", "bison", "chameleon", "chicken", "coffee", "crab"]


class TinyNet(nn.Module):
    def __init__(self):
        super().__init__()
        layers = []
        for in_channels, out_channels, kernel, stride in ((3, 12, 4, 4), (12, 16, 3, 2), (16, 32, 3, 2)):
            convolution = nn.Conv2d(in_channels, out_channels, kernel, stride, 1)
            layers += [convolution, nn.BatchNorm2d(out_channels), nn.ReLU(inplace=True)]
        self.body = nn.Sequential(*layers, nn.AdaptiveAvgPool2d(1), nn.Flatten())
        self.head = nn.Linear(32, len(LABELS))

    def forward(self, images):
        return self.head(self.body(images))


def train_tiny_classifier():
    """Return a tiny CNN for which each of the first samples is a class of its own."""
    torch.manual_seed(0)
    network = TinyNet()
    images = (torch.stack(list(load_samples().values())[: len(LABELS)]) / 255 - 0.45) / 0.225
    optimizer = torch.optim.Adam(network.parameters(), 0.02)
    for _ in range(40):
        optimizer.zero_grad()
        torch.nn.functional.cross_entropy(network(images), torch.arange(len(LABELS))).backward()
        optimizer.step()
    return Classifier.from_module(network, labels=LABELS, name="tiny")


def create_tiny_vlm(kind):
    """Return a LLaVA or Qwen-VL with random weights, and a processor with a toy vocabulary."""
    import transformers as t
    from tokenizers import Tokenizer, models, pre_tokenizers

    special = [
        "<unk>",
        "<s>",
        "</s>",
        "<image>",
        "<|image_pad|>",
        "<|video_pad|>",
        "<|vision_start|>",
        "<|vision_end|>",
    ]
    plain = "yes no Yes No USER ASSISTANT : ? . Is there any in this image dog cat big red"
    words = [*special, *plain.split()]
    core = Tokenizer(models.WordLevel({word: index for index, word in enumerate(words)}, "<unk>"))
    core.pre_tokenizer = pre_tokenizers.Whitespace()
    tokenizer = t.PreTrainedTokenizerFast(
        tokenizer_object=core, bos_token="<s>", eos_token="</s>", pad_token="</s>", extra_special_tokens=special[3:]
    )
    text = {"vocab_size": len(words), "hidden_size": 32, "intermediate_size": 32, "num_hidden_layers": 2}
    text |= {"num_attention_heads": 2, "num_key_value_heads": 2, "initializer_range": 0.3}
    text |= {"bos_token_id": 1, "eos_token_id": 2}
    template = "USER : %s {{ messages[0]['content'][1]['text'] }} ASSISTANT :"
    torch.manual_seed(0)
    if kind == "llava":
        vision = t.CLIPVisionConfig(
            hidden_size=16,
            intermediate_size=16,
            num_hidden_layers=2,
            num_attention_heads=2,
            image_size=56,
            patch_size=14,
        )
        config = t.LlavaConfig(vision_config=vision, text_config=t.LlamaConfig(**text), image_token_index=3)
        images = t.CLIPImageProcessor(size={"shortest_edge": 56}, crop_size={"height": 56, "width": 56})
        return t.LlavaForConditionalGeneration(config), t.LlavaProcessor(
            images, tokenizer, 14, "default", template % "<image>", num_additional_image_tokens=1
        )
    text["rope_parameters"] = {"rope_type": "default", "mrope_section": [2, 3, 3], "rope_theta": 100.0}
    vision = {"depth": 1, "hidden_size": 16, "intermediate_size": 16, "num_heads": 2, "out_hidden_size": 32}
    config = t.Qwen2_5_VLConfig(
        text_config=text, vision_config=vision, image_token_id=4, video_token_id=5, vision_start_token_id=6
    )
    return t.Qwen2_5_VLForConditionalGeneration(config), t.Qwen2_5_VLProcessor(
        t.Qwen2VLImageProcessor(),
        tokenizer,
        t.Qwen2VLVideoProcessor(),
        chat_template=template % "<|vision_start|><|image_pad|><|vision_end|>",
    )


def create_tiny_blip(directory):
    """Save a BLIP-VQA with random weights and a toy vocabulary in `directory`."""
    import transformers as t

    words = "[PAD] [UNK] [CLS] [SEP] [MASK] [DEC] yes no ? is there any in this image dog cat big red what"
    vocabulary = {word: index for index, word in enumerate(words.split())}
    sizes = {"hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 2, "num_attention_heads": 2}
    sizes["initializer_range"] = 0.5
    text_config = {"vocab_size": len(vocabulary), "encoder_hidden_size": 16, "bos_token_id": 5, "sep_token_id": 3}
    vision_config = {"image_size": 32, "patch_size": 16}
    torch.manual_seed(0)
    config = t.BlipConfig(text_config=sizes | text_config, vision_config=sizes | vision_config, initializer_range=0.5)
    model = t.BlipForQuestionAnswering(config)
    model.text_decoder.cls.predictions.bias.data[: vocabulary["yes"]] = -100  # so that it generates words
    model.save_pretrained(directory)
    image_processor = t.BlipImageProcessor(size={"height": 32, "width": 32})
    t.BlipProcessor(image_processor, t.BertTokenizer(vocabulary)).save_pretrained(directory)


class FakeVLM(VisionLanguageModel):
    """Affirms whatever a classifier predicts, and answers open questions with that label."""

    def __init__(self, model, name="smolvlm"):
        super().__init__(name, weights=f"fake {name}")
        self.model = model

    def _compute_p_yes(self, image, questions):
        label = self.model.predict(image)[0][0].label
        return [float(label in question) for question in questions]

    def _generate_text(self, image, prompt):
        return f"A {self.model.predict(image)[0][0].label}."


def create_tiny_backend(model, kind=None, **options):
    """Create the page's backend with `model` behind every name, fake judges, and 12 steps unless a request sets any."""
    from foolscope.ui.backend import InferenceBackend

    class TinyBackend(kind or InferenceBackend):
        def attack(self, request, other_models=(), interval=0):
            if getattr(request.attack, "steps", 0) is None and request.attack.kind != "fgsm":
                request = replace(request, attack=replace(request.attack, steps=12))
            return super().attack(request, other_models, interval)

    backend = TinyBackend(**options or {"device": "cpu"})
    backend.cache.get_classifier = cache(lambda name: replace(model, name=name, weights=f"tiny {name}"))
    backend.cache.get_generator = lambda *_: None
    backend.cache.get_vlm = lambda source, **_: FakeVLM(model, get_judge_name(source))
    return backend


def replace_run_text(run, clean_label, adversarial_label, question):
    """Return `run` with these labels in every prediction, and `question` as every question and description."""

    def update(item, **fields):
        return item.model_copy(update=fields)

    verdicts = []
    for verdict in run.record.verdicts:
        label = clean_label if verdict.picture == "source" else adversarial_label
        verdicts.append(update(verdict, top=[update(prediction, label=label) for prediction in verdict.top]))
    for result in run.record.vqa_results:
        answers = [update(answer, question=question) for answer in result.answers]
        run = run.with_vqa_result(update(result, answers=answers, descriptions=(question, question)))
    gallery = [update(sample, clean=clean_label, attacked=adversarial_label) for sample in run.record.gallery]
    return run.with_record(verdicts=verdicts, gallery=gallery)
