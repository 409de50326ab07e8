"""Becomes torchrun on one node: `python -m fairl_steps.core.runtime.node HOST PORT -m MODULE ARGUMENTS...`."""

import os
import sys

from fairl_steps.core.runtime.gpus import visible_gpus
from fairl_steps.core.runtime.layout import Layout


def main() -> None:
    host, port, *worker = sys.argv[1:]
    layout = Layout.current()
    node = int(os.environ["SLURM_PROCID"]) if layout.nodes > 1 else 0
    processes = layout.processes
    if node == 0 and layout.rollout_gpus:
        processes -= layout.rollout_gpus
        gpus = visible_gpus()
        os.environ["CUDA_VISIBLE_DEVICES"] = ",".join(gpus[: -layout.rollout_gpus])
        os.environ["FAIRL_ROLLOUT_GPUS"] = ",".join(gpus[-layout.rollout_gpus :])
    options = [f"--nnodes={layout.nodes}", f"--node-rank={node}", f"--nproc-per-node={processes}"]
    options += [f"--master-addr={host}", f"--master-port={port}"]
    # After SIGTERM, workers finish their step and save. The default would kill them in 30 seconds.
    options += ["--shutdown-timeout=600"]
    os.execv(sys.executable, [sys.executable, "-m", "torch.distributed.run", *options, *worker])


if __name__ == "__main__":
    main()
