"""Zero-shot heads, against the whole model in transformers."""

import string

import numpy as np
import pytest
import torch
import transformers as T
from torch.nn import functional as F

import vitpe_interp as vi
from tests.helpers import noise_images, pixels, relative_error
from vitpe_interp.checkpoints.text_towers import _imagenet_classes
from vitpe_interp.data.labels import match_classes

CLASSES, X = ["cat", "Sea lion", "ox"], pixels(4, (16, 16))


@pytest.fixture(scope="module")
def clip(tmp_path_factory):
    """A folder with a whole random CLIP, the model, and its tokenizer."""
    letters = [*string.ascii_lowercase, "."]
    words = [*letters, *(f"{letter}</w>" for letter in letters), "<|startoftext|>", "<|endoftext|>"]
    tokenizer = T.CLIPTokenizer(vocab={word: i for i, word in enumerate(words)}, merges=[])
    sizes = {"hidden_size": 32, "intermediate_size": 48, "num_hidden_layers": 2}
    sizes["num_attention_heads"] = 2
    text = {"vocab_size": 56, "bos_token_id": 54, "eos_token_id": 55, "pad_token_id": 55}
    config = T.CLIPConfig(
        text_config=sizes | text | {"max_position_embeddings": 24},
        vision_config=sizes | {"image_size": 16, "patch_size": 4},
        projection_dim=20,
    )
    torch.manual_seed(0)
    whole, folder = (
        T.CLIPModel(config).eval().requires_grad_(False),
        tmp_path_factory.mktemp("clip"),
    )
    for weight in whole.parameters():
        weight += 0.2 * torch.randn_like(weight)
    processor = T.CLIPImageProcessor(size={"shortest_edge": 16}, crop_size=16)
    for part in (whole, tokenizer, processor):
        part.save_pretrained(folder)
    return folder, whole, tokenizer


def logits_of(whole, tokenizer, template="a photo of a {}."):
    text = tokenizer([template.format(name) for name in CLASSES], padding=True, return_tensors="pt")
    return whole(**text, pixel_values=X)


def test_clips_logits_are_kept_through_a_save(clip, tmp_path):
    folder, whole, tokenizer = clip
    tower, state = vi.HookedViT.from_pretrained(folder), torch.get_rng_state()
    tower.with_classes(["a", "b"]).with_classes(CLASSES).save_pretrained(tmp_path)
    model = vi.HookedViT.from_pretrained(tmp_path)
    assert relative_error(model(X), logits_of(whole, tokenizer).logits_per_image) < 1e-5
    assert (model.cfg.class_names, tower(X).shape) == (tuple(CLASSES), (4, 20))
    assert torch.equal(state, torch.get_rng_state())
    with pytest.raises(ValueError, match="Pass text_model="):
        model.with_classes(["a", "b"])
    assert model.with_classes(["a", "b"], text_model=folder)(X).shape == (4, 2)


def test_templates_are_averaged_as_directions(clip):
    folder, whole, tokenizer = clip
    templates = ["a {}", "the {} again."]
    model = vi.HookedViT.from_pretrained(folder).with_classes(CLASSES, templates=templates)
    one, other = (logits_of(whole, tokenizer, template) for template in templates)
    cosines = one.image_embeds @ F.normalize(one.text_embeds + other.text_embeds).T
    assert relative_error(model(X), whole.logit_scale.exp() * cosines) < 1e-5


def test_accuracy_the_lens_attribution_and_sweeps_work(clip):
    model = vi.HookedViT.from_pretrained(clip[0]).with_classes(CLASSES)
    images = vi.load_images(noise_images(12), labels=["sea_lion", "ox", "cat"] * 4)
    logits, cache = model.run_with_cache(model.preprocess(images))
    hits = logits.argmax(1) == torch.tensor([1, 2, 0] * 4)
    assert vi.measure(model, images, vi.Accuracy()).table.value[0] == hits.double().mean()
    torch.testing.assert_close(cache.logit_lens()[-1], logits)
    parts = cache.logit_attrs(cache.decompose_resid(), "ox", "cat", incl_bias=True)
    torch.testing.assert_close(parts.sum(0), logits[:, 2] - logits[:, 0], atol=1e-4, rtol=1e-4)
    sweep = vi.patching_sweep(model, images, "component", target=vi.AblatePE(), point="resid_pre")
    np.testing.assert_allclose(sweep.table.score, logits.amax(1).mean(), atol=1e-4)


def test_a_live_model_may_have_changed_so_its_text_tower_must_be_given(clip):
    folder, _, tokenizer = clip
    tuned = T.CLIPModel.from_pretrained(folder)
    tuned.text_projection.weight.data.neg_()
    tower = vi.HookedViT.from_model(tuned)
    with pytest.raises(ValueError, match="Pass text_model="):
        tower.with_classes(CLASSES)
    model = tower.with_classes(CLASSES, text_model=tuned)
    assert relative_error(model(X), logits_of(tuned, tokenizer).logits_per_image) < 1e-5


@pytest.mark.parametrize(
    ("classes", "options", "message"),
    [
        ("cat", {}, "list of names"),
        (["cat", "cat"], {}, "named twice"),
        (["n01440764"], {}, "an id, and no words"),
        (CLASSES, {"templates": "a photo"}, "needs {} where"),
        (["a very long name of a class"], {}, "takes 24 tokens"),
    ],
)
def test_bad_prompts_are_refused(clip, classes, options, message):
    with pytest.raises(ValueError, match=message):
        vi.HookedViT.from_pretrained(clip[0]).with_classes(classes, **options)


def test_a_checkpoint_without_its_text_tower_or_tokenizer_is_refused(clip, tmp_path):
    whole = clip[1]
    whole.save_pretrained(tmp_path)
    with pytest.raises(ValueError, match="no tokenizer"):
        vi.HookedViT.from_pretrained(tmp_path).with_classes(CLASSES)
    kept = {key: weight for key, weight in whole.state_dict().items() if "text" not in key}
    whole.save_pretrained(tmp_path, state_dict=kept)
    with pytest.raises(ValueError, match="lacks text_model"):
        vi.HookedViT.from_pretrained(tmp_path).with_classes(CLASSES)
    with pytest.raises(ValueError, match="text tower"):
        vi.HookedViT.from_pretrained("cifar10-rope").with_classes(CLASSES)


def test_imagenets_classes_match_wordnet_ids_and_have_distinct_prompts():
    names, subjects = _imagenet_classes()
    images = vi.load_images(noise_images(2), labels=["n02012849", "n03126707"])  # the two cranes
    assert match_classes(images, names, 1000).tolist() == [134, 517]
    assert (subjects[0], len(set(subjects))) == ("tench", 1000)


@pytest.mark.parametrize("size", [None, (112, 224)])
@torch.no_grad()
def test_siglips_zero_shot_logits_on_real_weights(size):
    name = "google/siglip-base-patch16-224"
    model = vi.HookedViT.from_pretrained(name).with_classes(["cat", "Cup of coffee"])
    x = model.preprocess(vi.load_images()[1:3], size)
    prompts = ["a photo of a cat.", "a photo of a Cup of coffee."]
    text = T.AutoProcessor.from_pretrained(name)(text=prompts, padding="max_length")["input_ids"]
    whole = T.AutoModel.from_pretrained(name)
    expected = whole(torch.as_tensor(text), x, interpolate_pos_encoding=True).logits_per_image
    print(f"zero-shot error at {size}: {relative_error(model(x), expected):.1e}")
    assert relative_error(model(x), expected) < 1e-4
    assert expected.argmax(1).tolist() == [0, 1]
