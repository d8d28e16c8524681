import pytest

# Failed assertions in the shared code show their values too.
pytest.register_assert_rewrite("tests.support")
