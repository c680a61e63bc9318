"""Record diffusers' outputs in unet_outputs.npz, so that the tests need no torch.

Run ``python tests/reference/record_unet.py``. Every image is stored NHWC.
"""

import json
from pathlib import Path

import diffusers
import numpy as np
import torch
from diffusers import DPMSolverMultistepScheduler, UNet2DModel

CHECKPOINT = "google/ddpm-cifar10-32"


def to_torch(images):
    return torch.from_numpy(images).permute(0, 3, 1, 2).contiguous()


def to_numpy(images):
    return images.permute(0, 2, 3, 1).contiguous().numpy()


def forward(prefix, model, shape):
    x = np.random.default_rng(1).standard_normal(shape, dtype=np.float32)
    t = np.array([0.0, 417.25, 999.0], np.float32)
    output = to_numpy(model(to_torch(x), torch.from_numpy(t)).sample)
    return {f"{prefix}_x": x, f"{prefix}_t": t, f"{prefix}_output": output}


def dpmpp20(model):
    config = DPMSolverMultistepScheduler.load_config(CHECKPOINT)
    scheduler = DPMSolverMultistepScheduler.from_config(config)
    scheduler.set_timesteps(20)
    x = to_torch(np.random.default_rng(0).standard_normal((2, 32, 32, 3), dtype=np.float32))
    for t in scheduler.timesteps:
        x = scheduler.step(model(x, t).sample, t, x).prev_sample
    return {"dpmpp20": to_numpy(x), "dpmpp20_config": scheduler.to_json_string()}


def tiny():
    """A whole checkpoint that takes the other side of each option that CIFAR-10's takes."""
    model = UNet2DModel(
        in_channels=2,
        out_channels=4,
        block_out_channels=(4, 8),
        down_block_types=("DownBlock2D", "AttnDownBlock2D"),
        up_block_types=("AttnUpBlock2D", "UpBlock2D"),
        layers_per_block=1,
        norm_num_groups=2,
        norm_eps=1e-2,
        attention_head_dim=4,
        add_attention=False,
    ).eval()
    rng = np.random.default_rng(2)
    # Sixteenths are exact in float16 and bfloat16, and compress well.
    weights = {
        name: (rng.integers(-8, 9, tuple(tensor.shape)) / 16).astype(np.float32)
        for name, tensor in model.state_dict().items()
    }
    model.load_state_dict({name: torch.from_numpy(value) for name, value in weights.items()})
    return {
        **forward("tiny", model, (3, 4, 6, 2)),
        "tiny_config": model.to_json_string(),
        "tiny_shapes": json.dumps({name: value.shape for name, value in weights.items()}),
        "tiny_weights": np.concatenate([value.ravel() for value in weights.values()]),
    }


@torch.no_grad()
def main():
    model = UNet2DModel.from_pretrained(CHECKPOINT, use_safetensors=True).eval()
    np.savez_compressed(
        Path(__file__).with_name("unet_outputs.npz"),
        versions=f"diffusers {diffusers.__version__}, torch {torch.__version__}",
        **forward("cifar", model, (3, 32, 32, 3)),
        **dpmpp20(model),
        **tiny(),
    )


if __name__ == "__main__":
    main()
