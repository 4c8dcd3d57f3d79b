"""Solve u'' = -pi^2 sin(pi x) with u(0) = u(1) = 0, by a physics-informed network.

The loss has second derivatives of the compiled model, and training differentiates it once more.

python examples/pinn.py [steps]
"""

import math
import sys

import torch
import treetrace
from torch import nn


def derivative(values, points):
    return torch.autograd.grad(values.sum(), points, create_graph=True)[0]


def train(wrap, steps):
    torch.manual_seed(0)
    model = wrap(nn.Sequential(nn.Linear(1, 32), nn.Tanh(), nn.Linear(32, 32), nn.Tanh(), nn.Linear(32, 1)))
    optimizer = torch.optim.Adam(model.parameters(), lr=3e-3)

    def solution(points):
        return points * (1 - points) * model(points)

    for _ in range(steps):
        points = torch.rand(256, 1, requires_grad=True)
        curvature = derivative(derivative(solution(points), points), points)
        loss = (curvature + math.pi**2 * torch.sin(math.pi * points)).square().mean()
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
    grid = torch.linspace(0, 1, 256).unsqueeze(1)
    return model, (solution(grid) - torch.sin(math.pi * grid)).abs().max().item()


def main(steps="5000"):
    for name, wrap in ("plain Python", lambda model: model), ("compiled", treetrace.compile):
        model, error = train(wrap, int(steps))
        print(f"{name}: the largest error is {error:.1e}", flush=True)
    print(treetrace.status(model))


if __name__ == "__main__":
    main(*sys.argv[1:])
