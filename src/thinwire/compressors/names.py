"""The names of the compressors, and how a text such as "top-k:5%,per-tensor" becomes one."""

from pathlib import Path

from thinwire.compressors.base import Compressor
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

COMPRESSORS: dict[str, type[Compressor]] = {
    "none": Identity,
    "top-k:K": TopK,
    "sign-top-k:K": SignTopK,
    "rand-k:K": RandK,
    "qsgd:B": QSGD,
    "sign": Sign,
    "bits:B": Bits,
}
"""The built-in compressors by their form: a name, and a colon before each argument. The class gets those as text."""

OPTIONS = ("per-tensor", "16-bit", "dct")


def make_compressor(spec: Compressor | str, folder: Path = Path()) -> Compressor:
    """Return the compressor that `NAME[:ARGUMENT][,OPTION...]` describes. An object is returned as it is.

    The name may be `FILE.py:CLASS`, and a relative file is looked for in `folder`.
    """
    if isinstance(spec, Compressor):
        return spec
    if not isinstance(spec, str):
        raise InputError(f'a compressor is a name such as "top-k:5%" or a thinwire.Compressor object, not {spec!r}')

    # The file is split off first, as its path may hold commas and colons.
    file, _, rest = spec.rpartition(".py:")
    head, *options = (part.strip() for part in rest.split(","))
    name, *arguments = (part.strip() for part in head.split(":"))
    options = [option.lower() for option in options]
    for option in options:
        if option not in OPTIONS:
            raise unknown("compressor option", option, OPTIONS)

    if is_plugin(spec):
        compressor = _from_file(f"{file}.py:{name}", arguments, folder)
    else:
        compressor = _built_in(name.lower(), arguments)

    if "16-bit" in options:
        if not isinstance(compressor, TopK):
            raise InputError(f"only top-k has the option 16-bit, not {name}")
        compressor.half = True
    if "per-tensor" in options:
        compressor = PerTensor(compressor)
    if "dct" in options:
        compressor = Cosine(compressor)
    return compressor


def _built_in(name: str, arguments: list[str]) -> Compressor:
    form_by_name = {form.partition(":")[0]: form for form in COMPRESSORS}
    if name not in form_by_name:
        raise unknown("compressor", name, form_by_name)
    form = form_by_name[name]
    if len(arguments) != form.count(":"):
        raise InputError(f"write this compressor as {form}, for instance top-k:5%, qsgd:4 or sign")
    return COMPRESSORS[form](*arguments)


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
