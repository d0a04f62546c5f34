import pytest

from thinwire.data import DataSettings
from thinwire.data.new_rows import prepare_rows


@pytest.mark.parametrize("standardize", [False, True])
def test_new_rows_get_the_inputs_that_training_rows_got(load, write, tmp_path, standardize):
    source = write("a.csv", "age,dose,town,label\n30,1.5,Oslo,0\n?,2,,1\n50,,Bern,0\n70,9,oslo,1\n")
    data = load(source, missing="fill", standardize=standardize, dictionary={"dose": {"range": [0, 5]}})
    inputs, is_answered, _ = prepare_rows(tmp_path / source, data.schema, DataSettings(source="rows", missing="fill"))
    assert is_answered.all()
    assert inputs.tobytes() == data.train.inputs.tobytes()


def test_a_row_of_gaps_is_filled_and_a_blank_row_is_not(load, write, tmp_path):
    schema = load(write("a.csv", "p,q,label\n1,10,0\n3,30,1\n"), missing="fill").schema
    new = tmp_path / write("new.csv", "p,q\n5,50\nNA,NA\n,\n\n7,70\n,\n")
    inputs, is_answered, _ = prepare_rows(new, schema, DataSettings(source="rows", missing="fill"))
    assert is_answered.tolist() == [True, True, False, True]
    assert inputs.tolist() == [[5, 50], [2, 20], [7, 70]]
