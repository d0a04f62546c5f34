"""Reading tables. Every kind of table takes one path, for training and for `predict`:

    file or DataFrame --readers--> Table --CellReader--> numbers and categories --> Samples

A `Table` holds the cells in Arrow columns, as the file has them. The `CellReader` turns each column into numbers or
text. Training lets it infer which of the two a column holds, and `predict` tells it what the saved model expects. The
`Encoder`, one level up, then makes the model's inputs from the `Samples`.

| File | Job |
|---|---|
| `table` | the `Table`. **Start here** |
| `readers` | a `Table` from text, Parquet, a workbook, Stata, SAS or a DataFrame |
| `header` | where a text table starts, its delimiter and the names of its columns |
| `csv_rows` | a text table in blocks of whole rows, and repairs to rows that Arrow would misread |
| `csv_reader` | Arrow's parsing of those blocks |
| `cells` | the `CellReader`: a column as numbers or text, with its dictionary entry applied |
| `numbers` | decimal marks and thousands |
| `categories` | refusing amounts, dates and names that would pass for categories |
| `training` | `Samples` to train on: the label, the agent column, and gaps |
| `prediction` | `Samples` to predict for: the model's columns, and the rows that can be answered |
| `threads` | Arrow's threads and memory |

All but `threads` import PyArrow, which takes time. So the rest of the package imports them only once it meets a table.
"""
