"""A problem of plain functions: eight agents whose quadratics disagree. Tracking finds the optimum, and DSGD stalls."""

import torch

import thinwire as tw

AGENTS, SIZE = 8, 20
generator = torch.Generator().manual_seed(0)
curvatures = 0.2 + torch.rand(AGENTS, SIZE, generator=generator, dtype=torch.float64)
centres = torch.randn(AGENTS, SIZE, generator=generator, dtype=torch.float64)


def quadratic(curvature, centre):
    return lambda x: (curvature * (x - centre) ** 2).sum() / 2


problem = tw.Problem.from_functions(
    list(map(quadratic, curvatures, centres)),
    start=torch.zeros(SIZE, dtype=torch.float64),
    noise=0.01,
    optimum=(curvatures * centres).sum(0) / curvatures.sum(0),
)
for method in (tw.DSGD(lr=0.05), tw.DoCoM(lr=0.05, compressor="top-k:25%")):
    result = tw.run(problem, method, tw.ring(AGENTS), steps=600)
    last = result.metrics[-1]
    print(f"{last['method']}: gap {last['optimality_gap']:.1e}, agents {result.points.std(0).mean():.1e} apart")
