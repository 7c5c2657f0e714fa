"""How much of a GPU a persistent grid of clusters can fill.

A cluster must lie within one GPC (a group of 12 to 18 multiprocessors), so large clusters leave some idle. One more
cluster than fits would run alone after all the others, and double the kernel's time.
"""

from __future__ import annotations

import functools
import math

from cutile.grammar.nodes import Op
from cutile.lowering.target import HOPPER
from cutile.runtime import driver
from cutile.runtime.arrays.memory import HOST

_EMPTY_KERNEL = b".version 8.0\n.target sm_90\n.address_size 64\n.visible .entry empty()\n{\nret;\n}\n\0"


def processors(ordinal: int) -> int:
    """The multiprocessors of a GPU. Choices for the simulator are those for an H100."""
    return HOPPER.processors if ordinal == HOST else driver.hopper(ordinal).multiprocessors


def usable_processors(kernel: Op, ordinal: int) -> int:
    """The multiprocessors that a kernel's clusters can cover. They come in pairs, so clusters of two cover them all."""
    blocks = math.prod(kernel.get("cluster", {}).values())
    return processors(ordinal) if blocks <= 2 else blocks * _resident_clusters(blocks, ordinal)


@functools.cache
def _resident_clusters(blocks: int, ordinal: int) -> int:
    """Asks the driver about an empty kernel whose blocks each take a whole multiprocessor, as persistent ones do."""
    driver.hopper(ordinal)
    from cuda.bindings import driver as api

    cluster, config = api.CUlaunchAttribute(), api.CUlaunchConfig()
    cluster.id = api.CUlaunchAttributeID.CU_LAUNCH_ATTRIBUTE_CLUSTER_DIMENSION
    cluster.value.clusterDim.x, cluster.value.clusterDim.y, cluster.value.clusterDim.z = blocks, 1, 1
    config.gridDimX, config.gridDimY, config.gridDimZ = blocks, 1, 1
    config.blockDimX, config.blockDimY, config.blockDimZ = 128, 1, 1
    config.sharedMemBytes = driver.attribute("MAX_SHARED_MEMORY_PER_BLOCK_OPTIN", ordinal)
    config.attrs, config.numAttrs = [cluster], 1
    settings = {"MAX_DYNAMIC_SHARED_SIZE_BYTES": config.sharedMemBytes, "NON_PORTABLE_CLUSTER_SIZE_ALLOWED": 1}
    with driver.on(ordinal):
        function = driver.call("cuModuleGetFunction", driver.call("cuModuleLoadData", _EMPTY_KERNEL), b"empty")
        for name, value in settings.items():
            which = getattr(api.CUfunction_attribute, f"CU_FUNC_ATTRIBUTE_{name}")
            driver.call("cuFuncSetAttribute", function, which, value)
        return int(driver.call("cuOccupancyMaxActiveClusters", function, config))
