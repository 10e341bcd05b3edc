"""Brevitas' post-training quantization of an ImageNet classifier, as a peer for ours.

It rounds the tensors that we round: each convolution's and Linear's weight by channel, and its
input with one static scale and zero point. The first and the last layer have 8 bits. BatchNorm,
the biases and the factors that equalize each input's channels stay float.

The weights are rounded by Qronos, a form of GPTQ that also makes up for the errors of earlier
layers. Brevitas' bias correction is left out: it assumes float inputs, and so undoes part of that.
"""

import copy
from collections.abc import Sequence
from unittest import mock

import torch
from brevitas.graph.equalize import activation_equalization_mode
from brevitas_examples.common.learned_round import learned_round_args as learned
from brevitas_examples.common.learned_round import learned_round_trainer as trainer
from brevitas_examples.common.learned_round.learned_round_method import LearnedRoundArgs
from brevitas_examples.imagenet_classification.ptq import learned_round_utils as vision
from brevitas_examples.imagenet_classification.ptq import ptq_common as ptq
from torch import Tensor, nn

Loader = list[tuple[Tensor, None]]


def quantized(
    model: nn.Module,
    batches: Sequence[Tensor],
    weight_bits: int,
    activation_bits: int,
    learned_steps: int,
) -> nn.Module:
    """A quantized copy. Rounding is learned for `learned_steps` steps a block, if above 0."""
    model, loader = copy.deepcopy(model).eval(), [(batch, None) for batch in batches]
    _equalize(model, batches)
    model = ptq.quantize_model(
        model,
        backend="layerwise",
        quant_format="int",
        scale_factor_type="float_scale",
        bias_bit_width=None,
        weight_bit_width=weight_bits,
        weight_quant_granularity="per_channel",
        weight_param_method="mse",
        act_bit_width=activation_bits,
        act_quant_type="asym",
        act_param_method="mse",
        act_quant_percentile=None,
    )
    with torch.no_grad():
        model.eval()(batches[0][:1])  # The first call sets the weights' scales.
    # In one batch, since it would average the clips of several.
    ptq.calibrate([(torch.cat(list(batches)), None)], model)
    ptq.apply_qronos(model, loader, alpha=1e-3)
    if learned_steps > 0:
        _learn_rounding(model, loader, learned_steps)
    return model.eval()


@torch.no_grad()
def _equalize(model: nn.Module, batches: Sequence[Tensor]) -> None:
    """A depthwise layer's scales absorb any factors, so its input is evened out fully."""
    for depthwise, alpha in ((True, 1.0), (False, 0.5)):
        others = [
            name
            for name, layer in model.named_modules()
            if (getattr(layer, "groups", 1) > 1) != depthwise
        ]
        with activation_equalization_mode(model, alpha, blacklist_layers=others):
            for batch in batches:
                model(batch)


def _learn_rounding(model: nn.Module, loader: Loader, steps: int) -> None:
    """Small steps of Adam refine what Qronos found. The signed steps of AutoRound destroy it."""
    decay = {"start_factor": 1.0, "end_factor": 0.0, "total_iters": steps}
    adam = learned.OptimizerArgs(
        "learned_round", "Adam", 1e-3, {}, learned.LRSchedulerArgs("LinearLR", decay)
    )
    training = learned.TrainingArgs(
        [adam],
        batch_size=8,
        iters=steps,
        losses_args=[learned.LossArgs("mse")],
        use_amp=False,
        use_best_model=False,
    )
    handler = learned.HandlerSpec("learned_round", LearnedRoundArgs(learned_round_param="identity"))
    # Nothing needs offloading, and accelerate fails to take its hooks off Brevitas' quantizers.
    with mock.patch.multiple(trainer, offload_model=lambda x: x, remove_hooks=lambda x: x):
        trainer.LearnedRoundTrainer(learned.TrainerConfig(training, [handler])).train(
            model,
            vision.vision_forward,
            vision.vision_block_forward,
            loader,
            vision.CacheVision(),
            lambda model: trainer.get_blocks(model, _is_block),
        )


def _is_block(module: nn.Module, name: str) -> bool:
    """One of timm's residual blocks, or a layer outside them."""
    return hasattr(module, "drop_path") or vision.is_layer(module, name)
