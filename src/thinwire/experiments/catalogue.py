"""Lists the built-in methods, compressors, graphs, models, data sets and partitions."""

from thinwire.compressors import COMPRESSORS
from thinwire.data import NAMED_SETS, PARTITIONS
from thinwire.graphs.topologies import TOPOLOGIES
from thinwire.methods import METHODS
from thinwire.objectives.models import MODELS


def catalogue() -> dict[str, dict[str, str]]:
    """Return, under a heading for each kind of thing, its names with a sentence on each."""
    return {
        "Methods without a server": _methods_of("gossip"),
        "Methods with a server": _methods_of("server"),
        "Methods that send nothing": _methods_of("alone"),
        "Compressors": {name: _first_sentence(compressor) for name, compressor in COMPRESSORS.items()},
        "Graphs": {name: description for name, (_, description) in TOPOLOGIES.items()},
        "Models": {name: _first_sentence(model.build) for name, model in MODELS.items()},
        "Data sets": NAMED_SETS,
        "Partitions": PARTITIONS,
    }


def _methods_of(family: str) -> dict[str, str]:
    return {name: _first_sentence(method) for name, method in METHODS.items() if method.family == family}


def _first_sentence(documented: object) -> str:
    """Return the start of a docstring as plain text."""
    first_line = (documented.__doc__ or "").partition("\n")[0]
    sentence = first_line.partition(". ")[0].removesuffix(".")
    return sentence.replace("`", "") + "."
