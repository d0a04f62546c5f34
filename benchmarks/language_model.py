"""A small transformer that predicts a text's next character, and the text in shards."""

import math

import torch
import torch.nn.functional as F
from torch import nn

WIDTH, HEADS, LAYERS, CONTEXT = 64, 2, 2, 32


class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.attend = nn.Sequential(nn.LayerNorm(WIDTH), nn.Linear(WIDTH, 3 * WIDTH))
        self.merge = nn.Linear(WIDTH, WIDTH)
        self.feed = nn.Sequential(
            nn.LayerNorm(WIDTH), nn.Linear(WIDTH, 4 * WIDTH), nn.GELU(), nn.Linear(4 * WIDTH, WIDTH)
        )
        self.register_buffer("future", torch.full((CONTEXT, CONTEXT), -math.inf).triu(1), persistent=False)

    def forward(self, x):
        query, key, value = self.attend(x).unflatten(-1, (3, HEADS, -1)).permute(2, 0, 3, 1, 4)
        weights = (query @ key.mT / math.sqrt(WIDTH / HEADS) + self.future).softmax(-1)
        x = x + self.merge((weights @ value).transpose(1, 2).flatten(2))
        return x + self.feed(x)


class Transformer(nn.Module):
    def __init__(self, characters):
        super().__init__()
        self.characters, self.places = nn.Embedding(characters, WIDTH), nn.Parameter(torch.randn(CONTEXT, WIDTH))
        self.blocks = nn.Sequential(*(Block() for _ in range(LAYERS)), nn.LayerNorm(WIDTH))
        self.head = nn.Linear(WIDTH, characters)

    def forward(self, text):
        return self.head(self.blocks(self.characters(text.long()) + self.places))


def loss(scores, following):
    return F.cross_entropy(scores.flatten(0, 1), following.flatten())


def cut(text, agents):
    """The number of characters, a contiguous shard for each agent, and the last tenths of those, held out."""
    number = {character: i for i, character in enumerate(sorted(set(text)))}
    parts = torch.tensor([number[character] for character in text], dtype=torch.int16).tensor_split(agents)
    kept, held = zip(*(part.tensor_split([len(part) * 9 // 10]) for part in parts), strict=True)
    test = torch.cat([part.unfold(0, CONTEXT + 1, CONTEXT) for part in held]).long()
    windows = [part.unfold(0, CONTEXT + 1, 1) for part in kept]
    return len(number), [(rows[:, :-1], rows[:, 1:]) for rows in windows], (test[:, :-1], test[:, 1:])
