"""One site in a process of its own: `FOLDER NAME METHOD STEPS`.

While the file FOLDER/slow exists, steps are slow, so that a test has time to act in mid-run.
"""

import sys
import time
from pathlib import Path

import torch
from sites.setting import linear, shard

import thinwire as tw

METHODS = {
    "docom": tw.DoCoM(lr=0.05, batch_size="full", compressor="top-k:2", consensus_step=0.4),
    "local-gossip": tw.LocalGossip(lr=0.02, batch_size=4, local_steps=3, compressor="bits:2"),
    "cfgd": tw.CFGD1(compressor="rand-k:2"),
}


def main(folder, name, method, steps):
    def loss(output, targets):
        if (folder / "slow").exists():
            time.sleep(0.05)
        return torch.nn.functional.mse_loss(output, targets)

    site = tw.Site(folder / "sites.toml", name)
    problem = tw.Problem(linear(site.agent), loss, [shard(site.agent)])
    tw.run(problem, METHODS[method], site, steps=steps, eval_every=10, out=folder / name, resume=True)


if __name__ == "__main__":
    main(Path(sys.argv[1]), sys.argv[2], sys.argv[3], int(sys.argv[4]))
