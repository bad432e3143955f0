"""Exports two ResNets from the Hugging Face hub to ONNX, for `onnx_bench.py`.

    python benchmarks/export_resnets.py FOLDER

It needs torch, timm and transformers. ResNet-18 keeps its batch normalizations as nodes, and
ResNet-50 has them folded into the weights, so that both forms are measured.
"""

import argparse
from pathlib import Path

import timm
import torch
import transformers


class Logits(torch.nn.Module):
    def __init__(self, model):
        super().__init__()
        self.model = model

    def forward(self, images):
        return self.model(images).logits


def export(model, path, fold):
    torch.onnx.export(
        model.eval(),
        (torch.zeros(1, 3, 224, 224),),
        path,
        input_names=["images"],
        output_names=["logits"],
        dynamic_axes={"images": {0: "batch"}, "logits": {0: "batch"}},
        do_constant_folding=fold,
        opset_version=17,
        dynamo=False,
    )


def main():
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("folder", type=Path)
    folder = parser.parse_args().folder
    folder.mkdir(parents=True, exist_ok=True)
    small = timm.create_model("hf-hub:timm/resnet18.a1_in1k", pretrained=True)
    export(small, folder / "resnet18.onnx", fold=False)
    large = transformers.ResNetForImageClassification.from_pretrained("microsoft/resnet-50")
    export(Logits(large), folder / "resnet50.onnx", fold=True)


if __name__ == "__main__":
    main()
