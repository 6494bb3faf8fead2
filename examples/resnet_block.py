"""Trains a diffusion model's ResNet block as one op, that of resnet_block.kg.

With no GPU it runs a tiny one on the emulator.
"""

from pathlib import Path
from typing import Any

import torch
from torch import nn
from torch.nn.functional import silu

import kgen

BLOCK = kgen.load(Path(__file__).with_suffix(".kg")).resnet_block


class ResnetBlock(nn.Module):
    def __init__(self, channels: int, groups: int) -> None:
        super().__init__()
        self.norm1 = nn.GroupNorm(groups, channels)
        self.conv1 = nn.Conv2d(channels, channels, 3, padding=1)
        self.time = nn.Linear(4 * channels, channels)
        self.norm2 = nn.GroupNorm(groups, channels)
        self.conv2 = nn.Conv2d(channels, channels, 3, padding=1)

    def forward(self, x: Any, time: Any) -> Any:
        h = self.conv1(silu(self.norm1(x))) + self.time(time)[:, :, None, None]
        return x + self.conv2(silu(self.norm2(h)))


class OneOp(ResnetBlock):
    def forward(self, x: Any, time: Any) -> Any:
        layers = self.norm1, self.conv1, self.norm2, self.conv2
        parameters = [each for layer in layers for each in (layer.weight, layer.bias)]
        return BLOCK(x, self.time(time), *parameters, G=self.norm1.num_groups)


def make(device: str, dtype: Any, shape: tuple[int, ...], groups: int) -> tuple[Any, Any, Any]:
    """torch's block, kgen's with the same weights, and their channels-last inputs."""
    torch.manual_seed(0)
    theirs: Any = ResnetBlock(shape[1], groups)
    ours: Any = OneOp(shape[1], groups)
    ours.load_state_dict(theirs.state_dict())
    for block in (theirs, ours):
        block.to(device, dtype, memory_format=torch.channels_last)
    x = torch.randn(shape).to(device, dtype, memory_format=torch.channels_last)
    return theirs, ours, (x.requires_grad_(), torch.randn(shape[0], 4 * shape[1]).to(x))


def differences(theirs: Any, ours: Any, inputs: tuple[Any, ...]) -> dict[str, float]:
    """The relative error of the output and of each gradient. `theirs` may have a wider type."""
    seed, found = torch.randn_like(inputs[0]), []
    for block in (theirs, ours):
        x, time = (it.to(block.time.weight.dtype) for it in inputs)
        y = block(x, time)
        found.append([y, *torch.autograd.grad(y, [x, *block.parameters()], seed.to(y))])
    names = ["y", "dx", *(name for name, _ in theirs.named_parameters())]
    return {
        name: ((b.double() - a).norm() / a.double().norm()).item()
        for name, a, b in zip(names, *found, strict=True)
    }


def main() -> None:
    if torch.cuda.is_available():
        theirs, ours, inputs = make("cuda", torch.bfloat16, (8, 320, 32, 32), 32)
    else:
        theirs, ours, inputs = make("cpu", torch.float32, (2, 8, 4, 4), 2)
    worst = max(differences(theirs.float(), ours, inputs).values())
    print(f"largest relative difference from torch's float32 block: {worst:.2g}")
    assert worst < 0.02

    optimizer, losses = torch.optim.AdamW(ours.parameters(), 1e-4), []
    for _ in range(5):
        loss = ours(*inputs).float().square().mean()
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
        losses.append(loss.item())
    print("losses:", " ".join(f"{loss:.4f}" for loss in losses))
    assert losses[-1] < losses[0]


if __name__ == "__main__":
    main()
