"""A tiny decoder trains through the ops as it does through PyTorch: in one process, and on two ranks."""

import runpy
import subprocess
import sys

import pytest

torch = pytest.importorskip("torch")
pytest.importorskip("transformers")

from examples import fine_tune  # noqa: E402
from tests.support import ROOT  # noqa: E402
from tests.test_docs import script  # noqa: E402
from tests.test_llama import tiny  # noqa: E402

pytestmark = pytest.mark.torch


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_the_losses_follow_pytorch_s(dtype):
    own, *_ = fine_tune.compare(tiny()[0], torch.arange(3, 43).view(2, 20), 3, dtype, rate=0.05)
    assert own[-1] < 0.8 * own[0]


def test_the_tutorial_trains_through_its_own_attention(tmp_path):
    page = tmp_path / "tutorial.md"
    page.write_text((ROOT / "docs/tutorial.md").read_text("utf-8").replace("```py\n", "```python\n"), "utf-8")
    (tmp_path / "tutorial.py").write_text(script(page, on_gpu=False), "utf-8")
    assert runpy.run_path(str(tmp_path / "tutorial.py"))["learnt"].tolist() == pytest.approx([0.1, 0.3], abs=0.01)


def test_two_ranks_agree_with_one_process(tmp_path):
    command = [sys.executable, "-m", "tests.gradients.two_ranks", str(tmp_path / "store")]
    done = subprocess.run(command, cwd=ROOT, capture_output=True, text=True, timeout=300)
    assert done.returncode == 0 and done.stdout.count("agrees") == 8, done.stdout + done.stderr
