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
right_step = tw.DoCoM.step


def step(method, s, *arguments):
    mistake = ""
    with suppress(FileNotFoundError):
        mistake = FILE.read_text()
    if mistake == "NaN":
        FILE.unlink()
        s.v[0, 0] = torch.nan
    if mistake == "lr":
        method = method.model_copy(update={"lr": tw.Schedule(value=100 * method.lr.value)})
    return right_step(method, s, *arguments)


tw.DoCoM.step = step
main()
