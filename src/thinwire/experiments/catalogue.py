"""Every name that an experiment file may use, with a line on each."""

from thinwire.compressors import COMPRESSORS
from thinwire.data import NAMED_SETS, PARTITIONS
from thinwire.graphs.topologies import TOPOLOGIES
from thinwire.methods import METHODS
from thinwire.objectives.models import MODELS


def catalogue() -> dict[str, dict[str, str]]:
    methods = {
        family: {name: _first_line(method) for name, method in METHODS.items() if method.family == family}
        for family in ("gossip", "server")
    }
    return {
        "Methods without a server": methods["gossip"],
        "Methods with a server": methods["server"],
        "Compressors": {name: _first_line(compressor) for name, compressor in COMPRESSORS.items()},
        "Graphs": {name: description for name, (_, description) in TOPOLOGIES.items()},
        "Models": {name: _first_line(model.build) for name, model in MODELS.items()},
        "Data sets": NAMED_SETS,
        "Partitions": PARTITIONS,
    }


def _first_line(documented: object) -> str:
    return (documented.__doc__ or "").partition("\n")[0].partition(". ")[0].removesuffix(".").replace("`", "") + "."
