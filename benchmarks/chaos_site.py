"""The `thinwire` command for `chaos.py`, at a site that makes a mistake whenever a file tells it to.

    python benchmarks/chaos_site.py FILE ARGUMENTS...

If FILE says "NaN", the next step has a gradient that is not finite. While it says "lr", that is 100 times too large.
"""

import sys
from contextlib import suppress
from pathlib import Path

import torch

import thinwire as tw
from thinwire.cli import main

FILE = Path(sys.argv.pop(1))
RIGHT_STEPS = {kind: kind.step for kind in (tw.DoCoM, tw.LocalRelay)}


def step(method, s, *arguments):
    mistake = ""
    with suppress(FileNotFoundError):
        mistake = FILE.read_text()
    if mistake == "NaN":
        FILE.unlink()
        (s.v if isinstance(method, tw.DoCoM) else s.x)[0, 0] = torch.nan
    if mistake == "lr":
        method = method.model_copy(update={"lr": tw.Schedule(value=100 * method.lr.value)})
    return RIGHT_STEPS[type(method)](method, s, *arguments)


for kind in RIGHT_STEPS:
    kind.step = step
main()
