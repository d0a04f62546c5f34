import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.nn.utils.rnn import pad_sequence

import thinwire as tw


class Bag(nn.Module):
    def __init__(self):
        super().__init__()
        self.words, self.head = nn.Embedding(9, 3, padding_idx=0), nn.Linear(3, 2)

    def forward(self, words):
        return self.head(self.words(words).sum(1))


def sentences(count, seed):
    generator = torch.Generator().manual_seed(seed)
    lengths = torch.randint(1, 8, (count,), generator=generator).tolist()
    return [(torch.randint(1, 9, (length,), generator=generator), length % 2) for length in lengths]


def padded(items):
    return pad_sequence([words for words, _ in items], batch_first=True), torch.tensor([label for _, label in items])


@pytest.mark.parametrize("test", [sentences(3, 5), sentences(2, 5), [sentences(4, seed) for seed in (5, 6, 7)]])
def test_collated_batches_train_as_rows_that_were_padded_before(test):
    shards, model = [sentences(count, count) for count in (1, 9, 12)], Bag().double()
    test_rows = list(map(padded, test)) if isinstance(test[0], list) else padded(test)
    collated, plain = (
        tw.run(problem, tw.DoCoM(lr=0.05, batch_size=4), "ring", steps=6, eval_every=6).metrics[-1]
        for problem in (
            tw.Problem(model, F.cross_entropy, shards, test=test, collate=padded, metrics=["f1"]),
            tw.Problem(model, F.cross_entropy, list(map(padded, shards)), test=test_rows, metrics=["f1"]),
        )
    )
    assert collated | {"seconds": 0} == pytest.approx(plain | {"seconds": 0})


@pytest.mark.parametrize(
    ("shard", "collate", "cause"),
    [
        (sentences(4, 0), None, "collate="),
        (sentences(4, 0), lambda items: padded(items)[0], r"must return \(inputs, targets\)"),
        (sentences(4, 0), lambda items: items.words, "collating a batch of agent 0's data"),
        (padded(sentences(4, 0)), padded, "a list of items"),
    ],
)
def test_a_bad_collate_is_named(shard, collate, cause):
    with pytest.raises(tw.InputError, match=cause):
        tw.run(tw.Problem(Bag(), F.cross_entropy, [shard], collate=collate), tw.DSGD(lr=0.1), "ring", steps=1)
