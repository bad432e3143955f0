"""PyTorch programs, with random weights. Each builder gives a module or a function, and inputs."""

import torch
from torch import nn
from torch.nn import functional as F

_ENCODER = {"num_hidden_layers": 4, "hidden_size": 256, "num_attention_heads": 4}


def _transformer(name, **settings):
    import transformers

    model = getattr(transformers, name)
    return model(model.config_class(**settings))


def bert():
    model = _transformer("BertModel", vocab_size=8000, intermediate_size=1024, **_ENCODER)
    mask = (torch.arange(64) < torch.tensor([[64], [50]])).long()
    return model, (torch.randint(8000, (2, 64)), mask)


def gpt():
    sizes = {"n_layer": 4, "n_embd": 256, "n_head": 4, "n_positions": 128, "vocab_size": 4000}
    tokens = {"bos_token_id": 0, "eos_token_id": 0}
    model = _transformer("GPT2LMHeadModel", use_cache=False, **sizes, **tokens)
    return model, (torch.randint(4000, (1, 128)),)


def vit():
    model = _transformer("ViTModel", intermediate_size=1024, **_ENCODER)
    return model, (torch.randn(1, 3, 224, 224),)


def _calibrated(model, images):
    """With a batch norm's initial statistics, the signal would fade out on its way."""
    for layer in model.modules():
        if isinstance(layer, nn.BatchNorm2d):
            layer.momentum = 1.0
    with torch.no_grad():
        model(images)
    return model, (images,)


def resnet():
    sizes = {"depths": [2] * 4, "hidden_sizes": [64, 128, 256, 512], "layer_type": "basic"}
    return _calibrated(_transformer("ResNetModel", **sizes), torch.randn(1, 3, 224, 224))


def _unit(inputs, outputs, size, stride=1, groups=1, activation=nn.ReLU):
    convolution = nn.Conv2d(inputs, outputs, size, stride, size // 2, groups=groups, bias=False)
    return nn.Sequential(convolution, nn.BatchNorm2d(outputs), activation())


class InvertedResidual(nn.Sequential):
    def __init__(self, inputs, outputs, stride):
        wide = 6 * inputs
        super().__init__(
            _unit(inputs, wide, 1, activation=nn.ReLU6),
            _unit(wide, wide, 3, stride, wide, nn.ReLU6),
            _unit(wide, outputs, 1, activation=nn.Identity),
        )
        self.is_residual = inputs == outputs and stride == 1

    def forward(self, x):
        return x + super().forward(x) if self.is_residual else super().forward(x)


def _head(channels, classes):
    return nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(channels, classes)


def mobilenet():
    plan = (16, 24, 2), (24, 24, 1), (24, 32, 2), (32, 32, 1), (32, 64, 2), (64, 64, 1), (64, 96, 2)
    blocks = (InvertedResidual(*sizes) for sizes in plan)
    model = nn.Sequential(_unit(3, 16, 3, 2), *blocks, _unit(96, 640, 1), *_head(640, 1000))
    return _calibrated(model, torch.randn(1, 3, 224, 224))


class Tagger(nn.Module):
    def __init__(self):
        super().__init__()
        self.embedding, self.output = nn.Embedding(1000, 64), nn.Linear(128, 20)
        self.lstm = nn.LSTM(64, 128, 2, batch_first=True)

    def forward(self, tokens):
        return self.output(self.lstm(self.embedding(tokens))[0]).log_softmax(-1)


def lstm():
    return Tagger(), (torch.randint(1000, (4, 64)),)


class UNet(nn.Module):
    def __init__(self):
        super().__init__()

        def stage(inputs, outputs):
            convolution = nn.Conv2d(inputs, outputs, 3, padding=1)
            return nn.Sequential(convolution, nn.GroupNorm(4, outputs), nn.SiLU())

        self.down = nn.ModuleList([stage(3, 16), stage(16, 32), stage(32, 64)])
        self.grow = nn.ModuleList([nn.ConvTranspose2d(64, 64, 2, 2), nn.Upsample(scale_factor=2)])
        self.up = nn.ModuleList([stage(96, 32), stage(48, 16)])
        self.output = nn.Conv2d(16, 2, 1)

    def forward(self, x):
        skips = []
        for stage in self.down:
            skips.append(x := stage(F.max_pool2d(x, 2) if skips else x))
        for grow, stage, skip in zip(self.grow, self.up, skips[-2::-1]):
            x = stage(torch.cat([grow(x), skip], 1))
        return self.output(x)


def unet():
    return UNet(), (torch.randn(1, 3, 128, 128),)


class Classifier(nn.Sequential):
    """It gives its loss, and so is timed with its backward pass."""

    def forward(self, x, labels):
        return F.cross_entropy(super().forward(x).flatten(0, -2), labels.flatten())


def train_mlp():
    sizes = (784, 256), (256, 256), (256, 256)
    layers = (x for pair in sizes for x in (nn.Linear(*pair), nn.LayerNorm(256), nn.GELU()))
    model = Classifier(*layers, nn.Linear(256, 10))
    return model, (torch.randn(128, 784), torch.randint(10, (128,)))


def train_cnn():
    units = _unit(3, 32, 3), nn.MaxPool2d(2), _unit(32, 64, 3), _unit(64, 64, 3, 2)
    model = Classifier(*units, *_head(64, 10))
    return model, (torch.randn(16, 3, 32, 32), torch.randint(10, (16,)))


def train_transformer():
    settings = {"dropout": 0.0, "activation": "gelu", "batch_first": True, "norm_first": True}
    layers = (nn.TransformerEncoderLayer(128, 4, 512, **settings) for _ in range(2))
    model = Classifier(nn.Embedding(1000, 128), *layers, nn.Linear(128, 1000))
    return model, (torch.randint(1000, (8, 64)), torch.randint(1000, (8, 64)))


def nbody():
    def step(x, v, mass):
        gaps = x[None] - x[:, None]
        pull = mass / (gaps.square().sum(-1) + 0.01) ** 1.5
        v = v + 0.01 * (pull[..., None] * gaps).sum(1)
        return x + 0.01 * v, v

    return step, (torch.randn(1024, 3), torch.randn(1024, 3), torch.rand(1024) / 1024)


def reaction_diffusion():
    def laplacian(x):
        return x.roll(1, 0) + x.roll(-1, 0) + x.roll(1, 1) + x.roll(-1, 1) - 4 * x

    def steps(u, v):
        for _ in range(4):
            reaction = u * v * v
            u = u + 0.16 * laplacian(u) - reaction + 0.035 * (1 - u)
            v = v + 0.08 * laplacian(v) + reaction - 0.095 * v
        return u, v

    return steps, (torch.rand(512, 512), torch.rand(512, 512) / 4)


def wave():
    def steps(u, previous, speed):
        for _ in range(4):
            around = u[2:, 1:-1] + u[:-2, 1:-1] + u[1:-1, 2:] + u[1:-1, :-2]
            following = 2 * u - previous
            following[1:-1, 1:-1] += speed * (around - 4 * u[1:-1, 1:-1])
            u, previous = following, u
        return u, previous

    return steps, (torch.randn(512, 512), torch.randn(512, 512), torch.rand(510, 510) / 4)


PROGRAMS = {
    builder.__name__: builder
    for builder in (
        bert, gpt, vit, resnet, mobilenet, lstm, unet, train_mlp, train_cnn, train_transformer,
        nbody, reaction_diffusion, wave,
    )
}  # fmt: skip
