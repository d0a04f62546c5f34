"""The work of `peers.py` as a plain PyTorch loop over the clients."""

import torch
from peers_work import CLIENTS, Work


def main():
    work = Work.from_driver()
    shards = [work.rows(client) for client in range(CLIENTS)]
    server = work.starting_model()
    client = work.starting_model()
    for number in range(1, work.rounds + 1):
        start = server.state_dict()
        total = {name: torch.zeros_like(weights) for name, weights in start.items()}
        for inputs, labels in shards:
            client.load_state_dict(start)
            work.train_client(client, inputs, labels)
            for name, weights in client.state_dict().items():
                total[name] += weights
        server.load_state_dict({name: weights / CLIENTS for name, weights in total.items()})
        work.end_round(number)
    work.finish(server)


if __name__ == "__main__":
    main()
