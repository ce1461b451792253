from unittest import mock

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

from elasticdl.data.index import build_manifest
from elasticdl.data.options import DataOptions
from elasticdl.data.reader import open_reader
from elasticdl.job.plan import Plan
from elasticdl.job.shuffle import shuffled_window
from elasticdl.worker.batches import Batches


def test_small_data_is_read_once_and_each_epoch_has_the_plans_order(tmp_path):
    pq.write_table(pa.table({"record": np.arange(1000)}), tmp_path / "data.parquet")
    manifest = build_manifest(
        str(tmp_path / "data.parquet"), DataOptions(), str(tmp_path / "cache")
    )
    reader, plan = mock.Mock(wraps=open_reader(manifest)), Plan(1000, 64, epochs=4)
    batches = Batches(reader, manifest, plan, seed=3)
    for batch in (0, 15, 16, 50, 20, 63):
        planned = shuffled_window(plan, 3, manifest.record_bytes, batch).record_numbers(batch)
        np.testing.assert_array_equal(batches.read(batch, batch + 1).columns["record"], planned)
    assert reader.read.call_count == 1
