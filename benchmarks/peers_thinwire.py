"""The work of `peers.py` in thinwire's simulator."""

from peers_work import CLIENTS, Work
from torch.nn.functional import cross_entropy

import thinwire as tw


def main():
    work = Work.from_driver()

    class TimedFedAvg(tw.FedAvg):
        """Tells the clock of each round. A `callback` could too, but only at the cost of an evaluation."""

        def step(self, s, t, objective, network):
            super().step(s, t, objective, network)
            if t % self.local_steps == 0:
                work.end_round(t // self.local_steps)

    def shard(client):
        """Cyclic sampling begins at the second batch. Move the first there, so that all take the same batches."""
        return tuple(rows.roll(work.batch_size, 0) for rows in work.rows(client))

    problem = tw.Problem(work.starting_model(), cross_entropy, shard, agents=CLIENTS)
    method = TimedFedAvg(lr=work.lr, local_steps=work.local_steps, batch_size=work.batch_size)
    steps = work.rounds * work.local_steps
    result = tw.run(problem, method, steps=steps, eval_every=steps, sampling="cyclic")
    work.finish(result.model)


if __name__ == "__main__":
    main()
