"""Pictures reach a model as its own processor would send them, and each is encoded once."""

import random

import pytest
import torch
from datasets import Dataset
from peft import LoraConfig
from transformers import AutoProcessor, TrainerCallback

import kit
from kit.model import vision
from kit.model.vision import plain
from kit.pictures import joined
from kit.tasks.bins import draw_shape
from kit.train import trl
from kit.types import KitError, Query, Sampling
from tests import families
from tests.policies import load

IMAGES = [
    draw_shape(shape, random.Random(0), 64).resize(size)
    for shape, size in (("star", (32, 32)), ("circle", (32, 32)), ("cross", (48, 32)))
]


def asking(*images, text="What is it?"):
    parts = [{"type": "image", "image": image} for image in images]
    return [{"role": "user", "content": [*parts, {"type": "text", "text": text}]}]


def query(*images):
    return Query([*map(joined, asking(*images))])


@pytest.fixture(scope="module")
def folders(tiny_model, tmp_path_factory):
    return {
        name: families.build(tmp_path_factory.mktemp("model"), name, tiny_model)
        for name in families.SEEING
    }


@pytest.mark.parametrize("name", families.SEEING)
def test_replies_have_the_scores_that_the_models_own_processor_and_forward_give(folders, name):
    policy = load(folders[name])
    shown, eyes = [IMAGES[:1], IMAGES[1:2], IMAGES[::-2], []], policy.renderer.vision
    groups = policy.sample([query(*images) for images in shown], 3, Sampling(4, top_k=50))
    scores = policy.scorer.score((r.prompt_ids, r.ids) for group in groups for r in group)
    assert eyes.encoded == len({id(image) for images in shown for image in images})
    for images, (reply, *_) in zip(shown, groups, strict=True):
        text = policy.renderer.render(query(*images).messages)
        given = {"images": [images]} if images else {}
        inputs = eyes.processor(text=[text], **given, add_special_tokens=False, return_tensors="pt")
        assert inputs["input_ids"][0].tolist() == plain(reply.prompt_ids)
        del inputs["attention_mask"]
        for key in inputs.keys() & {"input_ids", "token_type_ids", "mm_token_type_ids"}:
            more = torch.tensor([reply.ids[:-1]]).long() * (key == "input_ids")
            inputs[key] = torch.cat([inputs[key], more], dim=1)
        logits = policy.model(**inputs).logits[0, -len(reply.ids) :]
        expected = logits.log_softmax(-1)[range(len(reply.ids)), reply.ids]
        assert reply.log_prob == pytest.approx(expected.sum().item(), abs=2e-3)
        assert torch.allclose(scores[reply.prompt_ids, reply.ids][:, 0], expected, atol=1e-3)
    first, second = ((group[0].prompt_ids, (9, 10)) for group in groups[:2])
    apart = policy.scorer.score([first, second])
    assert plain(first[0]) == plain(second[0]) and not apart[first].allclose(apart[second])


def test_features_are_kept_within_a_limit(folders, monkeypatch):
    policy = load(folders["SmolVLM"])
    monkeypatch.setattr(vision, "CACHE_BYTES", 2 * 4 * 64 * 4)
    expected = policy(["a"], image=IMAGES[0])
    policy("a", image=IMAGES[1:])
    assert len(policy.renderer.vision._cache) == 2 and policy(["a"], image=IMAGES[0]) == expected


def test_a_conversation_may_bring_a_picture_in_a_later_turn(folders):
    policy, first = load(folders["Qwen2.5-VL"]), query(IMAGES[0])
    ((reply,),) = policy.sample([first], 1, Sampling(3))
    said = [*first.messages, {"role": "assistant", "content": reply.text}]
    later = Query([*said, *query(IMAGES[1]).messages], previous=reply)
    ((second,),) = policy.sample([later], 1, Sampling(3))
    assert len(vision.pictures_of(second.prompt_ids)) == policy.renderer.vision.encoded == 2


def test_a_model_that_cant_see_says_so(policy):
    with pytest.raises(KitError, match=r"can't see.*SmolVLM"):
        policy("What is it?", image=IMAGES[0])


def steps_of(kind, folder, layers, replies=None):
    """Return two steps' gradients, and the replies. Given those, the trainer doesn't draw any."""
    rows = [{"prompt": [{"role": "user", "content": "What?"}], "image": i} for i in IMAGES]
    drawn, gradients = [], []

    class Trainer(kind):
        def _generate_single_turn(self, *args, **kwargs):
            drawn.append(
                replies.pop(0) if replies else super()._generate_single_turn(*args, **kwargs)
            )
            return drawn[-1]

    class Watch(TrainerCallback):
        def on_pre_optimizer_step(self, *_, model, **__):
            trained = [p for p in model.parameters() if p.requires_grad]
            gradients.append(torch.cat([p.grad.flatten() for p in trained]))

    def reward(completion_ids, image, **_):
        return [ids[0] % 5 + one.width % 7 for ids, one in zip(completion_ids, image, strict=True)]

    sizes = {"per_device_train_batch_size": 6, "gradient_accumulation_steps": 2, "top_k": 20}
    sizes |= {"num_generations": 4, "max_completion_length": 4, "max_steps": 2, "beta": 0.1}
    quiet = {"use_cpu": True, "bf16": False, "save_strategy": "no", "disable_tqdm": True}
    args = kit.GRPOConfig(str(folder / "out"), learning_rate=1e-3, **sizes, **quiet)
    args.model_init_kwargs = {"dtype": torch.float32}
    torch.manual_seed(0)
    lora = LoraConfig(r=4, target_modules=layers, init_lora_weights=False)
    processor = AutoProcessor.from_pretrained(folder, padding_side="left")
    if hasattr(processor.image_processor, "max_image_size"):  # five tiles, and not 17
        processor.image_processor.size = {"longest_edge": 1024}
    trainer = Trainer(
        str(folder), reward, args, Dataset.from_list(rows), None, processor, peft_config=lora
    )
    trainer.add_callback(Watch())
    with trl.scoring_on(torch.device("cpu")):
        trainer.train()
    return gradients, drawn, trainer


@pytest.mark.parametrize(
    ("name", "layers"),
    [
        ("SmolVLM", r".*text_model.*_proj"),
        ("SmolVLM", ["q_proj", "v_proj"]),  # as in TRL's example, which trains the tower too
        ("Qwen2.5-VL", ["q_proj", "v_proj"]),
    ],
)
def test_a_scripts_update_is_stock_trls(folders, name, layers):
    ours, replies, trainer = steps_of(kit.GRPOTrainer, folders[name], layers)
    theirs, _, _ = steps_of(trl.GRPOTrainer, folders[name], layers, replies)
    for found, expected in zip(ours, theirs, strict=True):
        assert expected.norm() > 0 and (found - expected).norm() < 5e-3 * expected.norm()
    eyes = trainer.scorer.engine.vision
    assert eyes.encoded == 3 or (name, eyes.is_frozen) == ("SmolVLM", False)
