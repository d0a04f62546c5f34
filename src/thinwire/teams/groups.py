"""The ranks of one site, which keep their models equal among themselves, as a DDP job does."""

from dataclasses import dataclass
from typing import Any

import torch.distributed as dist
from torch import Tensor

from thinwire.errors import InputError
from thinwire.transport.collectives import Collectives
from thinwire.transport.gloo import connect, is_grouped


@dataclass(frozen=True)
class SiteGroup:
    """This site's ranks. The first is its *head*, which holds the site's links and passes on what they bring."""

    site: int
    """This site's number."""
    sites: int
    ranks: list[int]
    """In PyTorch's numbering."""
    heads: Collectives | None
    """The heads of all sites. It is None at the other ranks."""
    process_group: Any = None

    def share(self, tensor: Tensor) -> None:
        """Give the head's values to the other ranks, in place."""
        if len(self.ranks) > 1:
            whole = tensor.contiguous()
            dist.broadcast(whole, self.ranks[0], self.process_group)
            tensor.copy_(whole)


def group_of_one(everyone: Collectives) -> SiteGroup:
    """Return the group of a process that is a site by itself."""
    rank = dist.get_rank() if is_grouped() else 0
    return SiteGroup(everyone.rank, everyone.size, [rank], heads=everyone)


def find_group(process_group: Any, everyone: Collectives, timeout: float) -> SiteGroup:
    """Work out the sites from the process group that each rank names as its own. A rank that names none is a site."""
    with everyone.barrier():
        if process_group is None:
            ranks = [everyone.rank]
        elif isinstance(process_group, dist.ProcessGroup):
            ranks = sorted(dist.get_process_group_ranks(process_group))
        else:
            raise InputError("group must be this site's own process group, from torch.distributed.new_group")
        groups = everyone.gather(ranks)
        if any(groups[rank] != ranks for rank in ranks):
            raise InputError(f"the ranks {ranks} must all pass the same group")
    head_ranks = sorted({group[0] for group in groups})
    if len(head_ranks) == everyone.size:
        heads: Collectives | None = everyone
    elif everyone.rank in head_ranks:
        heads = Collectives(connect(timeout, head_ranks))
    else:
        heads = None
    return SiteGroup(head_ranks.index(ranks[0]), len(head_ranks), ranks, heads, process_group)
