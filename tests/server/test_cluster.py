import os
import shutil
import subprocess
import sys
from pathlib import Path

import numpy as np

from support import fasta, protein, read_h5


def test_a_ray_cluster_that_loses_one_of_two_workers(tmp_path, tiny_flags, tiny, need):
    # Ray binds the machine's outer address and looks for cloud metadata, so it gets a network of its own.
    isolated = ["unshare", "--map-root-user", "--net", "--pid", "--fork", "--kill-child", "--mount-proc"]
    possible = (
        shutil.which("ip") and shutil.which("unshare") and subprocess.run([*isolated, "true"]).returncode == 0
    )
    need(possible, "unshare, ip and network namespaces")
    sequences = [protein(200 + n % 300, n) for n in range(3000)]
    (tmp_path / "in.fasta").write_text(fasta(sequences))
    script = Path(__file__).with_name("ray_scenario.py")
    arguments = ["embed", "in.fasta", "-o", "out.h5", "--pooling", "mean", *tiny_flags]
    env = os.environ | {"RAY_USAGE_STATS_ENABLED": "0", "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0"}
    done = subprocess.run(
        [*isolated, sys.executable, script, *arguments],
        cwd=tmp_path,
        env=env,
        capture_output=True,
        text=True,
        timeout=240,
    )
    assert done.returncode == 0, done.stderr
    expected = [each.embedding for each in tiny.embed(sequences, "mean")]
    np.testing.assert_allclose(list(read_h5(tmp_path / "out.h5").values()), expected, atol=1e-5)
