"""Who a process trains with, behind one protocol, `Team`.

Only the code that makes a team knows its class: `Job`, and `frontends/meeting.py`. Where a site must act otherwise, the
rest asks the team a question, such as `is_in_lockstep`.

| Team | Is | If a member is lost |
|---|---|---|
| `Cluster()` | this process alone, with all agents in it: the simulator | |
| `Cluster(ranks)` | processes that were started together, by `--processes` or `torchrun` | all stop |
| `SiteTeam`, in `sites/` | one site among others, with links only to its neighbours | the others go on |
| `GroupTeam` | a site of several ranks, whose head is in one of the last two | as in that one |

A team does three things. At the start it lets its members compare settings and share facts about their data. Then it
gives a method its `Network`, and keeps the members in touch between steps. At the end it averages their models,
and pools their results.

| File | Job |
|---|---|
| `team` | the protocol. **Start here** |
| `part` | what a team and the driver see of a front end's model |
| `sums` | sums of named tensors over the members |
| `starting` | what the members' models must have in common at the start |
| `cluster` | the team of processes that were started together |
| `groups`, `group_team` | the ranks of a site that is a DDP or FSDP2 job of its own, and their team |
| `head_calls`, `frame_mailbox` | let each of those ranks use the links that only their head has |
| `buffers` | the mean of buffers, such as BatchNorm's statistics, over a cluster |
"""
