"""`thinwire.attach`."""

import inspect
import os
from functools import partial
from typing import Any

from thinwire.errors import InputError
from thinwire.frontends.gossip import Gossip
from thinwire.frontends.relay import Relay
from thinwire.sites.site import Site

IS_ATTACHED = "_thinwire_is_attached"


def attach(trainer: Any, kind: type[Gossip | Relay], graph: Any = None, **settings: Any) -> Any:
    """Let the `Trainer` of Hugging Face or of Lightning train together with other sites, and return the callback.

    Call it once, before `train` or `fit`. The sites then agree on the most steps that any of them would take, and all
    train one model. Once training has begun, the callback's `rounds` is the `Gossip` or the `Relay`.

    Args:
        kind: `thinwire.Gossip` or `thinwire.Relay`.
        graph: a `Site`, or under `torchrun` a graph over the ranks. By default a ring.
        settings: further arguments of `kind`, such as `local_steps`.

    For example, `thinwire.attach(trainer, thinwire.Relay, thinwire.Site("sites.toml", "north"))`.
    """
    if kind not in (Gossip, Relay):
        raise InputError("attach takes the trainer, and then the class thinwire.Gossip or thinwire.Relay")
    try:
        inspect.signature(kind).bind("model", "optimizer", graph, **settings)
    except TypeError as error:
        raise InputError(f"{kind.__name__} {error}") from None
    if getattr(trainer, IS_ATTACHED, False):
        raise InputError("this trainer has been attached already. Call attach once")
    make_rounds = partial(kind, graph=graph, **settings)
    ranks_are_sites = not isinstance(graph, Site)
    if ranks_are_sites and settings.get("group") is not None:
        raise InputError("a Trainer spans all ranks or one. For a site with several, start it by itself, with a Site")
    has_foreign_ranks = ranks_are_sites and int(os.environ.get("WORLD_SIZE", 1)) > 1

    # The classes themselves are not compared, as that would import both frameworks.
    packages = {ancestor.__module__.partition(".")[0] for ancestor in type(trainer).__mro__}
    if "transformers" in packages:
        from thinwire.frontends.trainers.hugging_face import TrainerRounds

        callback: Any = TrainerRounds(trainer, make_rounds, has_foreign_ranks)
    elif "lightning" in packages:
        from thinwire.frontends.trainers.lightning import LightningRounds

        callback = LightningRounds(trainer, make_rounds, has_foreign_ranks)
    else:
        package = type(trainer).__module__.partition(".")[0]
        given = f"{type(trainer).__name__} from {package}"
        raise InputError(f"attach takes a transformers.Trainer or a lightning.Trainer, not a {given}")
    setattr(trainer, IS_ATTACHED, True)
    return callback
