import io

import numpy as np
from hypothesis import example, given
from hypothesis import strategies as st
from tensorboard.summary.writer.record_writer import RecordWriter

from raybat.tracking.tfrecord import MIN_VECTORIZED_BYTES, encode_record


@given(st.integers(0, 40_000))
@example(MIN_VECTORIZED_BYTES - 1)
@example(MIN_VECTORIZED_BYTES)
def test_encode_record_matches_tensorboard(size):
    content, expected = np.random.default_rng(size).bytes(size), io.BytesIO()
    RecordWriter(expected).write(content)
    assert encode_record(content) == expected.getvalue()
