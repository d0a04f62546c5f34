"""What each of two ranks runs for `test_transport.py`. It prints what it received, or its error."""

import os

import thinwire as tw
from thinwire.transport import gloo
from thinwire.transport.base import Label

RANK = int(os.environ["RANK"])
LABELS = [Label("x", 1), Label("x", 2), Label("y", 1)]


def in_another_order(transport):
    labels, peer = LABELS[::-1] if RANK else LABELS, 1 - RANK
    waits = {label: transport.post(label, {peer: f"{label[0]}{label[1]}".encode()}, {peer: 2}) for label in labels}
    return [waits[label]()[peer].decode() for label in LABELS]


def above_its_bound(transport):
    return transport.post(LABELS[0], {1 - RANK: b"four"}, {1 - RANK: 3}, exact=False)()


def another_protocol(transport):
    gloo.PROTOCOL += RANK
    gloo.connect(60)


if __name__ == "__main__":
    for attempt in (in_another_order, above_its_bound, another_protocol):
        try:
            print(attempt(gloo.connect(60)))
        except (tw.InputError, tw.RunError) as error:
            print(error)
