"""Starts a head and two workers, runs the given command on them, and kills one worker part way."""

import subprocess
import sys
import time
from pathlib import Path

from ray.cluster_utils import Cluster

subprocess.run(["ip", "link", "set", "lo", "up"], check=True)
small = {"object_store_memory": 80_000_000, "node_ip_address": "127.0.0.1"}
quick = {
    "health_check_initial_delay_ms": 1000,
    "health_check_period_ms": 500,
    "health_check_failure_threshold": 4,
}
cluster = Cluster(
    True, head_node_args={"num_cpus": 0, "include_dashboard": False, "_system_config": quick, **small}
)
doomed, _ = (cluster.add_node(num_cpus=1, **small) for _ in range(2))
run = subprocess.Popen([sys.executable, "-m", "lozenge.server.cli", *sys.argv[1:], "--ray", cluster.address])
while len(list(Path().glob(".out.h5.work/*/*.shard"))) < 4:
    assert run.poll() is None, "the run ended before a worker could be killed"
    time.sleep(0.005)
cluster.remove_node(doomed, allow_graceful=False)
assert not Path("out.h5").exists()
status = run.wait()
cluster.shutdown()
sys.exit(status)
