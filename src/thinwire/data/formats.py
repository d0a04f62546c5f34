"""Which format a file has. Those that are not read are refused by name, so none is taken for strangely encoded text."""

import re
from pathlib import Path

from thinwire.errors import InputError

# The suffixes of the formats that are read. A file with any other is LIBSVM or a text table.
CSV = (".csv", ".tsv")
PARQUET = (".parquet", ".pq")
WORKBOOKS = (".xlsx", ".xlsm", ".xlsb", ".xls", ".ods")
STATA = (".dta",)
SAS = (".sas7bdat", ".xpt")
TABLES = CSV + PARQUET + WORKBOOKS + STATA + SAS
LIBSVM = (".libsvm", ".svm")
NPZ = (".npz",)
LEAF = (".json",)

_COMPRESSED = (".gz", ".bz2", ".xz")
_NOT_READ = (".pkl", ".pickle", ".pt", ".npy", ".zip", ".jsonl", ".py")
_IMAGES = (".png", ".jpg", ".jpeg", ".gif", ".bmp", ".tif", ".tiff", ".webp", ".dcm")

_OWN_FUNCTION = "for training load it in a function of your own and name that as FILE.py:FUNCTION"
_CONVERT = f"Save the data as CSV, Parquet, .npz or LIBSVM, or {_OWN_FUNCTION}"

# How each binary format begins, what it is called, and what to do.
_SIGNATURES = [
    (rb"PK\x03\x04", "a zip archive or a workbook", "Unpack it, or if it is a workbook end its name in .xlsx or .ods"),
    (rb"\xd0\xcf\x11\xe0", "an old Office file", "If it is a workbook, end its name in .xls"),
    (rb"PAR1\x15", "a Parquet file", "End its name in .parquet"),
    (rb"<stata_dta>", "a Stata file", "End its name in .dta"),
    (rb"\x00{12}\xc2\xea\x81\x60", "a SAS file", "End its name in .sas7bdat"),
    (rb"HEADER RECORD\*{7}", "a SAS transport file", "End its name in .xpt"),
    (rb"\$FL[23]@", "an SPSS file", _CONVERT),
    (rb"RD[AX][23]\n|X\n\x00\x00\x00", "an R data file", _CONVERT),
    (rb"ARROW1\x00|FEA1\x00", "an Arrow or Feather file", _CONVERT),
    (rb"\x89HDF", "an HDF5 file", _CONVERT),
    (rb"MATLAB \d\.\d MAT-file", "a MATLAB file", _CONVERT),
    (rb"SQLite format 3\x00", "an SQLite database", _CONVERT),
    (rb"\x00\x01\x00\x00Standard (Jet|ACE) DB", "an Access database", _CONVERT),
    (rb"\x93NUMPY", "a NumPy .npy file", _CONVERT),
    (rb"\x80[\x02-\x05]", "a Python pickle", _CONVERT),
    (rb"%PDF-", "a PDF document", _CONVERT),
    (rb"\x89PNG|\xff\xd8\xff|GIF8[79]a|II\*\x00|MM\x00\*|.{128}DICM\x02\x00", "an image", _CONVERT),
    (rb"7z\xbc\xaf|Rar!\x1a|\x28\xb5\x2f\xfd|.{257}ustar[ \x00]", "an archive", "Unpack it"),
]


def checked_suffix(path: Path) -> str:
    """Return a file's suffix, without that of its compression. Refuse one that is absent, or of a kind not read."""
    require_file(path)
    is_compressed = path.suffix.lower() in _COMPRESSED
    name = path.stem if is_compressed else path.name
    suffix = Path(name).suffix.lower()
    if path.is_dir():
        _require_no_images(path)
    elif suffix in _NOT_READ:
        raise InputError(f"{path}: {suffix} files are not read. {_CONVERT}")
    return suffix


def require_file(path: Path) -> None:
    """Refuse a path that does not exist."""
    if not path.exists():
        raise InputError(f"{path} does not exist. Check the name; paths in an experiment file are relative to it")


def require_not_binary(path: Path, data: bytes) -> None:
    """Refuse what should be text, but begins as a known binary format does."""
    for signature, kind, remedy in _SIGNATURES:
        if re.match(signature, data, re.DOTALL):
            raise InputError(f"{path} is {kind}, not text. {remedy}")


def _require_no_images(folder: Path) -> None:
    """Refuse a folder that holds images and no LEAF data."""
    if any(folder.glob("*.json*")) or any(folder.glob("train/*.json*")):
        return
    if any(path.suffix.lower() in _IMAGES for path in folder.rglob("*")):
        raise InputError(f"{folder} is a folder of images, which is not read. Save them as .npz, or {_OWN_FUNCTION}")
