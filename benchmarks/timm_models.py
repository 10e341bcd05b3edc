"""Pretrained models from timm."""

import contextlib

import torch
from torch import nn

MOBILENET, RESNET = "mobilenetv3_small_100.lamb_in1k", "resnet18.a1_in1k"


def pretrained(name: str) -> nn.Module:
    try:
        import timm
    except RuntimeError:
        # timm imports torchvision, whose compiled operators do not load beside every build of
        # torch. It needs only their names.
        for operator in ("nms", "qnms"):
            with contextlib.suppress(RuntimeError):
                schema = "(Tensor dets, Tensor scores, float iou_threshold) -> Tensor"
                torch.library.define(f"torchvision::{operator}", schema)
        import timm
    return timm.create_model(name, pretrained=True).eval()
