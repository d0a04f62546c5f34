"""One rank of `thinwire run` that logs all it sends, with fixed secrets and no row in any answer."""

import os
import random
import secrets
from pathlib import Path

from thinwire.cli import main
from thinwire.privacy import objective
from thinwire.privacy.clipping.selector import ClipperSelector
from thinwire.transport.gloo import Gloo

sent = []
post, all_reduce = Gloo.post, Gloo.all_reduce


def logged_post(self, label, outgoing, *arguments, **options):
    sent.append(repr(dict(outgoing)))
    return post(self, label, outgoing, *arguments, **options)


def logged_reduce(self, tensor, operation):
    sent.append(repr(tensor.tolist()))
    return all_reduce(self, tensor, operation)


keys = random.Random(os.environ["RANK"])
Gloo.post, Gloo.all_reduce = logged_post, logged_reduce
objective.secret_key = lambda: keys.randbytes(32)
ClipperSelector.add_clipped_gradients = lambda *_: None
secrets.token_hex = lambda size, real=secrets.token_hex: "0" * 2 * size if sent else real(size)
try:
    main()
finally:
    Path(os.environ["SENT"]).write_text("\n".join(sent))
