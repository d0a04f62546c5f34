"""Keys and a sites file for a benchmark."""

import tomli_w

from thinwire.sites.keys import make_keys


def write_ring(folder, addresses):
    """Sites called s0, s1 and so on. Returns the file's path."""
    names = [f"s{number}" for number in range(len(addresses))]
    tables = [
        {"name": name, "certificate": f"keys/{name}.crt", "address": address, "neighbours": [names[number - 1]]}
        for number, (name, address) in enumerate(zip(names, addresses, strict=True))
    ]
    for name in names:
        make_keys(name, folder / "keys", days=1)
    (path := folder / "sites.toml").write_text(tomli_w.dumps({"site": tables}))
    return path
