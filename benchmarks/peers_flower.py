"""The work of `peers.py` in Flower's simulation, with one Ray actor on each core."""

from flwr.app import ArrayRecord, Message, MetricRecord, RecordDict
from flwr.clientapp import ClientApp
from flwr.serverapp import ServerApp
from flwr.serverapp.strategy import FedAvg
from flwr.simulation import run_simulation
from peers_work import CLIENTS, CORES, ROWS, Work, kept_model, kept_rows


def main():
    work = Work.from_driver()
    client = ClientApp()
    server = ServerApp()

    @client.train()
    def train(message, context):
        model = kept_model(work)
        model.load_state_dict(message.content["arrays"].to_torch_state_dict())
        work.train_client(model, *kept_rows(work, context.node_config["partition-id"]))
        # All clients have as many rows, so Flower's weighted mean is the plain one.
        reply = {"arrays": ArrayRecord(model.state_dict()), "metrics": MetricRecord({"num-examples": ROWS})}
        return Message(RecordDict(reply), reply_to=message)

    @server.main()
    def serve(grid, context):
        model = work.starting_model()
        strategy = FedAvg(fraction_evaluate=0.0, min_train_nodes=CLIENTS, min_available_nodes=CLIENTS)
        result = strategy.start(
            grid,
            ArrayRecord(model.state_dict()),
            num_rounds=work.rounds,
            evaluate_fn=lambda number, arrays: work.end_round(number),
        )
        model.load_state_dict(result.arrays.to_torch_state_dict())
        work.finish(model)

    backend = {
        "client_resources": {"num_cpus": 1, "num_gpus": 0.0},
        "init_args": {"num_cpus": CORES, "include_dashboard": False},
    }
    run_simulation(server, client, num_supernodes=CLIENTS, backend_name="ray", backend_config=backend)


if __name__ == "__main__":
    main()
