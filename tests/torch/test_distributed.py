import subprocess
import sys


def test_ddp_fsdp_and_tensor_parallelism(tmp_path):
    command = [sys.executable, "-m", "tests.torch.distributed", tmp_path]
    result = subprocess.run(command, capture_output=True, text=True, timeout=300)
    assert result.returncode == 0, result.stdout + result.stderr
