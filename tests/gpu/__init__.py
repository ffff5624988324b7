import pytest

pytest.register_assert_rewrite("tests.gpu.methods")  # so that a failure shows its numbers
