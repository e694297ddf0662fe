"""The adapter to the Hopper kernels."""

PLATFORM = "cuda"


def why_not(sizes, target, interpret):
    return "it needs a Hopper GPU"
