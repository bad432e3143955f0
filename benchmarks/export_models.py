"""Exports two ResNets, ViT-B and Whisper's encoder from the Hugging Face hub, for `onnx_bench.py`.

    python benchmarks/export_models.py FOLDER

It needs torch and transformers. ResNet-18 keeps its batch normalizations as nodes, and
ResNet-50 has them folded into the weights, so that both forms are measured.
"""

import argparse
from pathlib import Path

import torch
import transformers


class FirstOutput(torch.nn.Module):
    def __init__(self, model):
        super().__init__()
        self.model = model

    def forward(self, x):
        return self.model(x)[0]


def export(model, path, shape=(3, 224, 224), fold=True):
    torch.onnx.export(
        model.eval(),
        (torch.zeros(1, *shape),),
        path,
        input_names=["x"],
        output_names=["y"],
        dynamic_axes={"x": {0: "batch"}, "y": {0: "batch"}},
        do_constant_folding=fold,
        opset_version=17,
        dynamo=False,
    )


def main():
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("folder", type=Path)
    folder = parser.parse_args().folder
    folder.mkdir(parents=True, exist_ok=True)
    for depth in 18, 50:
        name = f"microsoft/resnet-{depth}"
        resnet = transformers.ResNetForImageClassification.from_pretrained(name)
        export(FirstOutput(resnet), folder / f"resnet{depth}.onnx", fold=depth == 50)
    vit = transformers.ViTForImageClassification.from_pretrained("google/vit-base-patch16-224")
    export(FirstOutput(vit), folder / "vit.onnx")
    whisper = transformers.WhisperModel.from_pretrained("openai/whisper-tiny")
    export(FirstOutput(whisper.encoder), folder / "whisper.onnx", (80, 3000))


if __name__ == "__main__":
    main()
