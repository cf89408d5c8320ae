"""Real architectures, built small, need no `channel_dim`. Those of missing libraries are skipped.

Each selected module gets `Decorrelation`, which reads every axis, and the loss must be that with
the axis which the architecture is known to have.
"""

import copy
import re

import pytest
import torch

import sidegrad as sg
from sidegrad.objectives import Decorrelation

pytestmark = pytest.mark.filterwarnings("ignore")


def assert_axes(model, pattern, axis, *args, **kwargs):
    model, seen = model.eval(), {}
    modules = {n: m for n, m in model.named_modules() if re.fullmatch(pattern, n)}
    for name, module in modules.items():
        module.register_forward_hook(
            lambda *io, name=name: seen.update({name: first(io[2]).clone()})
        )
    net = sg.attach(model, {tuple(modules): Decorrelation()}, pick=first, reach="upstream")
    net(*args, return_local_loss=True, **copy.deepcopy(kwargs))[1].backward()
    for name, output in seen.items():
        mask = (
            kwargs.get("attention_mask")
            if "decoder_input_ids" not in kwargs or "encoder" in name
            else None
        )
        right = Decorrelation(channel_dim=axis)(output, mask=mask)
        torch.testing.assert_close(net.losses[name], right, msg=name)
    assert seen


def first(output):
    return output if isinstance(output, torch.Tensor) else output[0]


VIT = {"embed_dim": 16, "depth": 2, "num_heads": 2, "img_size": 64}  # 16 patches, and 16 features
TIMM = {
    "test_resnet": (r"layer\d", 1, {}),
    "resnet18": (r"layer[12](\.\d)?", 1, {}),
    "test_efficientnet": (r"blocks\.\d", 1, {}),
    "test_convnext": (r"stages\.\d(\.blocks\.0)?", 1, {}),
    "convnextv2_atto": (r"stages\.[01]", 1, {}),
    "test_byobnet": (r"stages\.\d", 1, {}),
    "test_nfnet": (r"stages\.\d", 1, {}),
    "test_mambaout": (r"stages\.\d", -1, {}),
    "mobilenetv3_small_050": (r"blocks\.\d", 1, {}),
    "regnetx_002": (r"s\d", 1, {}),
    "densenet121": (r"features\.denseblock[12]", 1, {}),
    "ghostnet_050": (r"blocks\.\d", 1, {}),
    "mobilevit_xxs": (r"stages\.\d", 1, {}),
    "edgenext_xx_small": (r"stages\.\d", 1, {}),
    "poolformer_s12": (r"stages\.\d", 1, {}),
    "pvt_v2_b0": (r"stages\.\d", 1, {}),
    "efficientvit_b0": (r"stages\.\d", 1, {}),
    "focalnet_tiny_srf": (r"layers\.[01]", 1, {}),
    "vit_tiny_patch16_224": (r"blocks\.\d(\.attn|\.mlp)?|patch_embed", -1, VIT),
    "deit_tiny_distilled_patch16_224": (r"blocks\.\d", -1, VIT),
    "beit_base_patch16_224": (r"blocks\.\d", -1, VIT),
    "eva02_tiny_patch14_224": (r"blocks\.\d", -1, VIT | {"img_size": 56}),
    "cait_xxs24_224": (r"blocks\.\d", -1, VIT),
    "xcit_nano_12_p16_224": (r"blocks\.\d", -1, VIT),
    "mixer_s16_224": (r"blocks\.\d", -1, {"img_size": 64}),
    "resmlp_12_224": (r"blocks\.\d", -1, {"img_size": 64}),
    "gmlp_ti16_224": (r"blocks\.\d", -1, {"img_size": 64}),
    "swin_tiny_patch4_window7_224": (
        r"layers\.\d(\.blocks\.\d)?",
        -1,
        {"img_size": 64, "window_size": 2},
    ),
    "swinv2_tiny_window8_256": (r"layers\.\d", -1, {"img_size": 64, "window_size": 2}),
    "maxvit_pico_rw_256": (r"stages\.\d", 1, {"img_size": 64}),
}


@pytest.mark.parametrize("name", TIMM)
@pytest.mark.peers
def test_timm(name):
    pattern, axis, options = TIMM[name]
    model, size = (
        pytest.importorskip("timm").create_model(name, **options),
        options.get("img_size", 64),
    )
    assert_axes(model, pattern, axis, torch.randn(2, 3, size, size))


TORCHVISION = {
    "resnet18": (r"layer\d|conv1|maxpool", 1),
    "convnext_tiny": (r"features\.\d", 1),
    "efficientnet_b0": (r"features\.\d", 1),
    "shufflenet_v2_x0_5": (r"stage\d", 1),
    "squeezenet1_1": (r"features\.\d+", 1),
    "swin_t": (r"features\.\d", -1),
}


@pytest.mark.parametrize("name", [*TORCHVISION, "vit"])
@pytest.mark.peers
def test_torchvision(name):
    models = pytest.importorskip("torchvision.models")
    model = (
        models.VisionTransformer(64, 16, 2, 2, 16, 16) if name == "vit" else models.get_model(name)
    )
    pattern, axis = TORCHVISION.get(name, (r"encoder\.layers\.\w+", -1))
    assert_axes(model, pattern, axis, torch.randn(2, 3, 64, 64))


SIZES = {"hidden_size": 16, "num_hidden_layers": 2, "num_attention_heads": 2, "vocab_size": 32}
SIZES |= {"intermediate_size": 16, "num_key_value_heads": 2, "pad_token_id": 0}
LAYERS = r"(.*\.)?(layers?|h|blocks?)\.\d"
TEXT = [
    "bert",
    "roberta",
    "distilbert",
    "electra",
    "deberta-v2",
    "mpnet",
    "convbert",
    "gpt2",
    "opt",
]
TEXT += [
    "llama",
    "mistral",
    "qwen2",
    "gemma2",
    "phi",
    "gpt_neox",
    "bloom",
    "granite",
    "cohere",
    "olmo2",
]
TRANSLATORS = {
    "t5": {"d_kv": 8, "d_ff": 16, "num_decoder_layers": 2},
    "bart": {"decoder_layers": 2, "decoder_attention_heads": 2},
}
IMAGES = {
    "vit": (LAYERS, -1, SIZES | {"image_size": 64}),
    "dinov2": (LAYERS, -1, SIZES | {"image_size": 64, "patch_size": 16}),
    "resnet": (r"encoder\.stages\.\d", 1, {"hidden_sizes": [16, 16], "depths": [1, 1]}),
    "convnext": (r"encoder\.stages\.\d", 1, {"hidden_sizes": [16] * 4, "depths": [1] * 4}),
    "swin": (r".*blocks\.\d", -1, {"embed_dim": 16, "depths": [1, 1], "num_heads": [1, 1]}),
}


def from_config(name, options):
    transformers = pytest.importorskip("transformers")
    return transformers.AutoModel.from_config(transformers.AutoConfig.for_model(name, **options))


@pytest.mark.parametrize("name", [*TEXT, *TRANSLATORS])
def test_transformers_on_padded_text(name):
    """The batch, the length and the width are all 16."""
    ids, mask = torch.randint(1, 32, (16, 16)), torch.arange(16) < torch.arange(1, 17)[:, None]
    more = {"decoder_input_ids": ids} if name in TRANSLATORS else {}
    model = from_config(name, SIZES | TRANSLATORS.get(name, {}))
    assert_axes(model, LAYERS, -1, ids, attention_mask=mask.long(), **more)


@pytest.mark.parametrize("name", IMAGES)
def test_transformers_on_images(name):
    pattern, axis, options = IMAGES[name]
    assert_axes(from_config(name, options), pattern, axis, torch.randn(2, 3, 64, 64))


@pytest.mark.parametrize("name", ["wav2vec2", "wav2vec2-conformer"])
def test_transformers_on_sound(name):
    convs = {"conv_dim": [16], "conv_stride": [4], "conv_kernel": [4]}
    assert_axes(from_config(name, SIZES | convs), r"encoder\.layers\.\d", -1, torch.randn(2, 64))


@pytest.mark.parametrize(
    "name", ["UNet2DModel", "UNet2DConditionModel", "DiTTransformer2DModel", "AutoencoderKL"]
)
@pytest.mark.peers
def test_diffusers(name):
    kind, x, time = (
        getattr(pytest.importorskip("diffusers"), name),
        torch.randn(2, 4, 32, 32),
        torch.ones(2).long(),
    )
    small = {
        "in_channels": 4,
        "norm_num_groups": 2,
        "block_out_channels": (16, 16),
        "layers_per_block": 1,
    }
    blocks = r"(down_blocks\.\d|up_blocks\.\d|mid_block)"
    if name == "DiTTransformer2DModel":  # 256 tokens, and a time embedding of 256 channels
        assert_axes(kind(2, 16, num_layers=2), r"transformer_blocks\.\d", -1, x, time, time)
    elif name == "AutoencoderKL":
        sides = {
            "down_block_types": ["DownEncoderBlock2D"] * 2,
            "up_block_types": ["UpDecoderBlock2D"] * 2,
        }
        assert_axes(kind(**small, **sides), rf"\w+\.{blocks}", 1, x)
    else:
        prefix, more = (
            ("Attn", ()) if name == "UNet2DModel" else ("CrossAttn", (torch.randn(2, 3, 1280),))
        )
        sides = {
            f"{side}_block_types": [f"{prefix}{side.title()}Block2D"] * 2 for side in ("down", "up")
        }
        assert_axes(kind(**small, **sides), blocks, 1, x, time, *more)
