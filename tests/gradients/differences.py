"""The yardstick for gradients: central differences of the forward kernel, in float64."""

import numpy as np

import cutile as ct
from cutile.runtime.arrays import to_numpy

STEP = 1e-6


def normal(*shape, seed=0, dtype=np.float64):
    return np.random.default_rng([seed, *shape]).standard_normal(shape).astype(dtype)


def copies(args):
    return [x.copy("K") if isinstance(x, np.ndarray) else x for x in args]


def derived(kernel, args, array=np.asarray, wrt=None, deterministic=False, **keywords):
    """The gradient, the random gradients of the outputs that it is given, and what it gives for those."""
    gradient = kernel.gradient(*args, wrt=wrt, deterministic=deterministic, **keywords)
    named = dict(zip(kernel.parameters, args, strict=False))
    given = {
        name: normal(*named[name].shape, seed=9 + i, dtype=named[name].dtype) for i, name in enumerate(gradient.of)
    }
    arrays = [array(x) if isinstance(x, np.ndarray) else x for x in (*copies(args), *given.values())]
    extents = {name: x for name, x in keywords.items() if not kernel.is_constant(name)}
    return gradient, given, {name: to_numpy(x) for name, x in gradient(*arrays, **extents).items()}


def assert_matches_differences(kernel, *args, array=np.asarray, wrt=None, deterministic=False, **keywords):
    """Checks each gradient along a random direction, and gives the `Gradient`."""
    gradient, given, found = derived(kernel, args, array, wrt, deterministic, **keywords)

    def outputs(place, change):
        moved = copies(args)
        moved[place] += change
        kernel(*moved, **keywords)
        return [moved[kernel.parameters.index(name)] for name in given]

    for name, result in found.items():
        place = kernel.parameters.index(name)
        direction = normal(*result.shape, seed=100 + place)
        with np.errstate(invalid="ignore"):
            pairs = list(zip(outputs(place, STEP * direction), outputs(place, -STEP * direction), strict=True))
            slopes = [np.where(np.isfinite(up), up - down, 0) / (2 * STEP) for up, down in pairs]
        terms = np.concatenate([(slope * g).ravel() for slope, g in zip(slopes, given.values(), strict=True)])
        noise = sum(np.linalg.norm(up[np.isfinite(up)]) for up, _ in pairs) * 1e-14 / STEP
        assert np.isfinite(result).all(), f"the gradient of {name} is not finite"
        error = abs((result * direction).sum() - terms.sum())
        assert error <= 1e-6 * np.linalg.norm(terms) + noise + 1e-12, f"the gradient of {name} is off by {error}"
    if deterministic:
        assert "accumulate" not in "".join(map(str, gradient))
    assert all(str(ct.parse(text := str(module))) == text for module in gradient)
    return gradient
