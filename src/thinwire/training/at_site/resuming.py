"""Sites in lockstep must all resume from one step."""

from thinwire.errors import InputError
from thinwire.training import state
from thinwire.training.at_site.run import SiteRun
from thinwire.training.checkpoints import Checkpoints
from thinwire.training.state import Flat


def load_in_lockstep(run: SiteRun, checkpoints: Checkpoints) -> Flat | None:
    """The newest checkpoint that all sites have. If the server holds all of the method's state, the server's."""
    sites, saved = run.sites, checkpoints.load()
    own_rows = (name for name, value in state.flatten(run.state).items() if state.scope(name, value) == "agent")
    if run.method.family == "server" and not any(own_rows):
        return _servers(run, saved)
    while len(steps := set(sites.gather(saved["step"] if saved else 0))) > 1:
        if not min(steps):
            raise InputError("the sites share no checkpoint, as one has none that is early enough. Use --overwrite")
        saved = checkpoints.load(min(steps))
    return saved


def _servers(run: SiteRun, saved: Flat | None) -> Flat | None:
    """A site that was killed had no time to save, and keeps only its own rows and counts from before."""
    shared = {name: value for name, value in (saved or {}).items() if name == "step" or name.startswith("state.")}
    tensors = {name: value for name, value in shared.items() if hasattr(value, "shape")}
    values = run.sites.gather({name: value for name, value in shared.items() if name not in tensors})[0]
    if not values:
        return None
    ours = (saved or run.snapshot()) | values | run.sites.broadcast_tensors(tensors)
    return ours | {"rows": [row for row in ours["rows"] if row["step"] <= ours["step"]]}
