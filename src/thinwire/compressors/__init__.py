"""Compressors, and the names that experiment files give them."""

from pathlib import Path

from thinwire.compressors.base import Compressor, Context
from thinwire.compressors.bits import Bits
from thinwire.compressors.cosine import Cosine
from thinwire.compressors.identity import Identity
from thinwire.compressors.per_tensor import PerTensor
from thinwire.compressors.qsgd import QSGD
from thinwire.compressors.rand_k import RandK
from thinwire.compressors.sign import Sign, SignTopK
from thinwire.compressors.top_k import TopK
from thinwire.errors import InputError, unknown
from thinwire.plugins import is_plugin, load_plugin

__all__ = ["COMPRESSORS", "Compressor", "Context", "make_compressor"]

COMPRESSORS: dict[str, type[Compressor]] = {
    "none": Identity,
    "top-k:K": TopK,
    "sign-top-k:K": SignTopK,
    "rand-k:K": RandK,
    "qsgd:B": QSGD,
    "sign": Sign,
    "bits:B": Bits,
}
OPTIONS = ("per-tensor", "16-bit", "dct")


def make_compressor(spec: Compressor | str, folder: Path = Path()) -> Compressor:
    """The compressor that `NAME[:ARGUMENT][,OPTION...]` describes; the name may be `FILE.py:CLASS`."""
    if isinstance(spec, Compressor):
        return spec
    if not isinstance(spec, str):
        raise InputError(f'a compressor is a name such as "top-k:5%" or a thinwire.Compressor object, not {spec!r}')
    file, marker, rest = spec.rpartition(".py:")
    head, *options = (part.strip() for part in rest.split(","))
    name, *arguments = (part.strip() for part in head.split(":"))
    options = [option.lower() for option in options]
    for option in options:
        if option not in OPTIONS:
            raise unknown("compressor option", option, OPTIONS)
    if is_plugin(spec):
        compressor = _from_file(file + marker + name, arguments, folder)
    else:
        compressor = _built_in(name.lower(), arguments)
    if "16-bit" in options:
        if not isinstance(compressor, TopK):
            raise InputError(f"only top-k has the option 16-bit, not {name}")
        compressor.half = True
    compressor = PerTensor(compressor) if "per-tensor" in options else compressor
    return Cosine(compressor) if "dct" in options else compressor


def _built_in(name: str, arguments: list[str]) -> Compressor:
    forms = {form.partition(":")[0]: form for form in COMPRESSORS}
    if name not in forms:
        raise unknown("compressor", name, forms)
    if len(arguments) != forms[name].count(":"):
        raise InputError(f"write this compressor as {forms[name]}, for instance top-k:5%, qsgd:4 or sign")
    return COMPRESSORS[forms[name]](*arguments)


def _from_file(name: str, arguments: list[str], folder: Path) -> Compressor:
    kind = load_plugin(name, folder)
    if not (isinstance(kind, type) and issubclass(kind, Compressor)):
        raise InputError(f"{name} is not a subclass of thinwire.Compressor")
    try:
        return kind(*map(_number_or_text, arguments))
    except TypeError as error:
        raise InputError(f"{name} could not be made: {error}") from error


def _number_or_text(text: str) -> float | str:
    try:
        return int(text) if text.isdecimal() else float(text)
    except ValueError:
        return text
