"""A persistent grid has no more clusters than can be resident at once."""

import json
import os
import subprocess
import sys

import numpy as np
import pytest

import cutile as ct
from cutile.runtime import driver
from cutile.runtime.launch import occupancy
from tests.support import ROOT, pipelines

pytestmark = pytest.mark.gpu

LAUNCH = """
import cutile as ct
from tests.support import pipelines
from cutile.runtime.arrays.device import empty
a, b, c = (empty(shape, ct.bfloat16) for shape in [(4096, 64), (64, 4096), (4096, 4096)])
pipelines.matmul_with(cluster={"M": 2, "N": 2})(a, b, c)
"""


def test_clusters_of_four_give_the_right_result_on_the_processors_that_they_cover():
    case = pipelines.matmul_case(1100, 1304, 72, cluster={"M": 2, "N": 2})
    a, b, c = map(ct.to_device, case.arguments)
    case.kernel(a, b, c)
    left, right, found = (x.numpy().astype(np.float64) for x in (a, b, c))
    np.testing.assert_allclose(found, left @ right, 2**-7, 1e-3)
    usable = occupancy.usable_processors(case.bound()[0], 0)
    assert usable % 4 == 0 and 0.8 < usable / driver.gpu(0).multiprocessors <= 1


def test_a_launch_leaves_out_the_clusters_that_no_gpc_has_room_for(emulator, tmp_path):
    """The emulator's 132 multiprocessors lie in GPCs that hold 31 clusters of 4."""
    settings = {"HOPPER_EMU_SMS": "132", "HOPPER_EMU_TIMING": "1", "HOPPER_EMU_STATS": str(tmp_path / "launches")}
    path = os.pathsep.join([str(ROOT), *sys.path])
    subprocess.run([sys.executable, "-c", LAUNCH], env=os.environ | settings | {"PYTHONPATH": path}, check=True)
    assert json.loads((tmp_path / "launches").read_text())["blocks"] == 124
