"""Small PyTorch models, each with example inputs, and their export to ONNX."""

import warnings

import torch
import transformers
from torch import nn
from torch.nn import functional as F


class Function(nn.Module):
    """Layers, and a function of this module and the inputs."""

    def __init__(self, function, **layers):
        super().__init__()
        self.function = function
        for name, layer in layers.items():
            setattr(self, name, layer)

    def forward(self, *inputs):
        return self.function(self, *inputs)


def images(batch=2, size=12):
    return (torch.randn(batch, 4, size, size + 1),)


def sequences(batch=2, time=6):
    return (torch.randn(batch, time, 16),)


def tokens(batch=2, time=6):
    mask = torch.ones(batch, time, dtype=torch.int64)
    mask[0, -2:] = 0
    return torch.randint(1, 50, (batch, time)), mask


def mlp():
    activations = [nn.ReLU(), nn.GELU(), nn.GELU("tanh"), nn.SiLU(), nn.LeakyReLU(0.2), nn.ELU(), nn.Softplus()]
    activations += [nn.Hardswish(), nn.Mish(), nn.PReLU(), nn.ReLU6(), nn.Tanh(), nn.LayerNorm(16), nn.Dropout()]
    layers = [layer for activation in activations for layer in (nn.Linear(16, 16), activation)]
    branches = nn.ModuleList(nn.Sequential(*layers[i : i + 4]) for i in range(0, len(layers), 4))
    return Function(lambda m, x: sum(b(x) for b in m.branches).log_softmax(-1), branches=branches), sequences


def cnn():
    return nn.Sequential(
        nn.Conv2d(4, 8, 3, padding=2, dilation=2),
        nn.ReLU(),
        nn.BatchNorm2d(8),
        nn.MaxPool2d(3, 2, ceil_mode=True),
        nn.Conv2d(8, 8, (2, 4), padding="same", groups=2),
        nn.GroupNorm(2, 8),
        nn.ZeroPad2d((0, 1, 1, 0)),
        nn.Conv2d(8, 8, 3, padding=1, groups=8, padding_mode="reflect"),
        nn.AvgPool2d(3, 2, 1, ceil_mode=True, count_include_pad=False),
        nn.AdaptiveAvgPool2d(1),
        nn.Flatten(),
        nn.Linear(8, 5),
    ), images


def decoder():
    return nn.Sequential(
        nn.Conv2d(4, 6, 3, stride=2),
        nn.ConvTranspose2d(6, 4, 3, stride=2, padding=1, output_padding=1, groups=2),
        nn.InstanceNorm2d(4, affine=True),
        nn.Upsample(scale_factor=2),
        nn.Conv2d(4, 8, 1),
        nn.PixelShuffle(2),
        nn.Upsample(scale_factor=0.6, mode="bilinear"),
        nn.Upsample((9, 7), mode="bicubic", align_corners=True),
        nn.Flatten(2),
        nn.Conv1d(2, 3, 3, stride=2),
        nn.MaxPool1d(2),
        nn.ConvTranspose1d(3, 2, 2, stride=2),
    ), images


def encoder():
    layer = nn.TransformerEncoderLayer(16, 2, 32, activation="gelu", batch_first=True)
    return nn.TransformerEncoder(layer, 2, enable_nested_tensor=False), sequences


def sdpa():
    def forward(m, x):
        q, k, v = m.qkv(m.norm(x)).reshape(x.shape[0], x.shape[1], 3, 2, 8).permute(2, 0, 3, 1, 4)
        return F.scaled_dot_product_attention(q, k, v, is_causal=True).transpose(1, 2).flatten(2)

    return Function(forward, norm=nn.LayerNorm(16), qkv=nn.Linear(16, 48)), sequences


SIZES = {"hidden_size": 16, "num_hidden_layers": 2, "num_attention_heads": 2, "intermediate_size": 32}
TEXT = {"vocab_size": 50, "max_position_embeddings": 32, "bos_token_id": 1, "eos_token_id": 2, "use_cache": False}


def _of_tokens(model):
    return Function(lambda m, ids, mask: m.model(input_ids=ids, attention_mask=mask)[0], model=model), tokens


def bert():
    return _of_tokens(transformers.BertModel(transformers.BertConfig(**SIZES, **TEXT), add_pooling_layer=False))


def gpt2():
    return _of_tokens(transformers.GPT2LMHeadModel(transformers.GPT2Config(n_embd=16, n_layer=2, n_head=2, **TEXT)))


def llama():
    config = transformers.LlamaConfig(**SIZES, **TEXT, num_key_value_heads=1, tie_word_embeddings=True)
    return _of_tokens(transformers.LlamaForCausalLM(config))


def vit():
    config = transformers.ViTConfig(**SIZES, image_size=(12, 13), patch_size=4, num_channels=4)
    model = Function(lambda m, x: m.model(x)[0], model=transformers.ViTForImageClassification(config))
    return model, lambda batch=2, size=None: images(batch)


MODELS = {make.__name__: make for make in (mlp, cnn, decoder, encoder, sdpa, bert, gpt2, llama, vit)}


def build(name):
    """The model, and a function that makes inputs. No two weights are equal, so that no exporter merges them."""
    torch.manual_seed(0)
    model, inputs = MODELS[name]()
    with torch.no_grad():
        for key, value in model.state_dict(keep_vars=True).items():
            if value.requires_grad or "running" in key:
                value += 0.2 * torch.rand_like(value) - 0.1
    return model.eval(), inputs


def export(model, inputs, path, dynamo, opset, axes=(0,), **options):
    """Writes the model with the given axes of every input symbolic."""
    names = [f"x{i}" for i in range(len(inputs))]
    if dynamo:
        shapes = torch.export.ShapesCollection()
        for x in inputs:
            shapes[x] = dict.fromkeys(axes, torch.export.Dim.DYNAMIC)
        options["dynamic_shapes"] = shapes.dynamic_shapes(model, inputs)
    else:
        options["dynamic_axes"] = {name: {axis: f"axis{axis}" for axis in axes} for name in names}
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        torch.onnx.export(
            model, inputs, path, input_names=names, dynamo=dynamo, opset_version=opset, verbose=False, **options
        )
    return path
