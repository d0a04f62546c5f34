"""One small table in many forms, and ways to make others."""

import gzip

CLEAN = "site,age,größe,smoker,outcome\nZürich,34,1.5,yes,ill\nMalmö,51,-0.25,no,well\nZürich,47,1250.5,no,well\n"
SEMICOLONS = CLEAN.replace(",", ";")
R_TABLE = """"site" "age" "größe" "smoker" "outcome"
"1" "Zürich" 34 1.5 "yes" "ill"
"2" "Malmö" 51 -0.25 "no" "well"
"7" "Zürich" 47 1250.5 "no" "well"
"""
FORMS = {
    "clean": CLEAN,
    "semicolons": SEMICOLONS,
    "tabs": CLEAN.replace(",", "\t"),
    "decimal commas": SEMICOLONS.replace(".", ","),
    "decimal commas and thousands": SEMICOLONS.replace(".", ",").replace("1250", "1.250"),
    "quoted thousands": CLEAN.replace("1250.5", '"1,250.5"'),
    "quoted decimal commas": "".join(f'"{line}"\n' for line in CLEAN.replace(",", '","').replace(".", ",").split()),
    "spelled otherwise": CLEAN.replace("34", "+3.4E1").replace("-0.25", "−.25").replace("51", "51."),
    "byte-order mark": CLEAN.encode("utf-8-sig"),
    "utf-16": CLEAN.replace(",", "\t").encode("utf-16"),
    "windows": CLEAN.replace("\n", "\r\n").encode("cp1252"),
    "blank rows": "\n" + CLEAN.replace("\n", "\n\n,,,,\n"),
    "title": "Outcome study, 2024,,,\nExported: Monday\n\n" + CLEAN,
    "separator hint": "sep=;\n" + SEMICOLONS,
    "stray spaces": CLEAN.replace("yes", '"yes"').replace(",", " , "),
    "trailing delimiters": CLEAN.replace("\n", ",,\n"),
    "upper-case header": CLEAN.replace("site", "SITE").replace("outcome", "Outcome"),
    "row names": "".join(f"{n or ''},{line}\n" for n, line in enumerate(CLEAN.split())),
    "decomposed accents": CLEAN.replace("ü", "u\u0308", 1),
    "rows of other spaces": CLEAN + "\x0c\n\u2003,,,,\n",
    "a quoted space beyond the last column": CLEAN.replace("ill", 'ill," "'),
    "no final newline": CLEAN.strip(),
    "old Mac line ends": CLEAN.replace("\n", "\r"),
    "one longer row": CLEAN.replace("ill", "ill,,"),
    "header on two lines": CLEAN.replace("age", '"age\n"'),
    "letter case": CLEAN.replace("Zürich,47,1250.5,no,well", "ZÜRICH,47,1250.5,no,well").replace(
        "no,well", "no,wｅll\u200b", 1
    ),
    "R's table": R_TABLE,
    "R's table with tabs": R_TABLE.replace(" ", "\t"),
    "R's table with tabs and no quotes": R_TABLE.replace(" ", "\t").replace('"', ""),
    "R's table with decimal commas": R_TABLE.replace(" ", ";").replace(".", ","),
    "gzip": gzip.compress(CLEAN.encode()),
}


def assert_clean(data):
    assert data.train.inputs.tolist() == [[34, 1.5, 0, 1], [47, 1250.5, 1, 0], [51, -0.25, 1, 0]]
    assert (data.train.targets.tolist(), data.train.sizes.tolist(), data.agents) == ([0, 1, 1], [2, 1], 2)
    schema = data.schema.to_json()
    assert (schema["classes"], schema["sites"]) == (["ill", "well"], ["Zürich", "Malmö"])
    assert (schema["columns"], schema["categories"]) == (["age", "größe", "smoker"], {"smoker": ["no", "yes"]})
    assert schema["label"].lower() == "outcome"


def table(header, cells):
    """One column of the given cells, beside labels that alternate."""
    return header + "".join(f'\n"{cell}",{row % 2}' for row, cell in enumerate(cells))


def repeated(header, rows):
    """A table in which each of the rows comes as often as it says."""
    return "\n".join([header, *(row for row, times in rows.items() for _ in range(times))])


def labelled(labels):
    return "x,label" + "".join(f"\n{row % 3},{label}" for row, label in enumerate(labels))
