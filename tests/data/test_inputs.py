import pytest
from data.tables import table

from thinwire.errors import InputError


@pytest.mark.parametrize(
    "cells",
    [
        ["5%", "NA", "7%"],
        ["$1.50", " $-   ", "$2.50"],
        [f"{n}kg" for n in range(50, 56)],
        [f"{n}°C" for n in range(-3, 4)] + ["unknown"],
        [f"€ {n}" for n in range(9)] + ["free"],
        [f"({n})" for n in range(9)],
        ["01-Jan-24", "02-Feb-24"],
        ["Jan 5, 2024", "March 12, 2024"],
        ["Jan-24", "Feb-24"],
        [f"{n}/1/24" for n in range(1, 9)] + ["never"],
    ],
    ids=lambda cells: cells[0],
)
def test_amounts_and_dates_do_not_become_categories(load, write, cells):
    source = write("a.csv", table("x,label", cells * 2))
    with pytest.raises(InputError, match=r"line 2, column 'x': .* not plain numbers"):
        load(source)
    assert load(source, text_columns=["x"]).schema.input_shape == (len(cells),)


@pytest.mark.parametrize(
    "cells",
    [
        ["3G", "4G", "5G"],
        ["1A", "1B", "2A", "2B", "3A", "3B"],
        [f"{n}th" for n in range(5, 13)],
        [f"{n}0-{n}9" for n in range(1, 9)],
        [f"A{n}" for n in range(11, 19)],
        ["<$10k", "$10k-$20k", "unknown"],
        ["EU", "NA", "None", "-"],
        ["jan", "may"],
    ],
    ids=lambda cells: cells[0],
)
def test_categories_may_hold_digits(load, write, cells):
    assert set(load(write("a.csv", table("x,label", cells * 2))).schema.categories["x"]) == set(cells)


def test_ids_among_the_inputs_are_reported(load, write, caplog):
    rows = "".join(f"{n},{n // 2},{n * 7 % 12 + 100},{n * n},{n * 7 % 5},{n / 4},{n % 2}\n" for n in range(12))
    source = write("a.csv", "Unnamed: 0,PatientId,ticket,serial,acid,time,label\n" + rows)
    assert load(source, label="label").schema.input_shape == (6,)
    assert "'Unnamed: 0', 'PatientId', 'ticket', 'serial'. To leave them out, list them in data.ignore" in caplog.text


def test_many_categories_with_digits_are_reported(load, write, caplog):
    load(write("a.csv", table("fee,label", [f"CHF {n}" for n in range(30)] * 2)))
    assert "the column 'fee' becomes 30 categories, such as 'CHF 0'" in caplog.text
