"""Prints the vectors' width, and whether each family of kernels gives its twin's atoms."""

import torch

from cdl_lightning.kernels import omp_cpu, omp_torch, shortlist_cpu, shortlist_torch, simd


def agree(indices, expected):
    return float((torch.as_tensor(indices) == expected).float().mean()) > 0.99


if __name__ == "__main__":
    torch.manual_seed(0)
    x = torch.randn(400, 301)
    atoms = torch.nn.functional.normalize(torch.randn(1900, 301))
    rules = omp_torch.Rules(16)
    expected = omp_torch.omp(x, atoms, None, rules)[0]
    shortlisted = x[:50], atoms, None, shortlist_torch.Schedule.of(8, 4, atoms, True)
    print(
        simd.BYTES,
        agree(omp_cpu.omp(x, atoms, None, rules)[0], expected),
        agree(omp_cpu.from_weight(x[:4], atoms, rules).indices, expected[:4]),
        agree(shortlist_cpu.pursue(*shortlisted)[0], shortlist_torch.pursue(*shortlisted)[0]),
    )
