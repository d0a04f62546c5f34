"""The work of `peers.py` in Apple's pfl. Under `torchrun`, pfl deals the clients out to the processes."""

import os
from dataclasses import replace

import torch
from peers_work import CLIENTS, Network, Work, kept_rows
from pfl.aggregate.simulate import SimulatedBackend
from pfl.algorithm import FederatedAveraging, NNAlgorithmParams
from pfl.callback.base import TrainingProcessCallback
from pfl.data import FederatedDataset
from pfl.data.dataset import Dataset
from pfl.data.sampling import get_user_sampler
from pfl.hyperparam import NNTrainHyperParams
from pfl.metrics import Metrics
from pfl.model.pytorch import PyTorchModel
from torch.nn.functional import cross_entropy


class NetworkWithLoss(Network):
    def loss(self, inputs, labels):
        return cross_entropy(self(inputs), labels)

    def metrics(self, inputs, labels):
        raise AssertionError("no client is to be evaluated")


class AveragingWithoutEvaluation(FederatedAveraging):
    """pfl would evaluate every client twice in the first round, whatever `evaluation_frequency` is."""

    def simulate_one_user(self, model, user_dataset, central_context):
        return super().simulate_one_user(model, user_dataset, replace(central_context, do_evaluation=False))


class Clock(TrainingProcessCallback):
    def __init__(self, work):
        self._work = work

    def after_central_iteration(self, aggregate_metrics, model, *, central_iteration):
        self._work.end_round(central_iteration + 1)
        return False, Metrics()


def main():
    work = Work.from_driver()
    is_first_process = os.environ.get("RANK", "0") == "0"
    network = work.starting_model(NetworkWithLoss)
    # This sampler takes the clients in turn, so each round has every client once.
    sampler = get_user_sampler("minimize_reuse", list(range(CLIENTS)))
    clients = FederatedDataset(lambda client: Dataset(kept_rows(work, client)), sampler)
    AveragingWithoutEvaluation().run(
        algorithm_params=NNAlgorithmParams(
            central_num_iterations=work.rounds,
            evaluation_frequency=work.rounds,
            train_cohort_size=CLIENTS,
            val_cohort_size=None,
        ),
        backend=SimulatedBackend(training_data=clients, val_data=None),
        model=PyTorchModel(network, torch.optim.SGD, central_optimizer=torch.optim.SGD(network.parameters(), lr=1.0)),
        model_train_params=NNTrainHyperParams(
            local_num_epochs=1, local_learning_rate=work.lr, local_batch_size=work.batch_size
        ),
        callbacks=[Clock(work)] if is_first_process else [],
        send_metrics_to_platform=False,
    )
    if is_first_process:
        work.finish(network)
    if torch.distributed.is_initialized():
        torch.distributed.destroy_process_group()


if __name__ == "__main__":
    main()
