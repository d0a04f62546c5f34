"""`metrics.csv` holds the runs in the job's order, in whatever order their rows come."""

from hypothesis import given
from hypothesis import strategies as st

from thinwire.store.folder import Folder
from thinwire.store.metrics import KEY_COLUMNS, MetricsFile, read_metrics

COLUMNS = (*KEY_COLUMNS, "bytes_per_agent", "train_loss")
RUNS = [("b", 3), ("=a", 3), ("b", 1), ("=a", 1)]
FLUSH = "flush"
RESUME = "stop and resume"


@given(st.lists(st.sampled_from([*RUNS, FLUSH, RESUME]), max_size=20))
def test_a_flush_leaves_the_runs_in_order(tmp_path_factory, happenings):
    folder = Folder(tmp_path_factory.mktemp("out"))
    file = MetricsFile(folder, COLUMNS, RUNS)
    rows = {run: [] for run in RUNS}
    begun = set()

    for happening in [*happenings, FLUSH]:
        if happening == RESUME:
            file.flush()
            file = MetricsFile(folder, COLUMNS, RUNS)
            begun.clear()
        elif happening == FLUSH:
            file.flush()
            assert read_metrics(folder.path) == [row for run in RUNS for row in rows[run]]
        else:
            label, seed = happening
            if happening not in begun:
                file.begin(label, seed, rows[happening])
                begun.add(happening)
            row = {"method": label, "seed": seed, "step": len(rows[happening]), "bytes_per_agent": 0, "train_loss": 1}
            rows[happening].append(row)
            file.add(row)
